"""Local copies of other repositories, so that they are fetched once and then work offline."""

import fcntl
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

from stoker.errors import StokerError
from stoker.git import cancellation
from stoker.git.access import Access
from stoker.git.command import Git, GitError
from stoker.git.credentials import without_credentials
from stoker.git.remote import Remote, StallError

_FULL_COMMIT = re.compile(r"[0-9a-f]{40}")
_STALL_SECONDS_WITH_FALLBACK = 10
"""How many seconds a remote may stay silent when an earlier copy could be used instead."""
_LOCK_POLL_SECONDS = 0.05
_LOCK_MARGIN_SECONDS = 5
"""A fetch that waits for another gives up this much later, since the other should have given up by then."""

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # only the service has a log; elsewhere the job's output reports it


class _BaseMirror:
    """A bare local copy of a remote repository, with a lock that all Stoker processes share.

    Each kind of `Access` has a folder of its own.
    """

    suffix = ""

    def __init__(self, mirrors: Path, url: str, stall_timeout: float, access: Access) -> None:
        import hashlib  # most runs fetch nothing, and loading it costs them milliseconds

        self.url = url
        plain = without_credentials(url)
        name = re.sub(r"[^\w.-]", "_", plain.rstrip("/").rpartition("/")[2])[:60]
        digest = hashlib.sha256(plain.encode()).hexdigest()[:12]
        self.path = mirrors / f"{name}-{digest}{self.suffix}{access.folder_suffix}"
        options = ("--git-dir=.", "-c", "gc.auto=0", "-c", "maintenance.auto=false")
        self.git = Git(self.path, {}, options)
        self._access = access
        self._is_access_proven = not access.is_from_a_job
        self._stall_timeout = stall_timeout
        self._lock_file = self.path / "stoker.lock"
        self._remote = self._make_remote(stall_timeout)

    def _make_remote(self, stall_timeout: float) -> Remote:
        """Return a Remote that touches the lock file on progress, so that those who wait for the lock can see it."""
        return Remote(self.git, self.url, stall_timeout, self._access, self._lock_file.touch)

    def check_access(self) -> None:
        """Raise GitError unless the remote accepts a job's credentials. Other jobs' have filled the same folder."""
        if not self._is_access_proven:
            with self._locked():
                self._remote.list_refs("HEAD")
            self._is_access_proven = True

    def _acquire(self, lock: IO[bytes]) -> None:
        """Wait for the lock while the holder's fetch makes progress. The holder may be another, stopped, process."""
        idle_seconds, last_progress = 0.0, 0
        while idle_seconds < self._stall_timeout + _LOCK_MARGIN_SECONDS:
            with suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cancellation.current().raise_if_cancelled(_LOCK_POLL_SECONDS)
            progress = os.fstat(lock.fileno()).st_mtime_ns
            idle_seconds = idle_seconds + _LOCK_POLL_SECONDS if progress == last_progress else 0
            last_progress = progress
        url = without_credentials(self.url)
        raise StallError(f"cannot fetch {url}: another fetch of it has not moved for {idle_seconds:.0f} seconds")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock, with the repository created and cleaned up.

        Give up if two fetches stall during the wait, so that queued jobs do not each wait for a dead remote in turn. A
        single stall may be the fault of that one connection.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock_file.open("a+b", buffering=0) as lock:
            stalls_before = lock.tell()  # the file gains a byte with each stall
            self._acquire(lock)
            if lock.seek(0, os.SEEK_END) - stalls_before >= 2:
                url = without_credentials(self.url)
                raise StallError(f"cannot fetch {url}: the remote has just stopped answering two other fetches")
            if not (self.path / "HEAD").exists():
                self.git("init", "--quiet", "--bare")
            for leftover in (self.path / "shallow.lock", *self.path.glob("objects/pack/tmp_*")):
                leftover.unlink(missing_ok=True)  # left by an interrupted fetch
            try:
                yield
            except StallError as error:
                log.warning("%s", error.message)
                lock.write(b".")
                raise

    def _find_complete_commit(self, name: str) -> str:
        """Return the commit's id if it is here with all its files, which an interrupted fetch may have left out."""
        if commit := self.git.resolve_commit(name):
            with suppress(GitError):
                self.git("rev-list", "--quiet", "--objects", commit, "--not", "--all")
                return commit
        return ""


