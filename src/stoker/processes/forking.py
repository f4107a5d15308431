"""Helpers for the processes that Stoker forks."""

import os
import signal
from collections.abc import Callable
from typing import NoReturn

from stoker.processes import reaping

CRASHED = 70
"""The exit status of a process that an exception has ended."""
SUPERVISOR_NAME = "stoker-supervisor"


def in_child(name: str, work: Callable[[], object]) -> NoReturn:
    """Run `work` in a forked child, then exit. A child must never return into its parent's code."""
    status = CRASHED
    try:
        reaping.name_process(name)
        work()
        status = 0
    except BaseException:
        import traceback

        traceback.print_exc()
    finally:
        os._exit(status)


def wake_on(*signals: signal.Signals) -> int:
    """Catch these signals, and return a pipe from which their numbers can be read."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    for number in signals:
        signal.signal(number, lambda *_: None)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    return readable
