"""Finds the commits that a run's jobs ask for: in its own repository, in its snapshot, or in a mirror.

These calls wait for git, so the engine makes them in threads.
"""

import os
import re
import tempfile
import threading
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.git.command import Git, GitError
from stoker.git.credentials import without_credentials
from stoker.git.export import write_pack
from stoker.git.snapshot import git_with_snapshot
from stoker.git.snapshot_files import SnapshotFiles
from stoker.protocol.job_api import NO_LOGIN, GetSource, GitLogin
from stoker.workflow.triggers import TriggerEvent, branch_of

if TYPE_CHECKING:
    from stoker.engine.checkout_plan import CheckoutPlan
    from stoker.engine.remotes import Remotes
    from stoker.git.mirror import Mirror

_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)
_EVENT_COMMITS = (
    ("after",),
    ("pull_request", "head", "sha"),
    ("workflow_run", "head_sha"),
    ("merge_group", "head_sha"),
)
_AS_COMMITTED = (
    "-c core.autocrlf=false -c core.eol=lf -c core.attributesFile=/dev/null -c tar.umask=022 "
    "-c filter.lfs.process= -c filter.lfs.smudge= -c filter.lfs.required=false"
).split()


class LocatedCommit(Struct, frozen=True):
    """A commit, and the local repository that has it."""

    git: Git
    commit: str
    ref: str
    """The full name of the ref, or an empty string for a bare commit."""
    url: str
    """Where it comes from. This may hold a password."""
    mirror: "Mirror | None" = None
    note: str = ""


class Pack(Struct, frozen=True):
    """A git pack file, with what a checkout that is made from it should have."""

    path: Path
    plan: "CheckoutPlan"


def resolve(git: Git, ref: str) -> tuple[str, str]:
    """Return the commit and the full name of the ref. A branch wins over a tag, as in actions/checkout."""
    for full in [ref] if ref.startswith("refs/") else [f"refs/heads/{ref}", f"refs/tags/{ref}"]:
        if commit := git.resolve_commit(full) or git.resolve_commit(
            full.replace("refs/heads/", "refs/remotes/origin/", 1)
        ):
            return commit, full
    return git.resolve_commit(ref) if re.fullmatch(r"[0-9a-fA-F]{7,64}", ref) else "", ""


def _has_substitutions(located: LocatedCommit) -> bool:
    """Return whether `git archive` fills in facts about the commit, such as its tag, which needs the history."""
    attributes = ":(glob)**/.gitattributes"
    return bool(located.git.try_run("grep", "--files-with-matches", "export-subst", located.commit, "--", attributes))


