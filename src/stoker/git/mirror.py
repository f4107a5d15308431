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
from stoker.git.command import Git, GitError
from stoker.git.credentials import without_credentials
from stoker.git.remote import Remote, StallError

_FULL_COMMIT = re.compile(r"[0-9a-f]{40}")
_PATIENCE = 10
"""Seconds of silence to bear when an earlier copy would do."""
_LOCK_POLL_SECONDS = 0.05
_LOCK_MARGIN_SECONDS = 5
"""A fetch that waits for another gives up this much later, since the other should have given up by then."""
_HINT = "check the name, the network and your git credentials"
_ANONYMOUS = {
    "HOME": "/nonexistent",  # for .netrc
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_COUNT": "0",
    "GIT_ASKPASS": "",
    "GIT_ALLOW_PROTOCOL": "https:http:git:file",
}

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # only the service has a log; elsewhere the job's output tells


class _Copy:
    """Fetches with the user's own git settings and credentials, or else anonymously and into a copy of its own."""

    suffix = ""

    def __init__(self, mirrors: Path, url: str, stall_timeout: float, anonymous: bool = False) -> None:
        import hashlib  # most runs fetch nothing, and loading it costs them milliseconds

        self.url = url
        plain = without_credentials(url)
        name = re.sub(r"[^\w.-]", "_", plain.rstrip("/").rpartition("/")[2])[:60]
        digest = hashlib.sha256(plain.encode()).hexdigest()[:12]
        self.path = mirrors / f"{name}-{digest}{self.suffix}{'-anonymous' * anonymous}"
        options = ("--git-dir=.", "-c", "gc.auto=0", "-c", "maintenance.auto=false")
        self.git = Git(self.path, _ANONYMOUS if anonymous else {}, options)
        self._stall_timeout = stall_timeout
        self._lock_file = self.path / "stoker.lock"
        self._remote = self._remote_within(stall_timeout)

    def _remote_within(self, stall_timeout: float) -> Remote:
        """Its progress shows in the time of the lock file, to those who wait for the lock."""
        return Remote(self.git, self.url, stall_timeout, on_progress=self._lock_file.touch)

    def _acquire(self, lock: IO[bytes]) -> None:
        """Waits for as long as the holder's fetch moves. The holder may be another command, which may be stopped."""
        silence, last_progress = 0.0, 0
        while silence < self._stall_timeout + _LOCK_MARGIN_SECONDS:
            with suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cancellation.current().check(_LOCK_POLL_SECONDS)
            progress = os.fstat(lock.fileno()).st_mtime_ns
            silence = silence + _LOCK_POLL_SECONDS if progress == last_progress else 0
            last_progress = progress
        url = without_credentials(self.url)
        raise StallError(f"cannot fetch {url}: another fetch of it has not moved for {silence:.0f} seconds")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Gives up if two fetches stall while it waits, so that a queue of jobs does not wait out the remote in turn.

        A single stall may be the fault of that one connection.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock_file.open("a+b", buffering=0) as lock:
            stalls_before = lock.tell()  # the file gains a byte with each stall
            self._acquire(lock)
            if lock.seek(0, os.SEEK_END) - stalls_before >= 2:
                url = without_credentials(self.url)
                raise StallError(f"cannot fetch {url}: the remote has just fallen silent on two other fetches")
            if not (self.path / "HEAD").exists():
                self.git("init", "--quiet", "--bare")
            for leftover in (self.path / "shallow.lock", *self.path.glob("objects/pack/tmp_*")):
                leftover.unlink(missing_ok=True)  # of a fetch that was ended
            try:
                yield
            except StallError as error:
                log.warning("%s", error.message)
                lock.write(b".")
                raise

    def _commit(self, name: str) -> str:
        """The commit, if it is here with all its files. A fetch that was ended can leave a commit without them."""
        if commit := self.git.commit(name):
            with suppress(GitError):
                self.git("rev-list", "--quiet", "--objects", commit, "--not", "--all")
                return commit
        return ""


