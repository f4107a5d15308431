"""Downloads a file that several jobs may want at once."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import httpx

from stoker.errors import StokerError
from stoker.git.credentials import without_credentials

_TIMEOUT = httpx.Timeout(30, connect=5)


class UnavailableError(StokerError):
    """The server does not answer, or lacks the file."""


def download(url: str, into: IO[bytes], check: Callable[[], None]) -> None:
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
def locked(path: Path, check: Callable[[], None]) -> Iterator[None]:
    with path.open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                check()
                time.sleep(0.05)
        yield
