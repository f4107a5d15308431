"""Implements `--shell-on-failure`: a shell in a failed step's environment, relayed to the user's terminal."""

import fcntl
import os
import queue
import select
import struct
import subprocess
import termios
from contextlib import suppress

from stoker.protocol.events import ShellOpened, ShellOutput
from stoker.protocol.wire import ShellInput, ShellSize
from stoker.worker.steps.running_step import RunningStep
from stoker.workflow.evaluation import EvaluationError, evaluate_bool

_TICK = 0.01


def _continues_on_error(running: RunningStep | None) -> bool:
    """Return whether this step, or a composite action around it, has `continue-on-error`."""
    with suppress(EvaluationError):
        return bool(
            running
            and (evaluate_bool(running.step.continue_on_error, running.scope()) or _continues_on_error(running.caller))
        )
    return False


def _resize(terminal: int, size: ShellSize) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", size.rows, size.columns, 0, 0))


def _start_shell(
    running: RunningStep, size: ShellSize, command: list[str], env: dict[str, str]
) -> tuple["subprocess.Popen[bytes]", int, int]:
    """Start the shell. Return it, with the descriptors for its output and its input."""
    if size.rows:
        output, child_output = os.openpty()
        _resize(output, size)
        shell_input, child_input = os.dup(output), os.dup(child_output)
        # A session leader takes the first terminal that it opens as its own, which Ctrl-C needs.
        command = ["sh", "-c", 'exec "$@" <>"$0"', os.ttyname(child_output), *command]
    else:
        (output, child_output), (child_input, shell_input) = os.pipe(), os.pipe()
    folder = running.folder if os.path.isdir(running.folder) else running.job.folders.root
    shell = subprocess.Popen(
        command,
        stdin=child_input,
        stdout=child_output,
        stderr=child_output,
        env=env,
        cwd=folder,
        start_new_session=True,
    )
    os.close(child_output)
    os.close(child_input)
    return shell, output, shell_input


def _relay(running: RunningStep, shell: "subprocess.Popen[bytes]", output: int, shell_input: int) -> None:
    """Relay input and output until the shell ends or the job is cancelled."""
    job = running.job
    with (
        open(shell_input, "wb", buffering=0) as typed,
        suppress(OSError),
    ):  # a terminal reads as an error once it is closed
        while not job.cancellation.requested():
            while not job.connection.shell.empty():
                match job.connection.shell.get():
                    case ShellInput(b""):
                        typed.close()
                    case ShellInput(data) if not typed.closed:
                        typed.write(data)
                    case ShellSize() as changed:
                        _resize(output, changed)
            if select.select([output], [], [], _TICK)[0]:
                if not (data := os.read(output, 65536)):
                    break
                job.connection.emit(ShellOutput(job.log.masker.mask(data)))
            elif shell.poll() is not None:
                break
    os.close(output)
    shell.kill()
    shell.wait()


def offer_shell(running: RunningStep) -> None:
    """Open a shell for the user, at most once in a job. The job's time limit is paused meanwhile."""
    job = running.job
    if job.status.debug_shell_offered or job.cancellation.requested() or _continues_on_error(running.caller):
        return
    job.status.debug_shell_offered = True
    with job.cancellation.paused():
        job.connection.emit(ShellOpened(running.log.number))
        while not job.cancellation.requested():  # another job's shell may have the terminal
            with suppress(queue.Empty):
                if isinstance(size := job.connection.shell.get(timeout=_TICK), ShellSize):
                    shell = running.executor.open_shell(running.variables(), running.folder, running.log, size.rows > 0)
                    with shell as (command, env):
                        _relay(running, *_start_shell(running, size, command, env))
                    break
        job.connection.emit(ShellOutput(b""))
