"""Runs every git command that uses the network.

A command may take any time while it makes progress. It is terminated once its processes have read, written and computed
nothing for `stall_timeout` seconds, which works alike for HTTP, SSH, git:// and LFS.
"""

import math
import os
import subprocess
from collections.abc import Callable, Collection

from stoker.git import cancellation, processes
from stoker.git.access import Access
from stoker.git.command import Git, GitError, wait_for_output
from stoker.git.credentials import without_credentials

_OWN_ACCESS = Access()
_CHECK_SECONDS = 0.5
_GIT_TIMEOUT_SETTINGS = ("http.lowSpeedTime", "lfs.activityTimeout", "lfs.dialTimeout", "lfs.tlsTimeout")


class StallError(GitError):
    """A fetch has stopped making progress."""


def _wait_unless_stalled(
    process: "subprocess.Popen[bytes]", stall_timeout: float, name: str, on_progress: Callable[[], None]
) -> bytes:
    """Wait for git and return its output, or raise if it stalls.

    Idle time is counted in checks and not by the clock, so that time spent suspended by Ctrl-Z does not count.
    """
    idle_seconds, earlier = 0.0, processes.GitActivity()
    while idle_seconds < stall_timeout:
        try:
            return wait_for_output(process, name, timeout=_CHECK_SECONDS)
        except subprocess.TimeoutExpired:
            cancellation.current().raise_if_cancelled()
        activity = processes.measure_activity(process)
        if activity is None or activity.has_advanced_since(earlier):
            idle_seconds = 0
            on_progress()
        else:
            idle_seconds += _CHECK_SECONDS
        earlier = activity or earlier
    raise StallError(f"the remote sent nothing for {stall_timeout:g} seconds")


class Remote:
    """A remote repository. Its methods raise GitError, with a message that names the URL and holds no credentials."""

    def __init__(
        self,
        git: Git,
        url: str,
        stall_timeout: float,
        access: Access = _OWN_ACCESS,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._git = git
        self._url = url
        self._stall_timeout = stall_timeout
        self._access = access
        self._on_progress = on_progress

    def fetch(self, *refspecs: str, options: Collection[str] = ()) -> None:
        self._run(
            lambda url: ["fetch", "--quiet", "--prune", "--no-recurse-submodules", *options, "--", url, *refspecs]
        )

    def list_refs(self, *patterns: str) -> str:
        """Return the output of `git ls-remote --symref`."""
        return self._run(lambda url: ["ls-remote", "--symref", "--", url, *patterns])

    def fetch_lfs(self, commit: str) -> None:
        self._run(lambda _: ["lfs", "fetch", "origin", commit])

    def _run_signed_in(self, git: Git, url: str, arguments: list[str]) -> str:
        # git's own timeouts are the fallback for systems that have no /proc.
        settings = [(name, str(2 * math.ceil(self._stall_timeout))) for name in _GIT_TIMEOUT_SETTINGS]
        git = git.with_config([*settings, ("http.lowSpeedLimit", "1"), ("remote.origin.url", url)])
        current = cancellation.current()
        current.raise_if_cancelled()
        with git.start(*arguments) as process:
            try:
                with current.track(process):
                    return os.fsdecode(
                        _wait_unless_stalled(process, self._stall_timeout, arguments[0], self._on_progress)
                    )
            finally:
                processes.terminate_and_wait(process)
                current.raise_if_cancelled()  # a git that was terminated by a cancellation has not failed

    def _run(self, arguments_for: Callable[[str], list[str]]) -> str:
        try:
            with self._access.sign_in(self._git, self._url) as (git, url):
                return self._run_signed_in(git, url, arguments_for(url))
        except GitError as error:
            message = without_credentials(f"cannot fetch {self._url}: {error.message.removesuffix('.')}")
            raise type(error)(message, stderr=without_credentials(error.stderr)) from None
