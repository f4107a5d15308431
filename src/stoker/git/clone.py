"""The service's own bare clone of a repository."""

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
"""Matches a ref whose name is not valid UTF-8. No event can name such a ref."""
_LOCK_POLL_SECONDS = 0.1


class FetchError(MachineError):
    """The remote cannot be read just now."""


class StalledRemoteError(FetchError):
    """The remote has stopped answering."""


class GitCommit(Struct, frozen=True):
    """The metadata of a commit."""

    sha: str
    parents: list[str]
    time: int
    timestamp: str
    tree: str
    author: tuple[str, str]
    """The name and the email address."""
    committer: tuple[str, str]
    message: str


def clone_folder(home: Path, repository: str) -> Path:
    """Return the folder that holds the clone of `owner/name`."""
    return home / "repositories" / repository.lower().replace("/", "+")


class Clone:
    """A bare clone that several threads share. One of them fetches at a time."""

    def __init__(self, folder: Path, url: str, stall_timeout: float) -> None:
        self.folder = folder
        self.url = url
        self.env: Mapping[str, str] = {}
        """The environment variables that hold the credentials for the next fetch."""
        self.git = self._git({})
        self.refs: dict[str, str] = {}
        """The branches and tags, as of the last update."""
        self.updated_at = 0.0
        """When the last update began, by the monotonic clock. 0 if it did not succeed."""
        self._stall_timeout = stall_timeout
        self._last_stall: FetchError | None = None
        self._write_lock = threading.RLock()

    def _git(self, env: Mapping[str, str]) -> Git:
        return Git(self.folder, {**env, "GIT_DIR": str(self.folder / ".git")}, _OPTIONS)

    def _init_or_repair(self) -> None:
        """Create the repository, or clean up the lock files and partial packs that a killed git has left."""
        git_dir = self.folder / ".git"
        git_dir.mkdir(parents=True, exist_ok=True)
        for leftover in (*git_dir.glob("*.lock"), *git_dir.glob("refs/**/*.lock"), *git_dir.glob("objects/pack/tmp_*")):
            leftover.unlink(missing_ok=True)
        self.git("init", "--quiet", "--bare", "--template=")

    @contextmanager
    def _locked_remote(self) -> Iterator[Remote]:
        """Give one thread at a time access to the remote.

        If a fetch stalls, the threads that were waiting for it fail too, so that each does not wait as long again.
        """
        stall_before = self._last_stall
        while not self._write_lock.acquire(timeout=_LOCK_POLL_SECONDS):
            cancellation.current().raise_if_cancelled()
        try:
            if self._last_stall and self._last_stall is not stall_before:
                raise StalledRemoteError(self._last_stall.message, self._last_stall.hint)
            yield Remote(self._git(self.env), self.url, self._stall_timeout)
        except StallError as error:
            self._last_stall = StalledRemoteError(error.message, "check the network and the remote")
            raise self._last_stall from None
        except GitError as error:
            raise FetchError(error.message, "check the URL, the network and the credentials") from None
        finally:
            self._write_lock.release()

    def update(self, pull: int = 0) -> None:
        """Fetch every branch and tag, and the refs of the pull request numbered `pull`, if any."""
        refspecs = list(_BRANCHES_AND_TAGS)
        if pull:
            refspecs.append(f"+refs/pull/{pull}/*:refs/pull/{pull}/*")
        asked_at = time.monotonic()
        with self._locked_remote() as remote:
            if not pull and self.updated_at > asked_at:  # another thread has done it during the wait
                return
            began = time.monotonic()
            last_update_succeeded = bool(self.updated_at)
            self.updated_at = 0
            if not last_update_succeeded or not (self.folder / ".git/HEAD").exists():
                self._init_or_repair()
            remote.fetch(*refspecs, options=["--no-tags"])
            found = self.git.refs("refs/heads", "refs/tags")
            self.refs = {ref: sha for ref, sha in found.items() if not _NOT_UTF8.search(ref)}
            self.updated_at = began

    def fetch_lfs(self, sha: str) -> None:
        """Fetch a commit's LFS objects. This takes no lock, since events must not wait for a job's gigabytes."""
        Remote(self._git(self.env), self.url, self._stall_timeout).fetch_lfs(sha)

    def fetch_default_branch(self) -> str:
        """Return the remote's default branch, or an empty string."""
        with self._locked_remote() as remote:
            match = re.search(r"^ref: refs/heads/(\S+)\tHEAD$", remote.list_refs("HEAD"), re.M)
        return match[1] if match else ""

    def find_commit(self, name: str) -> GitCommit | None:
        """Look up a commit by full ref name or by id. A commit that no ref leads to any more is fetched by its id."""
        is_id = FULL_SHA.fullmatch(name)
        if not is_id:
            name = self.refs.get(name, "")
        if not name:
            return None
        found = self._read_commit(name)
        if not found and is_id:
            try:
                with self._locked_remote() as remote:
                    # Keep it as one pack, so that an interrupted fetch leaves no commit without its files.
                    remote.fetch(name, options=["--no-tags", "--keep"])
            except StalledRemoteError:  # which does not mean that the commit is missing
                raise
            except FetchError:
                return None
        return found or self._read_commit(name)

    def _read_commit(self, name: str) -> GitCommit | None:
        form = "--format=%H%x00%P%x00%ct%x00%cI%x00%T%x00%an%x00%ae%x00%cn%x00%ce%x00%B"
        try:
            output = self.git.output("log", "-1", "--no-show-signature", form, f"{name}^{{commit}}", "--")
        except GitError:
            return None
        sha, parents, seconds, stamp, tree, *people, message = output.decode(errors="replace").split("\0", 9)
        author, committer = (people[0], people[1]), (people[2], people[3])
        return GitCommit(sha, parents.split(), int(seconds or 0), stamp, tree, author, committer, message.strip())

    def merge(self, base: GitCommit, head: GitCommit) -> GitCommit | None:
        """Merge two commits, or return None if they conflict. The same two always give the same commit."""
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
        arguments = ("-m", f"Merge {head.sha} into {base.sha}", "-p", base.sha, "-p", head.sha)
        return self._read_commit(git("commit-tree", "--no-gpg-sign", *arguments, output.decode().strip()))

    def changed_files(self, before: str, after: str) -> list[str]:
        """Return the paths that differ between two commits."""
        listing = self.git.output("diff-tree", "-r", "--name-only", "--no-renames", "-z", before, after, "--")
        return listing.decode(errors="replace").split("\0")[:-1]

    def compact(self, needed: Collection[str]) -> None:
        """Drop the objects that no branch, tag or `needed` commit leads to, once git considers them old."""
        with self._write_lock:
            rows = self.git("cat-file", "--batch-check", data="".join(f"{sha}\n" for sha in needed)).splitlines()
            kept = {f"refs/kept/{sha}": sha for sha, kind, *_ in map(str.split, rows) if kind == "commit"}
            commands = [f"delete {ref}\n" for ref in self.git.refs("refs/pull", "refs/kept").keys() - kept]
            commands += [f"update {ref} {sha}\n" for ref, sha in kept.items()]
            self.git("update-ref", "--stdin", data="".join(commands))
            self.git("gc", "--quiet")

    def is_on_branch_or_tag(self, sha: str) -> bool:
        """Return whether a branch or a tag leads to the commit, so that somebody with push access put it there."""
        return not self.git("rev-list", "-1", sha, "--not", "--branches", "--tags", "--")
