"""Finds the files of GitHub's runner on this machine, and downloads them if need be. No GPU is leased yet."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stoker.errors import MachineError, StokerError
from stoker.gpu.inventory import cpu_architecture
from stoker.gpu.locks import LockFile
from stoker.processes.forking import in_child
from stoker.protocol.events import JobEvent, Waiting
from stoker.protocol.github_runner import RunnerDownload
from stoker.protocol.spec import GitHubRunnerSpec
from stoker.supervisor.gpu_allocation import Wait
from stoker.worker.github_runner.releases import LISTENER, Releases

_DOWNLOAD_SECONDS = 900.0
_HINT = "let the machine reach GitHub, or name a folder that holds the runner as the scale set's 'runner'"


def _configured_folder(name: str) -> Path:
    folder = Path(os.path.realpath(os.path.expanduser(name)))
    if not os.path.isfile(folder / LISTENER):
        hint = "unpack GitHub's runner there, or remove the scale set's 'runner' to have it downloaded"
        raise MachineError(f"the scale set's 'runner' is {name}, which on this machine holds no {LISTENER}", hint)
    return folder


def _download(releases: Releases, release: RunnerDownload, wait: Wait) -> bool:
    """Install the release in a child process. Return False if the runner was cancelled meanwhile."""
    ours, theirs = os.pipe()

    def install() -> None:
        signal.set_wakeup_fd(-1)
        try:
            releases.install(release)
        except (StokerError, OSError) as error:
            os.write(theirs, str(error).encode(errors="replace")[:2000])

    if (pid := os.fork()) == 0:
        in_child("stoker-download", install)
    os.close(theirs)
    os.set_blocking(ours, False)
    deadline, problem = time.monotonic() + _DOWNLOAD_SECONDS, None
    try:
        while problem is None and wait(1, ours):
            if time.monotonic() > deadline:
                problem = f"that took more than {_DOWNLOAD_SECONDS / 60:g} minutes"
            with suppress(BlockingIOError):
                problem = os.read(ours, 4096).decode(errors="replace")
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(ours)
    if problem:
        raise MachineError(f"version {release.version} of GitHub's runner could not be installed: {problem}", _HINT)
    return problem is not None


class RunnerFiles:
    """The folder from which one runner's root is made."""

    def __init__(self, spec: GitHubRunnerSpec, store: Path) -> None:
        self._spec = spec
        self._releases = Releases(store)
        self._lock: LockFile | None = None

    def obtain(self, emit: Callable[[JobEvent], None], wait: Wait) -> Path | None:
        """Return the folder, or None if the runner was cancelled first. Raise MachineError if there is none."""
        if self._spec.scale_set.runner:
            return _configured_folder(self._spec.scale_set.runner)
        cpu = cpu_architecture()
        if not (release := next((one for one in self._spec.downloads if one.cpu == cpu), None)):
            raise MachineError(f"GitHub offers no runner for this machine's {cpu} CPU", _HINT)
        if not (held := self._releases.hold(release)):
            emit(Waiting(f"the download of GitHub's runner {release.version}"))
            if not _download(self._releases, release, wait):
                return None
            if not (held := self._releases.hold(release)):
                raise MachineError(f"the download of GitHub's runner {release.version} was cut short", _HINT)
        folder, self._lock = held
        return folder

    def release(self) -> None:
        """Call this once the runner is gone and its GPUs are free, since removing an old release takes some time."""
        if self._lock:
            with suppress(OSError):
                os.utime(self._lock.path)
            self._lock.close()
        self._releases.remove_unused()
