"""Fetches Node into the tool cache, laid out as actions/setup-node does."""

import fcntl
import hashlib
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import httpx

from stoker.errors import MachineError, StokerError
from stoker.git.credentials import without_credentials
from stoker.worker.files.archives import untar

_TIMEOUT = httpx.Timeout(30, connect=5)


class UnavailableError(StokerError):
    """The mirror does not answer, or lacks the build."""


def _download(url: str, into: IO[bytes], check: Callable[[], None]) -> None:
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=_TIMEOUT) as response:
            if not response.is_success:
                raise UnavailableError(f"{without_credentials(url)} answers {response.status_code}")
            for chunk in response.iter_bytes():
                check()
                into.write(chunk)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UnavailableError(without_credentials(f"cannot fetch {url}: {error}")) from None
    into.seek(0)


@contextmanager
def _locked(path: Path, check: Callable[[], None]) -> Iterator[None]:
    with path.open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                check()
                time.sleep(0.05)
        yield


def install(mirror: str, major: int, build: str, folder: Path, check: Callable[[], None]) -> Path:
    """Install the newest release of `major`, and return its `node`. `build` is, for example, x64, arm64 or x64-musl."""
    mirror = mirror.rstrip("/")
    with tempfile.TemporaryFile() as listing:
        _download(f"{mirror}/latest-v{major}.x/SHASUMS256.txt", listing, check)
        entry = rf"^([0-9a-f]{{64}}) [ *](node-v({major}\.\d+\.\d+)-linux-{re.escape(build)}\.tar\.gz)\r?$"
        match = re.search(entry, listing.read(1 << 20).decode(errors="replace"), re.M)
    if not match:
        raise UnavailableError(f"{without_credentials(mirror)} lists no Node {major} for linux-{build}")
    expected, name, version = match.groups()
    target, complete = folder / version / build, folder / version / f"{build}.complete"
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder / f".{major}.lock", check), tempfile.TemporaryFile(dir=folder) as archive:
        if not (complete.exists() and (target / "bin/node").exists()):
            _download(f"{mirror}/v{version}/{name}", archive, check)
            if (actual := hashlib.file_digest(archive, "sha256").hexdigest()) != expected:
                hint = "run the job again, and if that fails too, check 'node_mirror' under [actions]"
                raise MachineError(f"{name} has the checksum {actual}, not the published {expected}", hint)
            archive.seek(0)
            shutil.rmtree(target, ignore_errors=True)
            untar(archive, target, check)
            complete.touch()
    return target / "bin/node"
