"""What the jobs of a served run may check out.

A fork's code stays out of the runs that have secrets, and the operator's credentials out of a fork's runs.
"""

import re
from collections.abc import Callable
from pathlib import Path

from stoker.config.settings import Settings
from stoker.engine.request import RunRequest
from stoker.engine.sources import Kind, Located, Sources, beside, resolve
from stoker.errors import StokerError
from stoker.expressions.values import to_text
from stoker.git.clone import FULL_SHA, Clone
from stoker.git.credentials import without_credentials

_PULL_REF = re.compile(r"(?:refs/)?pull/([1-9]\d{0,17})/(head|merge)")
_OWN_COMMITS = (("before",), ("after",), ("pull_request", "base", "sha"), ("merge_group", "head_sha"))
_HEADS = (
    (("pull_request", "head", "repo"), ("pull_request", "head", "sha")),
    (("workflow_run", "head_repository"), ("workflow_run", "head_sha")),
)


def _refusal(what: str) -> StokerError:
    hint = "a fork's code runs only in its own, approved 'pull_request' run"
    return StokerError(f"{what} is on no branch or tag of this repository, so this run may not have it", hint)


class ServedSources(Sources):
    def __init__(
        self, home: Path, settings: Settings, request: RunRequest, clone: Clone, sign_in: Callable[[], None]
    ) -> None:
        """`sign_in` renews the clone's credentials."""
        super().__init__(home, settings, clone.folder, request.sha, request.event)
        self._clone = clone
        self._sign_in = sign_in
        self._untrusted = request.untrusted
        self._head = self._text("pull_request", "head", "sha")
        heads = {self._text(*name, "full_name").lower(): self._text(*sha) for name, sha in _HEADS if self._text(*sha)}
        self._vouched = {self._sha, heads.pop(request.project, ""), *(self._text(*path) for path in _OWN_COMMITS)}
        """The commits that the run may have, even if no branch leads to them any more."""
        self._vouched |= {self._head} if request.untrusted else set()
        self._forks = heads.keys() - {""}

    def _text(self, *path: str) -> str:
        return to_text(self._event.get(*path))

    def _from_fork(self, repository: str, ref: str) -> Located | None:
        """The fork's branch stands for the commit that was approved, wherever it has moved since."""
        if repository.lower() not in self._forks:
            return None
        branch = self._text("pull_request", "head", "ref")
        if not self._untrusted or ref not in (self._head, branch, f"refs/heads/{branch}"):
            raise _refusal(f"{repository}@{ref or 'HEAD'}")
        return self._here(self._head, "" if ref == self._head else f"refs/heads/{branch}")

    def locate(self, repository: str, ref: str) -> Located:
        return self._from_fork(repository, ref) or super().locate(repository, ref)

    def locate_used(self, repository: str, ref: str) -> Located:
        return self._from_fork(repository, ref) or super().locate_used(repository, ref)

    def _here(self, commit: str, ref: str) -> Located:
        return Located(self._clone.git, commit, ref, without_credentials(self._clone.url))

    def _own(self, ref: str) -> Located:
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
            self._sign_in()
            clone.update(int(pull[1]) if pull else 0)
            if FULL_SHA.fullmatch(wanted):
                clone.commit(wanted)
            commit, found = resolve(clone.git, wanted)
        if not commit:
            raise StokerError(f"{self._repository} has no branch, tag or commit '{wanted}'", "check 'ref'")
        # Only the remote can write a merge ref, so what it merges is all that counts.
        made_of = f"{commit}^@" if pull and found.endswith("/merge") else commit
        if commit not in self._vouched and not clone.is_own(made_of):
            raise _refusal(f"the commit {commit[:12]}")
        return self._here(commit, full or found)

    def _url_of(self, repository: str) -> str:
        configured = super()._url_of(repository)
        return f"{self.settings.git.host.rstrip('/')}/{repository}" if self._untrusted else configured

    def _copy(self, kind: type[Kind], url: str) -> Kind:
        if not self._untrusted:
            return super()._copy(kind, url)
        url = without_credentials(re.sub(r"^(?:ssh://)?git@([\w.-]+)[:/]", r"https://\1/", url))
        host, _, name = url.rpartition(without_credentials(self.settings.git.host).rstrip("/") + "/")
        is_hosted = not host and name != url and re.fullmatch(r"\w[\w.-]*/(?!\.\.?/?$)[\w.-]+/?", name)
        if not is_hosted and not url.startswith("https://"):
            raise StokerError(f"a fork's run may not fetch {url}", "use a public https URL")
        return kind(self._home / "mirrors", url, self.settings.git.stall_timeout, anonymous=True)

    def submodule(self, parent: Located, path: str, url: str, commit: str) -> Located:
        return self._mirrored(beside(parent.mirror.url if parent.mirror else self._clone.url, url), commit)

    def _fetch_lfs(self, located: Located) -> None:
        if located.mirror:
            super()._fetch_lfs(located)
        else:
            self._sign_in()
            self._clone.fetch_lfs(located.commit)
