"""The process of GitHub's runner that waits for a job, `Runner.Listener`, and what it says."""

import os
import re
import signal
import subprocess
from collections import deque
from contextlib import suppress

from stoker.errors import MachineError
from stoker.processes import reaping
from stoker.worker.github_runner.folders import RunnerFolders
from stoker.worker.github_runner.releases import LISTENER
from stoker.worker.output.step_log import StepLog

_FATAL, _RETRYABLE, _UPDATING, _ONE_SHOT_UPDATING, _REFRESHED, _TOO_OLD = 1, 2, 3, 4, 6, 7
_RESULTS_BY_STATUS = dict(enumerate(("Succeeded", "SucceededWithIssues", "Failed", "Canceled", "Skipped"), 100))
_LISTENING = re.compile(r"Listening for Jobs$")
_HAS_JOB = re.compile(r"(?:^|Z: )Running job: ")
_RESULT = re.compile(r" completed with result: (\w+)$")
_SAYS_TOO_OLD = re.compile(r"version.*(deprecated|too old)", re.I)
_LAST_WORDS = 3
_LOG_TAIL = 40
_READ_SIZE = 64 * 1024


def _kill(pids: set[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


class Listener:
    """One start of the listener. Call `read` whenever one of its `descriptors` is readable."""

    def __init__(self, folders: RunnerFolders, variables: dict[str, str], log: StepLog) -> None:
        self.is_listening = False
        self.has_job = False
        self._printed_result = ""
        self._folders = folders
        self._log = log
        self._unfinished_line = b""
        self._last_lines: deque[str] = deque(maxlen=_LAST_WORDS)
        try:
            self._process = subprocess.Popen(
                [folders.runner / LISTENER, "run"],
                cwd=folders.runner,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            hint = "check that the runner is built for this machine, and that its files can be run"
            raise MachineError(f"GitHub's runner cannot be started: {error.strerror}", hint) from None
        assert self._process.stdout
        self.descriptors = [self._process.stdout.fileno()]
        os.set_blocking(self.descriptors[0], False)

    def read(self) -> None:
        with suppress(BlockingIOError):
            for pipe in self.descriptors:
                if not (data := os.read(pipe, _READ_SIZE)):
                    self.descriptors = []
                *lines, self._unfinished_line = (self._unfinished_line + (data or b"\n")).split(b"\n")
                for line in lines:
                    self._hear(line.decode(errors="replace").strip())

    def _hear(self, line: str) -> None:
        if not line:
            return
        self._log.say(line)
        self._last_lines.append(line)
        self.is_listening |= bool(_LISTENING.search(line))
        self.has_job |= bool(_HAS_JOB.search(line))
        if found := _RESULT.search(line):
            self._printed_result = found[1]

    @property
    def status(self) -> int | None:
        """The exit status, once the listener has ended."""
        return self._process.poll()

    @property
    def result(self) -> str:
        """The job's result in the runner's own word, such as `Succeeded`, once it has told it."""
        return self._printed_result or _RESULTS_BY_STATUS.get(self.status or 0, "")

    @property
    def is_updating(self) -> bool:
        return self.status in (_UPDATING, _ONE_SHOT_UPDATING)

    @property
    def wants_restart(self) -> bool:
        return self.is_updating or self.status in (_RETRYABLE, _REFRESHED)

    @property
    def is_too_old(self) -> bool:
        """Before version 2.333, only the runner's words tell this from any other fatal error."""
        says_so = any(map(_SAYS_TOO_OLD.search, self._last_lines))
        return self.status == _TOO_OLD or (self.status == _FATAL and says_so)

    def last_words(self) -> str:
        return self._log.masker.text(" / ".join(self._last_lines))[-600:] or "nothing"

    def describe_end(self) -> str:
        status = self.status or 0
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"it {how}, and last said: {self.last_words()}"

    def show_own_log(self) -> None:
        """Add the end of the listener's own log to the job's."""
        for path in sorted(self._folders.logs.glob("Runner_*.log"))[-1:]:
            with suppress(OSError), path.open(errors="replace") as file:
                lines = deque((line for line in file if not line.startswith("   at ")), _LOG_TAIL)
                self._log.say(f"The end of the runner's {path.name}:\n{''.join(lines).rstrip()}")

    def interrupt(self) -> None:
        """Ask the runner to stop its job, if it has one, to tell GitHub, and to end."""
        self._process.send_signal(signal.SIGINT)

    def _job_processes(self) -> set[int]:
        """Return the runner's process for its job, which starts every step, if there is one."""
        below = reaping.descendants(self._process.pid)
        return {pid for pid in below if reaping.read_proc_file(pid, "comm") == b"Runner.Worker\n"}

    def is_job_stopped(self) -> bool:
        return any(b") T " in reaping.read_proc_file(pid, "stat") for pid in self._job_processes())

    def abort_job(self, reason: str) -> None:
        """Kill the job's processes at once, so that no further step can start.

        The listener itself runs no step. If it is spared, it fails the job on GitHub, and gives as the cause what its
        process for the job has written to standard error.
        """
        if not (workers := self._job_processes()):
            self.kill()
            return
        for pid in workers:
            with suppress(OSError):
                os.kill(pid, signal.SIGSTOP)
                with open(os.open(f"/proc/{pid}/fd/2", os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as errors:
                    errors.write(f"Stoker: {reason}\n".encode(errors="replace"))
        processes = reaping.descendants(self._process.pid)
        _kill(workers)
        _kill(processes)

    def kill(self) -> None:
        """Kill the listener and the processes under it. The supervisor finds any others."""
        if self.status is None:
            processes = reaping.descendants(self._process.pid)
            self._process.kill()
            _kill(processes)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
