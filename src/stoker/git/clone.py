"""The service's own copy of a repository. It has no work tree."""

import re
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from stoker.errors import MachineError
from stoker.git import cancellation
from stoker.git.command import Git, GitError
from stoker.git.remote import Remote, StallError

FULL_SHA = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")

_BRANCHES_AND_TAGS = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
_SETTINGS = "gc.auto=0 maintenance.auto=false core.hooksPath=/dev/null"
_OPTIONS = tuple(word for setting in _SETTINGS.split() for word in ("-c", setting))
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
"""No event can name such a ref."""
_LOCK_POLL_SECONDS = 0.1


class FetchError(MachineError):
    """The remote cannot be read just now."""


class SilentRemoteError(FetchError):
    """The remote has stopped answering."""


class Commit(Struct, frozen=True):
    sha: str
    parents: list[str]
    time: int
    timestamp: str
    tree: str
    author: tuple[str, str]
    """The name and the address."""
    committer: tuple[str, str]
    message: str


def folder_of(home: Path, repository: str) -> Path:
    return home / "repositories" / repository.lower().replace("/", "+")


class Clone:
    def __init__(self, folder: Path, url: str, stall_timeout: float) -> None:
        self.folder = folder
        self.url = url
        self.env: Mapping[str, str] = {}
        """Carries the credentials for the next fetch."""
        self.git = self._git({})
        self.refs: dict[str, str] = {}
        """The branches and tags, as of the last update."""
        self.updated_at = 0.0
        """When the last update began, by the monotonic clock. 0 if it did not succeed."""
        self._stall_timeout = stall_timeout
        self._last_stall: FetchError | None = None
        self._writing = threading.RLock()

    def _git(self, env: Mapping[str, str]) -> Git:
        return Git(self.folder, {**env, "GIT_DIR": str(self.folder / ".git")}, _OPTIONS)

    def _mend(self) -> None:
        """Makes the repository, or clears away what a git that was killed has left."""
        inside = self.folder / ".git"
        inside.mkdir(parents=True, exist_ok=True)
        for leftover in (*inside.glob("*.lock"), *inside.glob("refs/**/*.lock"), *inside.glob("objects/pack/tmp_*")):
            leftover.unlink(missing_ok=True)
        self.git("init", "--quiet", "--bare", "--template=")

    @contextmanager
    def _remote(self) -> Iterator[Remote]:
        """One thread at a time. Those that wait for a fetch which stalls fail with it, and do not each wait as long."""
        stall_before = self._last_stall
        while not self._writing.acquire(timeout=_LOCK_POLL_SECONDS):
            cancellation.current().check()
        try:
            if self._last_stall and self._last_stall is not stall_before:
                raise SilentRemoteError(self._last_stall.message, self._last_stall.hint)
            yield Remote(self._git(self.env), self.url, self._stall_timeout)
        except StallError as error:
            self._last_stall = SilentRemoteError(error.message, "check the network and the remote")
            raise self._last_stall from None
        except GitError as error:
            raise FetchError(error.message, "check the URL, the network and the credentials") from None
        finally:
            self._writing.release()

    def update(self, pull: int = 0) -> None:
        """Fetches every branch and tag, and the refs of one pull request."""
        refspecs = [*_BRANCHES_AND_TAGS, *([f"+refs/pull/{pull}/*:refs/pull/{pull}/*"] if pull else [])]
        with self._remote() as remote:
            began, earlier, self.updated_at = time.monotonic(), self.updated_at, 0
            if not earlier or not (self.folder / ".git/HEAD").exists():
                self._mend()
            remote.fetch(*refspecs, options=["--no-tags"])
            found = self.git.refs("refs/heads", "refs/tags")
            self.refs = {ref: sha for ref, sha in found.items() if not _NOT_UTF8.search(ref)}
            self.updated_at = began

    def fetch_lfs(self, sha: str) -> None:
        """It takes no lock, since events must not wait for gigabytes of a job's."""
        Remote(self._git(self.env), self.url, self._stall_timeout).fetch_lfs(sha)

    def remote_default(self) -> str:
        """The branch that the remote's HEAD names, or nothing."""
        with self._remote() as remote:
            match = re.search(r"^ref: refs/heads/(\S+)\tHEAD$", remote.list_refs("HEAD"), re.M)
        return match[1] if match else ""

    def commit(self, name: str) -> Commit | None:
        """`name` is a full ref or id. A commit that no ref leads to any more is asked for by its id."""
        is_id = FULL_SHA.fullmatch(name)
        if not is_id and not (name := self.refs.get(name, "")):
            return None
        if not (found := self._describe(name)) and is_id:
            try:
                with self._remote() as remote:
                    # As one pack, so that a fetch which is cut leaves no commit without its files.
                    remote.fetch(name, options=["--no-tags", "--keep"])
            except SilentRemoteError:  # which does not mean that the commit is missing
                raise
            except FetchError:
                return None
        return found or self._describe(name)

    def _describe(self, name: str) -> Commit | None:
        form = "--format=%H%x00%P%x00%ct%x00%cI%x00%T%x00%an%x00%ae%x00%cn%x00%ce%x00%B"
        try:
            output = self.git.output("log", "-1", "--no-show-signature", form, f"{name}^{{commit}}", "--")
        except GitError:
            return None
        sha, parents, seconds, stamp, tree, *people, message = output.decode(errors="replace").split("\0", 9)
        author, committer = (people[0], people[1]), (people[2], people[3])
        return Commit(sha, parents.split(), int(seconds or 0), stamp, tree, author, committer, message.strip())

    def merge(self, base: Commit, head: Commit) -> Commit | None:
        """None if the two conflict. The same two always give the same commit."""
        with self.git.start("merge-tree", "--write-tree", "--no-messages", base.sha, head.sha) as process:
            output, errors = process.communicate()
        if process.returncode == 1 or b"unrelated histories" in errors:
            return None
        if process.returncode:
            message = f"cannot merge {head.sha[:12]}: {errors.decode(errors='replace').strip()[:300]}"
            raise GitError(message, "merging needs git 2.38 or later")
        identity = {"NAME": "Stoker", "EMAIL": "stoker@localhost", "DATE": f"@{max(base.time, head.time, 1)} +0000"}
        git = self._git(
            {f"GIT_{who}_{key}": value for who in ("AUTHOR", "COMMITTER") for key, value in identity.items()}
        )
        about = ("-m", f"Merge {head.sha} into {base.sha}", "-p", base.sha, "-p", head.sha)
        return self._describe(git("commit-tree", "--no-gpg-sign", *about, output.decode().strip()))

    def changed(self, before: str, after: str) -> list[str]:
        listing = self.git.output("diff-tree", "-r", "--name-only", "--no-renames", "-z", before, after, "--")
        return listing.decode(errors="replace").split("\0")[:-1]

    def compact(self, needed: Collection[str]) -> None:
        """Drops what neither a branch, a tag nor one of the `needed` commits leads to, once git deems it old."""
        with self._writing:
            rows = self.git("cat-file", "--batch-check", data="".join(f"{sha}\n" for sha in needed)).splitlines()
            kept = {f"refs/kept/{sha}": sha for sha, kind, *_ in map(str.split, rows) if kind == "commit"}
            orders = [f"delete {ref}\n" for ref in self.git.refs("refs/pull", "refs/kept").keys() - kept]
            self.git(
                "update-ref",
                "--stdin",
                data="".join([*orders, *(f"update {ref} {sha}\n" for ref, sha in kept.items())]),
            )
            self.git("gc", "--quiet")

    def is_own(self, sha: str) -> bool:
        """Whether a branch or a tag leads to the commit, so that somebody with the right to push has put it there."""
        return not self.git("rev-list", "-1", sha, "--not", "--branches", "--tags", "--")
