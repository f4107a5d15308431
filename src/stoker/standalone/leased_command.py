"""Runs one command on leased GPUs, for `stoker exec` and `stoker parallel`.

stoker exec     stands in for the command: passes signals on, and exits with its status
└─ supervisor   in a process group of its own, so that it survives a kill of the caller's group
   └─ command   back in the caller's group, with the caller's terminal
"""

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoker.config.health import HealthConfig
from stoker.config.sandbox import SandboxConfig
from stoker.config.settings import RunnerConfig
from stoker.errors import MachineError, StokerError
from stoker.gpu.leasing.placement import GpuRequest
from stoker.processes import reaping
from stoker.processes.forking import SUPERVISOR_NAME, in_child
from stoker.processes.programs import FORWARDED_SIGNALS
from stoker.standalone.command_payload import FROM_KERNEL, CommandPayload, ExecClient
from stoker.standalone.sandboxed_command import SandboxedCommandPayload
from stoker.supervisor.event_printer import EventPrinter
from stoker.supervisor.gpu_allocation import GpuAllocation
from stoker.supervisor.supervisor import Supervisor
from stoker.supervisor.watchdog import Watchdog
from stoker.supervisor.workspaces import SlotWorkspace, recover_abandoned


class LeasedCommand(NamedTuple):
    words: Sequence[str]
    name: str
    """What other users see as the GPUs' holder."""
    sandbox: SandboxConfig | None = None
    handles_faults: bool = False
    """Whether the command's own status already says if a GPU's fault made it fail."""
    report_error: Callable[[StokerError], None] | None = None
    """Says why the command cannot run, in place of the printer."""


def _supervise(
    command: LeasedCommand,
    allocation: GpuAllocation,
    work: Path,
    printer: EventPrinter,
    client: ExecClient,
    forwarded: Sequence[signal.Signals],
) -> int:
    """The life of the supervisor process. Return the status that `stoker exec` exits with."""
    callers_group = os.getpgrp()
    # It prints to the user's terminal, which may block for any length of time, so a hang does not kill it.
    supervisor = Supervisor(client, Watchdog(kills=False), stop_signals=())
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTTOU, *forwarded])
    reaping.adopt_orphans()
    try:
        workspace = SlotWorkspace(work, "", RunnerConfig(), printer, may_sudo=True, always_cgroup=True)
        payload = CommandPayload(command.words, callers_group, client, workspace, printer)
        if command.sandbox is not None:
            hidden = command.sandbox.hide
            payload = SandboxedCommandPayload(command.words, callers_group, client, workspace, printer, hidden)
        if not supervisor.run(allocation, workspace, payload):
            return 128 + (client.signals[0] & ~FROM_KERNEL if client.signals else signal.SIGKILL)
    except (StokerError, OSError) as error:
        problem = error if isinstance(error, StokerError) else MachineError(str(error))
        if command.report_error:
            command.report_error(problem)
        else:
            printer.say("error", str(problem))
        return problem.status
    printer.print_usage()
    fault = printer.hardware_fault
    if payload.status and fault and not command.handles_faults:
        printer.say("error", f"the command's status, {payload.status}, is not its own fault. {fault.describe()}")
        return MachineError.status
    return payload.status


def run(command: LeasedCommand, request: GpuRequest, health: HealthConfig, work: Path, printer: EventPrinter) -> int:
    """Return the command's status as a shell would, or 3 if the machine is at fault."""
    forwarded = [number for number in FORWARDED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if signal.SIGINT in forwarded:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, *forwarded])
    reaping.adopt_orphans()
    recover_abandoned(work)
    read_end, write_end = os.pipe()

    def run_supervisor() -> None:
        os.close(write_end)
        allocation = GpuAllocation(command.name, request, health, printer)
        os._exit(_supervise(command, allocation, work, printer, ExecClient(read_end), forwarded))

    pid = os.fork()
    if pid == 0:
        in_child(SUPERVISOR_NAME, run_supervisor)
    os.close(read_end)
    status = _forward_signals_until_exit(pid, forwarded, write_end)
    if status < 0:
        printer.say("error", f"the command's supervisor was killed by signal {-status}, so the command is ended")
        reaping.end_descendants()
        recover_abandoned(work)
        return MachineError.status
    return status


def _forward_signals_until_exit(pid: int, forwarded: Sequence[signal.Signals], pipe: int) -> int:
    while (status := reaping.collect()[0].get(pid)) is None:
        received = signal.sigwaitinfo([signal.SIGCHLD, *forwarded])
        if received.si_signo != signal.SIGCHLD:
            origin = FROM_KERNEL if received.si_code > 0 else 0
            with suppress(BrokenPipeError):
                os.write(pipe, bytes([received.si_signo | origin]))
    return status
