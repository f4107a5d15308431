"""Finds the commits that a run's jobs ask for: in its own repository, in its snapshot, or in a mirror.

These calls wait for git, so the engine makes them in threads.
"""

import os
import re
import tempfile
import threading
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from stoker.config.home import make_private
from stoker.config.settings import Settings
from stoker.engine.context import branch_of
from stoker.errors import StokerError
from stoker.git.command import Git, GitError
from stoker.git.credentials import without_credentials
from stoker.git.export import write_pack
from stoker.git.mirror import Mirror, ShallowMirror
from stoker.git.snapshot import git_with_snapshot
from stoker.git.snapshot_files import SnapshotFiles
from stoker.workflow.triggers import TriggerEvent

MirrorType = TypeVar("MirrorType", Mirror, ShallowMirror)

_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)
_EVENT_COMMITS = (
    ("after",),
    ("pull_request", "head", "sha"),
    ("workflow_run", "head_sha"),
    ("merge_group", "head_sha"),
)
_AS_COMMITTED = (
    "-c core.autocrlf=false -c core.eol=lf -c tar.umask=022 "
    "-c filter.lfs.process= -c filter.lfs.smudge= -c filter.lfs.required=false"
).split()


class LocatedCommit(Struct, frozen=True):
    """A commit, and the local repository that has it."""

    git: Git
    commit: str
    ref: str
    """The full name of the ref, or an empty string for a bare commit."""
    url: str
    mirror: Mirror | None = None
    note: str = ""


class Pack(Struct, frozen=True):
    """A git pack file, with the shallow boundary and the refs that a checkout made from it should have."""

    path: Path
    shallow: list[str]
    refs: dict[str, str]


def resolve(git: Git, ref: str) -> tuple[str, str]:
    """Return the commit and the full name of the ref. A branch wins over a tag, as in actions/checkout."""
    for full in [ref] if ref.startswith("refs/") else [f"refs/heads/{ref}", f"refs/tags/{ref}"]:
        if commit := git.resolve_commit(full) or git.resolve_commit(
            full.replace("refs/heads/", "refs/remotes/origin/", 1)
        ):
            return commit, full
    return git.resolve_commit(ref) if re.fullmatch(r"[0-9a-fA-F]{7,64}", ref) else "", ""


