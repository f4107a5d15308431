"""One job of GitHub's runner, from its job-started hook to its job-completed hook.

The runner calls the first before it starts any container, and the second after it has stopped them. Between the two a
detached holder keeps the GPUs. If the runner's worker dies, the holder clears up by itself.
"""

import os
import select
import signal
import socket
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

from stoker.config import files as config
from stoker.containers import cleanup
from stoker.containers.claim import Claim
from stoker.errors import StokerError
from stoker.gpu import visibility
from stoker.gpu.locks import LockFile
from stoker.processes import reaping
from stoker.processes.forking import in_child, wake_on
from stoker.standalone import hook_setup
from stoker.standalone.narration import Narrator, Tone
from stoker.supervisor.gpu_allocation import GpuAllocation, clear_dead_holder

_POLL = 0.2
_READY = "ready\n"


def _line(tone: Tone, message: str) -> str:
    """As a workflow command, so that the runner shows it on the job's page. Text from outside starts none."""
    message = message.replace("##[", "## [")
    if tone == "plain":
        return f"Stoker: {' '.join(message.split())}\n"
    return f"::{tone} title=Stoker::{message.replace('%', '%25').replace(chr(13), '%0D').replace(chr(10), '%0A')}\n"


def _birth(pid: int) -> str:
    """Tells a live process from a later one with its id."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].decode().split()
        return "" if fields[0] == "Z" else fields[19]
    return ""


class _Holder:
    def __init__(self, folder: Path, hook: hook_setup.Hook, starter: socket.socket, worker: int) -> None:
        self._folder = folder
        self._starter: socket.socket | None = starter
        self._worker = worker, _birth(worker)
        self._narrator = Narrator(self._say)
        where = [os.environ.get(name) for name in ("GITHUB_REPOSITORY", "GITHUB_JOB", "RUNNER_NAME")]
        self._name = " / ".join(filter(None, where)) or hook.runner
        self._hook = hook
        self._signals = wake_on(signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

    def _say(self, tone: Tone, message: str) -> None:
        """To the job-started hook while that listens, and afterwards to a file for the job-completed one."""
        data = _line(tone, message).encode(errors="replace")
        with suppress(OSError):
            if self._starter:
                self._starter.sendall(data)
            else:
                with (self._folder / "report").open("ab") as report:
                    report.write(data)

    def _pause(self, seconds: float, other: int | None) -> bool:
        endings = [self._signals, *([self._starter.fileno()] if self._starter else [])]
        ready = select.select([*endings, *([] if other is None else [other])], [], [], min(seconds, _POLL))[0]
        return not set(ready) & set(endings) and _birth(self._worker[0]) == self._worker[1]

    def run(self) -> None:
        try:
            settings = config.load(None, Path(self._hook.config) if self._hook.config else None)
            health = settings.health.under(settings.containers)
            custody = GpuAllocation(self._name, self._hook.request, health, self._narrator)
            try:
                if custody.acquire(Path(self._hook.runner), self._pause):
                    self._hold(custody)
            finally:
                custody.release()
        except (StokerError, OSError) as error:
            self._say("error", f"This is the machine's fault, not the code's: {error}")

    def _hold(self, custody: GpuAllocation) -> None:
        assert self._starter
        claim = self._folder / "job"
        try:
            Claim.new(custody.token, custody.gpus, claim).save()
            variables = custody.variables | {reaping.MARK: custody.token}
            variables |= visibility.replacements(os.environ, variables)
            with open(os.environ["GITHUB_ENV"], "a", encoding="utf-8") as file:
                file.writelines(f"{name}={value}\n" for name, value in variables.items())
            self._starter.sendall(_READY.encode())
            self._starter.close()
            self._starter = None
            while self._pause(_POLL, custody.watch_fd):
                if custody.watch_fd is not None:
                    custody.look()
        finally:
            if custody.clear_up(partial(reaping.kill_marked, custody.token, reaping.PATIENCE), claim):
                _give_files_back(self._hook.runner, claim)
        self._narrator.conclude()
        if fault := self._narrator.hardware_fault:
            self._say("error", f"If this job failed, it is the machine's fault, not the code's. {fault.describe()}")


def _give_files_back(runner: str, claim: Path) -> None:
    """Files that a container made as root would break the next job's checkout."""
    workspace = os.environ.get("RUNNER_WORKSPACE")
    cleanup.give_back(Path(workspace).parent if workspace else Path(runner, "_work"), claim)
    cleanup.remove_folder(claim, claim)


def _end_job(runner: str, folder: Path, lock: LockFile) -> None:
    """Returns with the lock taken, and with nothing left of this runner's last job."""
    if not lock.take():
        with suppress(ProcessLookupError):
            if pid := lock.read(int):
                os.kill(pid, signal.SIGTERM)
        lock.take(wait=True)
    lock.write(None)
    if claim := Claim.load(folder / "job"):  # its holder died
        clear_dead_holder(claim.token, folder / "job")
        _give_files_back(runner, folder / "job")


def _run_replaced(hook: hook_setup.Hook, stage: str) -> int:
    if not (script := hook.replaced.get(hook_setup.VARIABLES[stage])):
        return 0
    command = ["pwsh", "-file"] if script.endswith(".ps1") else ["node"] if script.endswith(".js") else ["bash", "-e"]
    return subprocess.run([*command, script], check=False).returncode


def started(folder: Path) -> int:
    hook, worker = hook_setup.load(folder), os.getppid()
    if "GITHUB_ENV" not in os.environ:
        raise StokerError("this is for GitHub's runner to call", "for one command, use 'stoker exec'")
    if status := _run_replaced(hook, "started"):
        return status
    lock = LockFile(folder / "holder.lock", 0o600)
    _end_job(hook.runner, folder, lock)
    (folder / "report").unlink(missing_ok=True)
    ours, theirs = socket.socketpair()

    def hold() -> None:
        os.setsid()
        ours.close()
        holder = _Holder(folder, hook, theirs, worker)
        lock.write(os.getpid())
        # The runner waits for a hook's output to close.
        with open(os.devnull, "rb") as nothing, (folder / "report").open("ab") as log:
            for number, file in enumerate((nothing, log, log)):
                os.dup2(file.fileno(), number)
        holder.run()

    if os.fork() == 0:
        in_child("stoker-holder", hold)
    theirs.close()
    lock.close()
    for line in ours.makefile(encoding="utf-8"):
        if line == _READY:
            return 0
        print(line, end="", flush=True)
    return 3


def completed(folder: Path) -> int:
    hook = hook_setup.load(folder)
    with LockFile(folder / "holder.lock", 0o600) as lock:
        _end_job(hook.runner, folder, lock)
    with suppress(FileNotFoundError):
        print((folder / "report").read_text("utf-8", "replace"), end="", flush=True)
        (folder / "report").unlink()
    return _run_replaced(hook, "completed")
