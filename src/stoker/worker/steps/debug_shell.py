"""`--shell-on-failure`: a shell in a failed step's environment, carried over the job's line to the user's terminal."""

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
from stoker.workflow.evaluation import EvaluationError, flag_of

_TICK = 0.01


def _forgiven(running: RunningStep | None) -> bool:
    """Whether a composite action around the step has `continue-on-error`."""
    with suppress(EvaluationError):
        return bool(running and (flag_of(running.step.continue_on_error, running.scope()) or _forgiven(running.caller)))
    return False


def _resize(terminal: int, size: ShellSize) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", size.rows, size.columns, 0, 0))


def _start(
    running: RunningStep, size: ShellSize, command: list[str], env: dict[str, str]
) -> tuple["subprocess.Popen[bytes]", int, int]:
    """The shell, and the descriptors to read from and write to it."""
    if size.rows:
        output, theirs = os.openpty()
        _resize(output, size)
        keys, their_keys = os.dup(output), os.dup(theirs)
        # A session leader takes the first terminal that it opens as its own, which Ctrl-C needs.
        command = ["sh", "-c", 'exec "$@" <>"$0"', os.ttyname(theirs), *command]
    else:
        (output, theirs), (their_keys, keys) = os.pipe(), os.pipe()
    folder = running.folder if os.path.isdir(running.folder) else running.job.folders.root
    shell = subprocess.Popen(
        command, stdin=their_keys, stdout=theirs, stderr=theirs, env=env, cwd=folder, start_new_session=True
    )
    os.close(theirs)
    os.close(their_keys)
    return shell, output, keys


def _converse(running: RunningStep, shell: "subprocess.Popen[bytes]", output: int, keys: int) -> None:
    job = running.job
    with open(keys, "wb", buffering=0) as typed, suppress(OSError):  # a terminal reads as an error once it is closed
        while not job.cancellation.requested():
            while not job.link.shell.empty():
                match job.link.shell.get():
                    case ShellInput(b""):
                        typed.close()
                    case ShellInput(data) if not typed.closed:
                        typed.write(data)
                    case ShellSize() as changed:
                        _resize(output, changed)
            if select.select([output], [], [], _TICK)[0]:
                if not (data := os.read(output, 65536)):
                    break
                job.link.emit(ShellOutput(job.log.masker.mask(data)))
            elif shell.poll() is not None:
                break
    os.close(output)
    shell.kill()
    shell.wait()


def offer_shell(running: RunningStep) -> None:
    """Once a job, and its time limit stands still meanwhile."""
    job = running.job
    if job.status.debug_shell_offered or job.cancellation.requested() or _forgiven(running.caller):
        return
    job.status.debug_shell_offered = True
    with job.cancellation.paused():
        job.link.emit(ShellOpened(running.log.number))
        while not job.cancellation.requested():  # another job's shell may have the terminal
            with suppress(queue.Empty):
                if isinstance(size := job.link.shell.get(timeout=_TICK), ShellSize):
                    shell = running.executor.open_shell(running.variables(), running.folder, running.log, size.rows > 0)
                    with shell as (command, env):
                        _converse(running, *_start(running, size, command, env))
                    break
        job.link.emit(ShellOutput(b""))