def absolute_submodule_url(base: str, url: str) -> str:
    """Return a submodule's absolute URL. `url` may be relative to `base`, which is its parent's."""
    if not url.startswith(("./", "../")):
        return url
    while url.startswith(("./", "../")):
        step, _, url = url.partition("/")
        base = re.sub(r"[^/:]+/?$", "", base) if step == ".." else base
    return base + url if base.endswith(("/", ":")) else f"{base}/{url}"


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
        self._mirrors: dict[str, Mirror] = {}
        self._shallow: dict[str, ShallowMirror] = {}
        self._packs: dict[object, Pack] = {}
        self._locks: dict[object, threading.Lock] = {}
        self._lfs_fetches: dict[tuple[Path, str], str] = {}
        """Each repository and commit whose LFS objects were fetched, with why that failed."""

    def locate(self, repository: str, ref: str) -> LocatedCommit:
        if repository.lower() in ("", self._repository.lower()):
            return self._locate_own(ref)
        return self._mirrored(self._url_of(repository), ref)

    def locate_used(self, repository: str, ref: str) -> LocatedCommit:
        """Locate the action or workflow that a `uses:` names. No history is fetched for it."""
        if repository.lower() in ("", self._repository.lower()):
            return self._locate_own(ref)
        url = self._url_of(repository)
        mirror = self._shallow.setdefault(url, self._copy(ShallowMirror, url))
        commit, offline = mirror.resolve(ref)
        note = offline and f"Using an earlier copy: {offline}"
        return LocatedCommit(mirror.git, commit, "", without_credentials(url), note=note)

    def _copy(self, kind: type[MirrorType], url: str) -> MirrorType:
        make_private(self._home)  # `plan` and `check` fetch too, and open no store
        return kind(self._home / "mirrors", url, self.settings.git.stall_timeout)

    def _url_of(self, repository: str) -> str:
        if not _REPOSITORY.fullmatch(repository):
            raise StokerError(f"'{repository}' is not a repository's name", "write it as owner/name")
        return self.settings.repository_url(repository)

    def _locate_own(self, ref: str) -> LocatedCommit:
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
            return LocatedCommit(git, self._sha, full, without_credentials(url))
        commit, full = resolve(git, ref)
        if commit:
            return LocatedCommit(git, commit, full, without_credentials(url))
        if any(event.get(*path) == ref for path in _EVENT_COMMITS):
            note = f"The event's commit {ref[:12]} is not in this repository, so the working tree stands in for it"
            return LocatedCommit(git, self._sha, "", without_credentials(url), note=note)
        if remote := git.try_run("config", "remote.origin.url"):
            return self._mirrored(remote, ref)
        raise StokerError(f"this repository has no branch, tag or commit '{ref}'", "check 'ref'")

    def _mirrored(self, url: str, ref: str) -> LocatedCommit:
        mirror = self._mirrors.setdefault(url, self._copy(Mirror, url))
        mirror.ensure(ref)
        commit, full = resolve(mirror.git, ref or mirror.git("symbolic-ref", "HEAD"))
        if not commit:
            raise StokerError(f"{without_credentials(url)} has no branch, tag or commit '{ref or 'HEAD'}'", "check it")
        note = mirror.fetch_error and f"Using an earlier copy: {mirror.fetch_error}"
        return LocatedCommit(mirror.git, commit, full, without_credentials(url), mirror, note)

    def submodule(self, parent: LocatedCommit, path: str, url: str, commit: str) -> LocatedCommit:
        """Locate a submodule. The user's own copy is preferred, since it may hold commits that were never pushed."""
        base = parent.mirror.url if parent.mirror else parent.git.try_run("config", "remote.origin.url")
        url = absolute_submodule_url(base or str(parent.git.folder), url)
        folder = parent.git.folder / path
        if (
            not parent.mirror
            and os.path.exists(folder / ".git")
            and (git := git_with_snapshot(folder, self._snapshot)).resolve_commit(commit)
        ):
            return LocatedCommit(git, commit, "", without_credentials(url))
        return self._mirrored(url, commit)

    def pack(self, located: LocatedCommit, depth: int, tags: bool, scratch: Path) -> Pack:
        """Return a pack of the commit. It is made once, however many legs ask for it."""
        key = (located.git.folder, located.commit, located.ref, depth, tags)
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._packs:
                refs = _checkout_refs(located, depth, tags)
                with tempfile.NamedTemporaryFile(dir=scratch, suffix=".pack", delete=False) as file:
                    shallow = write_pack(located.git, located.commit, depth, refs.values(), file)
                self._packs[key] = Pack(Path(file.name), shallow, refs)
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


def _checkout_refs(located: LocatedCommit, depth: int, tags: bool) -> dict[str, str]:
    """Return the refs that actions/checkout would leave, by their names in the job's repository."""
    git, refs = located.git, {}
    if not depth:
        heads = {name.replace("heads", "remotes/origin", 1): sha for name, sha in git.refs("refs/heads").items()}
        refs = heads | git.refs("refs/remotes/origin", "refs/tags")
        refs.pop("refs/remotes/origin/HEAD", None)
    elif tags:
        names = git("tag", "--points-at", located.commit).splitlines()
        refs = {f"refs/tags/{name}": located.commit for name in names}
    own = re.sub(r"^refs/pull/", "refs/remotes/pull/", re.sub(r"^refs/heads/", "refs/remotes/origin/", located.ref))
    if own and not (own in refs and git.resolve_commit(refs[own]) == located.commit):  # an annotated tag stays one
        refs[own] = located.commit
    return refs
