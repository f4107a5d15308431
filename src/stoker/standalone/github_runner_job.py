"""Holds GPUs for one job of GitHub's runner, from its job-started hook to its job-completed hook.

The runner calls the first hook before it starts any container, and the second after it has stopped them. Between the
two, a detached supervisor holds the GPUs. If the runner's worker dies, the supervisor cleans up by itself.
"""

import math
import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from stoker.config import files as config
from stoker.containers import cleanup, logins
from stoker.containers.job_scope import LOGIN_VARIABLES, ContainerScope
from stoker.errors import MachineError, StokerError
from stoker.gpu import visibility
from stoker.gpu.locks import LockFile
from stoker.processes import reaping
from stoker.processes.forking import SUPERVISOR_NAME, in_child
from stoker.protocol.events import MessageLevel
from stoker.standalone import github_runner_hooks
from stoker.standalone.github_runner_hooks import SCOPE_FOLDER
from stoker.standalone.github_runner_worker import RunnerWorker
from stoker.supervisor.event_printer import EventPrinter
from stoker.supervisor.gpu_allocation import GpuAllocation, clean_up_dead_holder
from stoker.supervisor.supervisor import Descriptors, Supervisor
from stoker.supervisor.watchdog import Watchdog
from stoker.worker.github_runner.hook_output import add_variables, gpu_variables_for, workflow_command
from stoker.worker.github_runner.hooks import VARIABLES

_READY = "ready\n"
"""What the supervisor sends the job-started hook once the job may start."""


def _give_gpus(worker: RunnerWorker, scope: ContainerScope, leased: dict[str, str]) -> list[str]:
    """Restrict the job's steps and containers to the scope's GPUs, which `leased` selects. Return any warnings."""
    scope.save()
    message = worker.job_message()
    variables, warnings = gpu_variables_for(message, leased, os.environ)
    own = message.variables(LOGIN_VARIABLES)
    variables |= {name: value for name, value in logins.variables_for_other_tools(scope).items() if name not in own}
    add_variables(os.environ["GITHUB_ENV"], variables | {reaping.MARK: scope.token})
    return warnings


class _RunnerClient:
    """GitHub's runner: its job-started hook until the job starts, and its worker process throughout."""

    def __init__(self, started_hook: socket.socket, worker: RunnerWorker, report: Path) -> None:
        self.is_gone = False
        self._started_hook: socket.socket | None = started_hook
        self.worker = worker
        self._report = report

    @property
    def has_cancelled(self) -> bool:
        return self.worker.was_cancelled()

    def say(self, level: MessageLevel, message: str) -> None:
        """Write to the job-started hook while it listens, and afterwards to a file for the job-completed hook."""
        data = workflow_command(level, message).encode(errors="replace")
        with suppress(OSError):
            if self._started_hook:
                self._started_hook.sendall(data)
            else:
                with self._report.open("ab") as report:
                    report.write(data)

    def let_job_start(self) -> None:
        assert self._started_hook
        self._started_hook.sendall(_READY.encode())
        self._started_hook.close()
        self._started_hook = None

    def descriptors(self) -> Descriptors:
        return Descriptors([self._started_hook.fileno()]) if self._started_hook else Descriptors()

    def handle(self, ready: Descriptors) -> None:
        hook_has_ended = self._started_hook is not None and self._started_hook.fileno() in ready.read
        if hook_has_ended or self.worker.is_gone:
            self.is_gone = True


class _RunnerJobPayload:
    """The steps that GitHub's runner runs. The runner enforces their time limits, and says when they are over."""

    deadline = math.inf

    def __init__(self, client: _RunnerClient, scope_folder: Path) -> None:
        self._client = client
        self._scope_folder = scope_folder

    def start(self, allocation: GpuAllocation) -> None:
        scope = ContainerScope.new(allocation.token, allocation.gpus, self._scope_folder)
        for warning in _give_gpus(self._client.worker, scope, allocation.variables):
            self._client.say("warning", warning)
        self._client.let_job_start()

    def descriptors(self) -> Descriptors:
        return Descriptors()

    def advance(self, ready: Descriptors, exits: dict[int, int]) -> bool:
        return True

    def ask_to_stop(self) -> float:
        return 0

    def finish(self) -> None:
        pass


class _RunnerWorkspace:
    """The runner's own work folder. The job's processes are not the supervisor's descendants, so they carry a mark."""

    def __init__(self, runner: Path, hook_folder: Path) -> None:
        self.disk = runner
        self.scope_folder = hook_folder / SCOPE_FOLDER

    def open(self, allocation: GpuAllocation) -> None:
        self._token = allocation.token

    def kill_processes(self) -> reaping.KillResult:
        return reaping.kill_marked(self._token, reaping.PATIENCE)

    def make_way(self) -> bool:
        return False

    def close(self, containers_are_gone: bool) -> None:
        if containers_are_gone:
            self._restore_file_ownership()

    def recover(self) -> None:
        """Clean up after the runner's previous job, if its supervisor died."""
        if scope := ContainerScope.load(self.scope_folder):
            clean_up_dead_holder(scope.token, self.scope_folder)
            self._restore_file_ownership()

    def _restore_file_ownership(self) -> None:
        """Files that a container made as root would break the next job's checkout."""
        workspace = os.environ.get("RUNNER_WORKSPACE")
        cleanup.restore_ownership(Path(workspace).parent if workspace else self.disk / "_work", self.scope_folder)
        cleanup.remove_folder(self.scope_folder, self.scope_folder)