class SourceProvider:
    """Provides the source code, actions and LFS objects that the jobs of one run ask for."""

    def __init__(self, home: Path, settings: Settings, folder: Path, sha: str, event: TriggerEvent) -> None:
        self._home = home
        self.settings = settings
        self._folder = folder
        self._sha = sha
        self._event = event
        self._snapshot = home / "snapshots" / sha
        self._repository = str(event.get("repository", "full_name"))
        self._packs: dict[object, Pack] = {}
        self._locks: dict[object, threading.Lock] = {}
        self._lfs_fetches: dict[tuple[Path, str], str] = {}
        """Each repository and commit whose LFS objects were fetched, with why that failed."""

    @cached_property
    def _remotes(self) -> "Remotes":
        from stoker.engine.remotes import Remotes

        return Remotes(self._home, self.settings)

    def _is_own(self, repository: str) -> bool:
        return repository.lower() in ("", self._repository.lower())

    def _url_of(self, repository: str, login: GitLogin) -> str:
        if not _REPOSITORY.fullmatch(repository):
            raise StokerError(f"'{repository}' is not a repository's name", "write it as owner/name")
        return self._remotes.url_of(repository, login)

    def locate(self, request: GetSource) -> LocatedCommit:
        """Locate what a checkout asks for."""
        repository, ref, login = request.repository, request.ref, request.login
        if not self._is_own(repository):
            return self._mirrored(self._url_of(repository, login), ref, login)
        located = self._locate_own(ref, login)
        return replace(located, url=self._url_of(self._repository, login)) if login.ssh_key else located

    def locate_used(self, repository: str, ref: str, login: GitLogin = NO_LOGIN) -> LocatedCommit:
        """Locate the action or workflow that a `uses:` names. No history is fetched for it."""
        if self._is_own(repository):
            return self._locate_own(ref, login)
        from stoker.git.mirror import ShallowMirror

        def find(mirror: ShallowMirror) -> LocatedCommit:
            commit, offline = mirror.resolve(ref)
            return LocatedCommit(mirror.git, commit, "", url, note=offline and f"Using an earlier copy: {offline}")

        url = self._url_of(repository, login)
        return self._remotes.read(ShallowMirror, url, login, find)

    def locate_action(self, repository: str, ref: str, login: GitLogin) -> LocatedCommit:
        """Locate an action, in a repository that has all that its archive needs."""
        located = self.locate_used(repository, ref, login)
        if self._is_own(repository) or not _has_substitutions(located):
            return located
        try:
            if ref != located.commit:  # a release's tag may be newer than the mirror's copy of its commit
                self._mirrored(located.url, ref, login)
            return self._mirrored(located.url, located.commit, login)
        except GitError as error:
            return replace(located, note=f"The action's files lack the name of its release: {error.message}")

    def origin_of_checkout(self, located: LocatedCommit, login: GitLogin) -> tuple[str, str]:
        """Return the URL of a checkout's `origin`, and the server at which it may use the step's token."""
        if login.token or login.ssh_key:
            return self._remotes.origin_of_checkout(located.url, login)
        return without_credentials(located.url), ""

    def _locate_own(self, ref: str, login: GitLogin) -> LocatedCommit:
        """Locate a ref of the run's own repository. The run's ref and branch stand for its snapshot."""
        event, git = self._event, git_with_snapshot(self._folder, self._snapshot)
        url, branch = self.settings.repository_url(self._repository), branch_of(event)
        heads = (branch, f"refs/heads/{branch}")
        if ref in ("", event.ref, event.ref.split("/", 2)[-1], event.ref.replace("/merge", "/head"), self._sha, *heads):
            if not git.resolve_commit(self._sha):
                raise StokerError(
                    f"{self._folder} does not hold the run's commit", "run Stoker inside a git repository"
                )
            if ref == self._sha:
                full = ""
            elif ref in heads and "/pull/" in event.ref:
                full = f"refs/heads/{branch}"
            else:
                full = event.ref
            return LocatedCommit(git, self._sha, full, url)
        commit, full = resolve(git, ref)
        if commit:
            return LocatedCommit(git, commit, full, url)
        if any(event.get(*path) == ref for path in _EVENT_COMMITS):
            note = f"The event's commit {ref[:12]} is not in this repository, so the working tree stands in for it"
            return LocatedCommit(git, self._sha, "", url, note=note)
        if remote := git.try_run("config", "remote.origin.url"):
            return replace(self._mirrored(remote, ref, login), url=url)
        raise StokerError(f"this repository has no branch, tag or commit '{ref}'", "check 'ref'")

    def _mirrored(self, url: str, ref: str, login: GitLogin) -> LocatedCommit:
        from stoker.git.mirror import Mirror

        def find(mirror: Mirror) -> LocatedCommit:
            mirror.ensure(ref)
            commit, full = resolve(mirror.git, ref or mirror.git("symbolic-ref", "HEAD"))
            if not commit:
                missing = f"{without_credentials(url)} has no branch, tag or commit '{ref or 'HEAD'}'"
                raise StokerError(missing, "check it")
            note = mirror.fetch_error and f"Using an earlier copy: {mirror.fetch_error}"
            return LocatedCommit(mirror.git, commit, full, url, mirror, note)

        return self._remotes.read(Mirror, url, login, find)

    def submodule(self, parent: LocatedCommit, path: str, url: str, commit: str, login: GitLogin) -> LocatedCommit:
        """Locate a submodule. The user's own copy is preferred, since it may hold commits that were never pushed."""
        from stoker.git.urls import absolute_submodule_url

        base = parent.url if parent.mirror or login.ssh_key else parent.git.try_run("config", "remote.origin.url")
        url = absolute_submodule_url(base or str(parent.git.folder), url)
        folder = parent.git.folder / path
        if (
            not parent.mirror
            and os.path.exists(folder / ".git")
            and (git := git_with_snapshot(folder, self._snapshot)).resolve_commit(commit)
        ):
            return LocatedCommit(git, commit, "", url)
        return self._mirrored(url, commit, login)

    def _make_pack(self, located: LocatedCommit, request: GetSource, scratch: Path) -> Pack:
        from stoker.engine.checkout_plan import plan_checkout

        try:
            plan = plan_checkout(located.git, request, located.commit, located.ref)
            with tempfile.NamedTemporaryFile(dir=scratch, suffix=".pack", delete=False) as file:
                write_pack(located.git, {located.commit, *plan.refs.values()}, plan.shallow, file)
        except GitError as error:
            repair = "remove that folder" if located.mirror else "run 'git fetch --refetch --no-filter' there"
            hint = f"if {located.git.folder} lacks objects, as a partial or damaged clone does, {repair}"
            raise GitError(error.message, hint) from None
        return Pack(Path(file.name), plan)

    def _state_of_refs(self, request: GetSource) -> object:
        """Return a value that changes when the branches and tags that a checkout would get have moved."""
        return None

    def pack(self, located: LocatedCommit, request: GetSource, scratch: Path) -> Pack:
        """Return a pack for a checkout. It is made once, however many legs ask for it."""
        asked = replace(request, login=NO_LOGIN)
        key = (located.git.folder, located.commit, located.ref, asked, self._state_of_refs(request))
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._packs:
                self._packs[key] = self._make_pack(located, request, scratch)
            return self._packs[key]

    def archive(self, located: LocatedCommit, scratch: Path) -> Path:
        """Return a tar file of the commit as GitHub would make it, whatever the user's git does on a checkout."""
        path = scratch / f"{located.commit}.tar"
        with self._locks.setdefault(path, threading.Lock()):
            if not path.exists():
                with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
                    located.git.output(*_AS_COMMITTED, "archive", "--prefix=top/", located.commit, into=file)
                os.rename(file.name, path)
        return path

    def _fetch_lfs(self, located: LocatedCommit) -> None:
        if located.mirror:
            located.mirror.fetch_lfs(located.commit)

    def lfs_object(self, located: LocatedCommit, oid: str) -> Path:
        """Return the file of an LFS object. A failed fetch matters only if no earlier fetch left the object here."""
        if not re.fullmatch(r"[0-9a-f]{64}", oid):
            raise StokerError(f"'{oid[:80]}' is not the id of an LFS object")
        if (key := (located.git.folder, located.commit)) not in self._lfs_fetches:
            try:
                self._fetch_lfs(located)
                self._lfs_fetches[key] = ""
            except GitError as error:
                self._lfs_fetches[key] = error.message
        own = Path(located.git("rev-parse", "--path-format=absolute", "--git-common-dir"), "lfs")
        stores = [own] if located.mirror else [SnapshotFiles(self._snapshot.parent).lfs, self._snapshot / "lfs", own]
        for store in stores:
            if (path := store / f"objects/{oid[:2]}/{oid[2:4]}/{oid}").is_file():
                return path
        missing = f"the LFS object {oid[:12]} is not on this machine"
        if problem := self._lfs_fetches[key]:
            raise StokerError(f"{missing}: {problem}", "check the network and your git credentials")
        raise StokerError(missing, "" if located.mirror else "run 'git lfs fetch' in the repository")
