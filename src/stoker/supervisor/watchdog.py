"""Keeps a supervising process going, with timers of the kernel, which fire whatever state the process is in.

Others rely on such a process to enforce their limits, and it may hold GPUs. So if it is stopped, the kernel continues
it. If it hangs, the kernel kills it; the process above it, or the next job that wants its GPUs, then cleans up.
"""

import ctypes
import os
import signal
import time

PATIENCE = 120.0
"""For how long a supervisor may fail to run, as on a machine that is swapping, while no deadline is near."""
MARGIN = 10.0
"""For how long it may fail to run once a deadline of its job has passed."""
CLEAN_UP = 3600.0
"""Removing a workspace of millions of files takes long."""

_CONTINUE_EVERY = 2
_SIGEV_SIGNAL = 0


class _SignalEvent(ctypes.Structure):
    """`struct sigevent`."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("number", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("padding", ctypes.c_char * 56),
    )


_Times = ctypes.c_long * 4
"""`struct itimerspec`: the seconds and nanoseconds of the interval, and then those until the first expiry."""
_libc = ctypes.CDLL(None, use_errno=True)
_timers = _libc if hasattr(_libc, "timer_create") else ctypes.CDLL("librt.so.1", use_errno=True)  # before glibc 2.34


def _create_timer(number: signal.Signals) -> ctypes.c_void_p:
    timer, event = ctypes.c_void_p(), _SignalEvent(None, number, _SIGEV_SIGNAL)
    if _timers.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), f"cannot create a timer: {os.strerror(ctypes.get_errno())}")
    return timer


class Watchdog:
    def __init__(self, kills: bool = True) -> None:
        """From now on this process never stays stopped. Unless `kills` is False, it must also show that it runs."""
        every = _Times(_CONTINUE_EVERY, 0, _CONTINUE_EVERY, 0)
        _timers.timer_settime(_create_timer(signal.SIGCONT), 0, every, None)  # children inherit no timers
        self._kill_timer = _create_timer(signal.SIGKILL) if kills else None

    def _set_kill_timer(self, seconds: int) -> None:
        if self._kill_timer is not None:
            _timers.timer_settime(self._kill_timer, 0, _Times(0, 0, seconds, 0), None)

    def expect_within(self, seconds: float) -> None:
        """Have the kernel kill this process, unless this is called again within so many seconds."""
        self._set_kill_timer(int(seconds) + 1)

    def expect_by(self, deadline: float) -> None:
        """Like `expect_within`, for a loop that runs often and whose job must have ended by `deadline`."""
        self.expect_within(min(PATIENCE, max(0, deadline - time.monotonic()) + MARGIN))

    def disarm(self) -> None:
        self._set_kill_timer(0)
