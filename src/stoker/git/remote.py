"""Every git command that touches the network runs through `Remote`.

A command may take as long as it likes while it moves. It is ended once its processes have read, written and computed
nothing for `stall_timeout` seconds, which works alike for HTTP, SSH, git:// and LFS.
"""

import math
import os
import subprocess
from collections.abc import Callable, Collection

from stoker.git import cancellation, processes
from stoker.git.command import Git, GitError, finish
from stoker.git.credentials import logged_in, without_credentials

_CHECK_SECONDS = 0.5
_OWN_TIMEOUTS = ("http.lowSpeedTime", "lfs.activityTimeout", "lfs.dialTimeout", "lfs.tlsTimeout")


class StallError(GitError):
    """A fetch has stopped moving."""


def _wait(
    process: "subprocess.Popen[bytes]", stall_timeout: float, name: str, on_progress: Callable[[], None]
) -> bytes:
    """git's output. Silence is counted in checks and not by the clock, so that time under Ctrl-Z does not count."""
    silence, earlier = 0.0, processes.Work()
    while silence < stall_timeout:
        try:
            return finish(process, name, timeout=_CHECK_SECONDS)
        except subprocess.TimeoutExpired:
            cancellation.current().check()
        work = processes.work_of(process)
        if work is None or work.differs_from(earlier):
            silence = 0
            on_progress()
        else:
            silence += _CHECK_SECONDS
        earlier = work or earlier
    raise StallError(f"the remote sent nothing for {stall_timeout:g} seconds")


class Remote:
    """Its methods raise GitError, with a message that names the URL and holds no credentials."""

    def __init__(
        self, git: Git, url: str, stall_timeout: float, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._git = git
        self._url = url
        self._stall_timeout = stall_timeout
        self._on_progress = on_progress

    def fetch(self, *refspecs: str, options: Collection[str] = ()) -> None:
        self._run(
            lambda url: ["fetch", "--quiet", "--prune", "--no-recurse-submodules", *options, "--", url, *refspecs]
        )

    def list_refs(self, *patterns: str) -> str:
        """The output of `git ls-remote --symref`."""
        return self._run(lambda url: ["ls-remote", "--symref", "--", url, *patterns])

    def fetch_lfs(self, commit: str) -> None:
        self._run(lambda _: ["lfs", "fetch", "origin", commit])

    def _run(self, arguments_for: Callable[[str], list[str]]) -> str:
        try:
            git, url = logged_in(self._git, self._url)
            # git's own limits come second, for systems that have no /proc.
            settings = [(name, str(2 * math.ceil(self._stall_timeout))) for name in _OWN_TIMEOUTS]
            git = git.configured([*settings, ("http.lowSpeedLimit", "1"), ("remote.origin.url", url)])
            arguments, wanted = arguments_for(url), cancellation.current()
            wanted.check()
            with git.start(*arguments) as process:
                try:
                    with wanted.covering(process):
                        return os.fsdecode(_wait(process, self._stall_timeout, arguments[0], self._on_progress))
                finally:
                    processes.end(process)
                    wanted.check()  # a git that was ended for that reason has not failed
        except GitError as error:
            raise type(error)(
                without_credentials(f"cannot fetch {self._url}: {error.message.removesuffix('.')}")
            ) from None
