"""Helpers for the processes that Stoker forks."""

import os
import signal
from collections.abc import Callable
from typing import NoReturn

from stoker.processes import reaping

CRASHED = 70
"""The exit status of a process that an exception has ended."""
SUPERVISOR_NAME = "stoker-supervisor"


def exit_status_of(work: Callable[[], int | None]) -> int:
    """Return the status that `work` returns, or 0 if it returns none. If it raises, print why and return CRASHED."""
    try:
        return work() or 0
    except BaseException:
        import traceback

        traceback.print_exc()
        return CRASHED


def in_child(name: str, work: Callable[[], int | None]) -> NoReturn:
    """Run `work` in a forked child, then exit. A child must never return into its parent's code."""
    status = CRASHED
    try:
        reaping.name_process(name)
        status = exit_status_of(work)
    finally:
        os._exit(status)


def wake_on(*signals: signal.Signals) -> int:
    """Catch these signals, and return a pipe from which their numbers can be read."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    for number in signals:
        signal.signal(number, lambda *_: None)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    return readable
