"""Stands in for another program as a shell would. The shims load this at each call, so it imports little."""

import os
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
"""What a process that waits for a command passes on to it."""


def exec_program(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Replace this process with the command. Raise OSError if it cannot be started."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), env)


def shell_status(exit_code: int) -> int:
    """Return the status that a shell would report for a child. A negative code is the signal that killed it."""
    return exit_code if exit_code >= 0 else 128 - exit_code