class Mirror(_BaseMirror):
    """A copy of all branches and tags, with their history."""

    fetch_error = ""
    """Why the last fetch failed, if the mirror is serving an older copy."""
    _fresh = False

    def _update(self) -> None:
        self._remote.fetch("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
        if match := re.search(r"^ref: (\S+)\tHEAD", self._remote.list_refs("HEAD"), re.M):
            self.git("symbolic-ref", "HEAD", match[1])

    def ensure(self, ref: str) -> None:
        """Update the mirror, at most once, unless it already has the commit that `ref` pins."""
        pinned = bool(_FULL_COMMIT.fullmatch(ref))
        if pinned and self._find_complete_commit(ref):
            return
        try:
            with self._locked():
                if not self._fresh and not self.fetch_error:
                    self._update()
                    self._fresh = True
                if re.match("refs/(?!heads/|tags/)", ref) or (pinned and not self._find_complete_commit(ref)):
                    local_ref = f"refs/pinned/{ref}" if pinned else ref
                    self._remote.fetch(f"+{ref}:{local_ref}")
        except GitError as error:
            self.fetch_error = error.message
        if self.fetch_error and not self._find_complete_commit(ref or "HEAD"):
            raise GitError(self.fetch_error)

    def fetch_lfs(self, commit: str) -> None:
        """Fetch a commit's LFS objects. This takes no lock, so other checkouts do not wait for gigabytes."""
        Remote(self.git, self.url, self._stall_timeout, self._access).fetch_lfs(commit)


class ShallowMirror(_BaseMirror):
    """A copy of only the commits that were asked for, since an action's history holds every bundle it has shipped."""

    suffix = "-shallow"

    def __init__(self, mirrors: Path, url: str, stall_timeout: float, access: Access) -> None:
        super().__init__(mirrors, url, stall_timeout, access)
        self._fetch_errors: dict[str, str] = {}
        """Each ref that the remote was asked about, with the error message if that failed."""

    def resolve(self, ref: str) -> tuple[str, str]:
        """Return the commit of `ref`, and the fetch error if the commit comes from an older copy.

        The remote is asked once about a name, and never about a commit that is already here.
        """
        pinned = bool(_FULL_COMMIT.fullmatch(ref.lower()))
        local_ref = f"refs/used/{quote(ref, safe='').replace('.', '%2E')}"
        is_cached = bool(self.git.resolve_commit(local_ref))
        if ref not in self._fetch_errors and not (pinned and is_cached):
            try:
                with self._locked():
                    if ref not in self._fetch_errors:  # another job of the run may have asked meanwhile
                        self._update(ref.lower() if pinned else self._look_up(ref, has_fallback=is_cached), local_ref)
                        self._fetch_errors[ref] = ""
            except GitError as error:
                self._fetch_errors[ref] = error.message
        commit = self.git.resolve_commit(local_ref)
        offline = self._fetch_errors.get(ref, "")
        if commit:
            return commit, offline
        if offline:
            raise GitError(offline)
        hint = "write all 40 digits of a commit" if re.fullmatch(r"[0-9a-f]{7,39}", ref) else "check it"
        raise StokerError(f"{without_credentials(self.url)} has no branch, tag or commit '{ref}'", hint)

    def _look_up(self, ref: str, has_fallback: bool) -> str:
        """Return the ref's full name on the remote, or an empty string. A tag wins over a branch."""
        names = [ref] if ref.startswith("refs/") or ref == "HEAD" else [f"refs/tags/{ref}", f"refs/heads/{ref}"]
        remote = (
            self._make_remote(min(_STALL_SECONDS_WITH_FALLBACK, self._stall_timeout)) if has_fallback else self._remote
        )
        listed = [row.partition("\t")[2] for row in remote.list_refs(*names).splitlines()]
        return next((name for name in names if name in listed), "")

    def _update(self, source: str, local_ref: str) -> None:
        if not source:
            self.git("update-ref", "-d", local_ref)
            return
        try:
            self._remote.fetch(f"+{source}:{local_ref}", options=("--depth=1", "--no-tags"))
        except GitError as error:
            if isinstance(error, StallError) or not re.search("shallow|unadvertised", error.stderr):
                raise
            # The remote is a plain file server, or does not serve commits by id.
            self._remote.fetch("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
            self._remote.fetch(f"+{source}:{local_ref}")