def _supervise(
    supervisor: Supervisor, client: _RunnerClient, hook: github_runner_hooks.GitHubRunnerHook, folder: Path
) -> None:
    job_names = [os.environ.get(name) for name in ("GITHUB_REPOSITORY", "GITHUB_JOB", "RUNNER_NAME")]
    holder_name = " / ".join(filter(None, job_names)) or hook.runner
    printer = EventPrinter(client.say)
    try:
        settings = config.load(None, Path(hook.config) if hook.config else None)
        allocation = GpuAllocation(
            holder_name, hook.request, settings.health.with_container_settings(settings.containers), printer
        )
        workspace = _RunnerWorkspace(Path(hook.runner), folder)
        supervisor.run(allocation, workspace, _RunnerJobPayload(client, workspace.scope_folder))
    except (StokerError, OSError) as error:
        client.say("error", f"This is the machine's fault, not the code's: {error}")
        return
    printer.print_conclusion()


def _end_previous_job(hook: github_runner_hooks.GitHubRunnerHook, folder: Path, lock: LockFile) -> None:
    """Stop the supervisor of this runner's last job. Return with the lock taken, and with nothing left of that job."""
    if not lock.take():
        with suppress(ProcessLookupError):
            if pid := lock.read(int):
                os.kill(pid, signal.SIGTERM)
        lock.take(wait=True)
    lock.write(None)
    _RunnerWorkspace(Path(hook.runner), folder).recover()


def _runners_node(runner: Path) -> str:
    """Return the Node that the runner brings along for its own scripts: version 20, or else the newest."""
    found = sorted(runner.glob("externals/node20/bin/node")) or sorted(runner.glob("externals/node??/bin/node"))
    return str(found[-1]) if found else "node"


def _run_replaced_hook(hook: github_runner_hooks.GitHubRunnerHook, worker: RunnerWorker, stage: str) -> int:
    """Run the script that the runner would run at this stage without Stoker's hook."""
    name = VARIABLES[stage]
    if (script := hook.replaced.get(name)) is None:
        script = worker.service_variable(name)
    if not script or github_runner_hooks.is_stokers_script(script):
        return 0
    if script.endswith(".ps1"):
        interpreter = ["pwsh", "-file"]
    elif script.endswith(".js"):
        interpreter = [_runners_node(Path(hook.runner))]
    else:
        interpreter = ["bash", "-e"]
    return subprocess.run([*interpreter, script], check=False).returncode


def _wait_for_gpus(
    hook: github_runner_hooks.GitHubRunnerHook, worker: RunnerWorker, folder: Path, lock: LockFile
) -> bool:
    """Start the supervisor, hand it the lock, and print its messages. Return whether the job has its GPUs."""
    report = folder / "report"
    report.unlink(missing_ok=True)
    ours, theirs = socket.socketpair()

    def run_supervisor() -> None:
        os.setsid()
        ours.close()
        client = _RunnerClient(theirs, worker, report)
        supervisor = Supervisor(client, Watchdog(kills=False))
        lock.write(os.getpid())  # only now that SIGTERM is handled
        # The runner waits for a hook's output to close.
        with open(os.devnull, "rb") as nothing, report.open("ab") as output:
            for number, file in enumerate((nothing, output, output)):
                os.dup2(file.fileno(), number)
        _supervise(supervisor, client, hook, folder)

    if os.fork() == 0:
        in_child(SUPERVISOR_NAME, run_supervisor)
    theirs.close()
    for line in ours.makefile(encoding="utf-8"):
        if line == _READY:
            return True
        print(line, end="", flush=True)
    return False


def started(folder: Path) -> int:
    """The job-started hook. Return 0 once the job has its GPUs, or has been cancelled."""
    hook, worker = github_runner_hooks.load(folder), RunnerWorker(os.getppid())
    if "GITHUB_ENV" not in os.environ:
        raise StokerError("this is for GitHub's runner to call", "for one command, use 'stoker exec'")
    with LockFile(folder / "holder.lock", 0o600) as lock:
        _end_previous_job(hook, folder, lock)
        status = _run_replaced_hook(hook, worker, "started")
        if not status and _wait_for_gpus(hook, worker, folder, lock):
            return 0
    # The runner still runs the steps that have `if: always()`. They must not see other jobs' GPUs.
    scope = ContainerScope.new(os.urandom(16).hex(), [], folder / SCOPE_FOLDER)
    _give_gpus(worker, scope, visibility.variables_for([]))
    return status or (0 if worker.was_cancelled() else MachineError.status)


def completed(folder: Path) -> int:
    """The job-completed hook."""
    hook = github_runner_hooks.load(folder)
    with LockFile(folder / "holder.lock", 0o600) as lock:
        _end_previous_job(hook, folder, lock)
    with suppress(FileNotFoundError):
        print((folder / "report").read_text("utf-8", "replace"), end="", flush=True)
        (folder / "report").unlink()
    return _run_replaced_hook(hook, RunnerWorker(os.getppid()), "completed")