class Mirror(_Copy):
    """All branches and tags, with their history."""

    offline = ""
    """Why the last fetch failed, if the mirror is serving an older copy."""
    _fresh = False

    def _update(self) -> None:
        self._remote.fetch("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
        if match := re.search(r"^ref: (\S+)\tHEAD", self._remote.list_refs("HEAD"), re.M):
            self.git("symbolic-ref", "HEAD", match[1])

    def ensure(self, ref: str) -> None:
        """Brings the mirror up to date, once, unless it already has the commit that `ref` pins."""
        pinned = bool(_FULL_COMMIT.fullmatch(ref))
        if pinned and self._commit(ref):
            return
        try:
            with self._locked():
                if not self._fresh and not self.offline:
                    self._update()
                    self._fresh = True
                if ref.startswith("refs/pull/") or (pinned and not self._commit(ref)):
                    self._remote.fetch(f"+{ref}:{f'refs/pinned/{ref}' if pinned else ref}")
        except GitError as error:
            self.offline = error.message
        if self.offline and not self._commit(ref or "HEAD"):
            raise GitError(self.offline, _HINT)

    def fetch_lfs(self, commit: str) -> None:
        """It takes no lock, since other checkouts must not wait for gigabytes that they do not need."""
        Remote(self.git, self.url, self._stall_timeout).fetch_lfs(commit)


class ShallowMirror(_Copy):
    """Only the commits that were asked for. The history of an action holds every bundle that it ever shipped."""

    suffix = "-shallow"

    def __init__(self, mirrors: Path, url: str, stall_timeout: float, anonymous: bool = False) -> None:
        super().__init__(mirrors, url, stall_timeout, anonymous)
        self._asked: dict[str, str] = {}
        """Each ref that the remote was asked about, with why that failed."""

    def resolve(self, ref: str) -> tuple[str, str]:
        """The commit, and why it is an older copy if it is.

        The remote is asked once about a name, and never about a commit that is here.
        """
        pinned = bool(_FULL_COMMIT.fullmatch(ref.lower()))
        kept = f"refs/used/{quote(ref, safe='').replace('.', '%2E')}"
        is_here = bool(self.git.commit(kept))
        if ref not in self._asked and not (pinned and is_here):
            try:
                with self._locked():
                    if ref not in self._asked:  # another job of the run may have asked meanwhile
                        self._update(ref.lower() if pinned else self._look_up(ref, hurry=is_here), kept)
                        self._asked[ref] = ""
            except GitError as error:
                self._asked[ref] = error.message
        commit = self.git.commit(kept)
        offline = self._asked.get(ref, "")
        if commit:
            return commit, offline
        if offline:
            raise GitError(offline, _HINT)
        hint = "write all 40 digits of a commit" if re.fullmatch(r"[0-9a-f]{7,39}", ref) else "check it"
        raise StokerError(f"{without_credentials(self.url)} has no branch, tag or commit '{ref}'", hint)

    def _look_up(self, ref: str, hurry: bool) -> str:
        """The full name on the remote, or nothing. A tag wins over a branch."""
        names = [ref] if ref.startswith("refs/") or ref == "HEAD" else [f"refs/tags/{ref}", f"refs/heads/{ref}"]
        remote = self._remote_within(min(_PATIENCE, self._stall_timeout)) if hurry else self._remote
        listed = [row.partition("\t")[2] for row in remote.list_refs(*names).splitlines()]
        return next((name for name in names if name in listed), "")

    def _update(self, source: str, kept: str) -> None:
        if not source:
            self.git("update-ref", "-d", kept)
            return
        try:
            self._remote.fetch(f"+{source}:{kept}", options=("--depth=1", "--no-tags"))
        except GitError as error:
            if isinstance(error, StallError) or not re.search("shallow|unadvertised", error.message):
                raise
            # A plain file server, or one that hands out no commit by its id.
            self._remote.fetch("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
            self._remote.fetch(f"+{source}:{kept}")
