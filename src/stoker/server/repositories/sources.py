"""What the jobs of a served run may check out. A fork's code stays out of the runs that have secrets."""

import re
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from stoker.config.settings import Settings
from stoker.engine.request import RunRequest
from stoker.engine.sources import LocatedCommit, SourceProvider, resolve
from stoker.errors import StokerError
from stoker.expressions.values import to_text
from stoker.git.clone import FULL_SHA, Clone, FetchError
from stoker.git.urls import absolute_submodule_url
from stoker.protocol.job_api import NO_LOGIN, GetSource, GitLogin
from stoker.server.repositories.remotes import ForkRemotes, ServedRemotes

_PULL_REF = re.compile(r"(?:refs/)?pull/([1-9]\d{0,17})/(head|merge)")
_OWN_COMMITS = (("before",), ("after",), ("pull_request", "base", "sha"), ("merge_group", "head_sha"))
_HEADS = (
    (("pull_request", "head", "repo"), ("pull_request", "head", "sha")),
    (("workflow_run", "head_repository"), ("workflow_run", "head_sha")),
)


def _foreign_commit_error(what: str) -> StokerError:
    hint = "a fork's code runs only in its own, approved 'pull_request' run"
    return StokerError(f"{what} is on no branch or tag of this repository, so this run may not have it", hint)


class ServedSources(SourceProvider):
    """Locates the repositories and commits that a served run's jobs ask for, and refuses those they may not have."""

    def __init__(
        self, home: Path, settings: Settings, request: RunRequest, clone: Clone, refresh_credentials: Callable[[], None]
    ) -> None:
        """`refresh_credentials` renews the clone's credentials."""
        super().__init__(home, settings, clone.folder, request.sha, request.event)
        self._clone = clone
        self._refresh_credentials = refresh_credentials
        self._untrusted = request.untrusted
        self._remotes = (ForkRemotes if request.untrusted else ServedRemotes)(home, settings)
        self._head = self._text("pull_request", "head", "sha")
        heads = {}
        for repository_path, sha_path in _HEADS:
            if sha := self._text(*sha_path):
                heads[self._text(*repository_path, "full_name").lower()] = sha
        self._allowed_commits = {
            self._sha,
            heads.pop(request.project, ""),
            *(self._text(*path) for path in _OWN_COMMITS),
        }
        """The commits that the run may have, even if no branch leads to them any more."""
        if request.untrusted:
            self._allowed_commits.add(self._head)
        self._forks = heads.keys() - {""}

    def _text(self, *path: str) -> str:
        return to_text(self._event.get(*path))

    def _from_fork(self, repository: str, ref: str) -> LocatedCommit | None:
        """Locate a ref of the pull request's fork.

        Its branch means the approved commit, wherever it has moved since.
        """
        if repository.lower() not in self._forks:
            return None
        branch = self._text("pull_request", "head", "ref")
        if not self._untrusted or ref not in (self._head, branch, f"refs/heads/{branch}"):
            raise _foreign_commit_error(f"{repository}@{ref or 'HEAD'}")
        return self._in_clone(self._head, "" if ref == self._head else f"refs/heads/{branch}")

    def _needs_current_refs(self, request: GetSource) -> bool:
        """Return whether a checkout gets branches or tags, which an earlier job of the run may have pushed."""
        if self._untrusted or not self._is_own(request.repository):
            return False
        names_one = request.ref and not FULL_SHA.fullmatch(request.ref) and not _PULL_REF.fullmatch(request.ref)
        return bool(names_one or request.tags or not request.depth)

    def _state_of_refs(self, request: GetSource) -> object:
        return frozenset(self._clone.refs.items()) if self._needs_current_refs(request) else None

    def locate(self, request: GetSource) -> LocatedCommit:
        """Locate what a checkout asks for. As on GitHub, a branch or tag that it names is taken as it is now."""
        if not self._needs_current_refs(request):
            return self._from_fork(request.repository, request.ref) or super().locate(request)
        try:
            self._refresh_credentials()
            self._clone.update()
        except FetchError as error:
            return replace(super().locate(request), note=f"Using an earlier copy: {error.message}")
        located = super().locate(request)
        if request.ref and located.ref in self._clone.refs:
            return replace(located, commit=self._clone.git.resolve_commit(located.ref) or located.commit)
        return located

    def locate_used(self, repository: str, ref: str, login: GitLogin = NO_LOGIN) -> LocatedCommit:
        return self._from_fork(repository, ref) or super().locate_used(repository, ref, login)

    def _in_clone(self, commit: str, ref: str) -> LocatedCommit:
        return LocatedCommit(self._clone.git, commit, ref, self._clone.url)

    def _locate_own(self, ref: str, login: GitLogin) -> LocatedCommit:
        """Locate a ref of the run's own repository, and refuse a commit that only a fork's pull request has."""
        clone, own = self._clone, self._event.ref
        pull = _PULL_REF.fullmatch(ref)
        if ref in ("", own, own.split("/", 2)[-1]):
            wanted, full = self._sha, own
        elif pull and self._head and pull.groups() == (self._text("pull_request", "number"), "head"):
            wanted, full = self._head, f"refs/pull/{pull[1]}/head"
        else:
            wanted, full = f"refs/pull/{pull[1]}/{pull[2]}" if pull else ref, ""
        commit, found = resolve(clone.git, wanted)
        if not commit or (pull and not full):
            self._refresh_credentials()
            clone.update(int(pull[1]) if pull else 0)
            if FULL_SHA.fullmatch(wanted):
                clone.find_commit(wanted)
            commit, found = resolve(clone.git, wanted)
        if not commit:
            raise StokerError(f"{self._repository} has no branch, tag or commit '{wanted}'", "check 'ref'")
        # Only the remote can write a merge ref, so what it merges is all that counts.
        merged_commits = f"{commit}^@" if pull and found.endswith("/merge") else commit
        if commit not in self._allowed_commits and not clone.is_on_branch_or_tag(merged_commits):
            raise _foreign_commit_error(f"the commit {commit[:12]}")
        return self._in_clone(commit, full or found)

    def submodule(self, parent: LocatedCommit, path: str, url: str, commit: str, login: GitLogin) -> LocatedCommit:
        return self._mirrored(absolute_submodule_url(parent.url, url), commit, login)

    def _fetch_lfs(self, located: LocatedCommit) -> None:
        if located.mirror:
            super()._fetch_lfs(located)
        else:
            self._refresh_credentials()
            self._clone.fetch_lfs(located.commit)
