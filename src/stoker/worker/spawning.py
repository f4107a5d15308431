"""Starts a process in a new process group: either plainly, or in the state in which GitHub's runner starts a step."""

import ctypes
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, TypeAlias

STEP_OOM_SCORE = 500

_CLONE_VM, _CLONE_VFORK = 0x100, 0x4000
_STACK_SIZE = 32 * 1024
_libc = ctypes.CDLL(None, use_errno=True)
_clone, _setpgrp = _libc.clone, _libc.setpgrp
_oom_score_lock = threading.Lock()


class Spawned(NamedTuple):
    process: "subprocess.Popen[bytes]"
    group: int


Popen: TypeAlias = Callable[..., "subprocess.Popen[bytes]"]
"""`subprocess.Popen`, with the command, its variables, its folder and its output already given."""
Spawn: TypeAlias = Callable[[Popen], Spawned]


def spawn_program(popen: Popen) -> Spawned:
    """Start a process in a session of its own, with nothing to read."""
    process = popen(stdin=subprocess.DEVNULL, start_new_session=True)
    return Spawned(process, process.pid)


@contextmanager
def _empty_process_group() -> Iterator[int]:
    """Provide a process group that others can join. Its leader has exited, and is reaped after the block.

    The leader only calls `setpgrp`, in this process's memory, which costs far less than a fork or another program.
    """
    stack = ctypes.create_string_buffer(_STACK_SIZE)
    leader = _clone(_setpgrp, ctypes.byref(stack, _STACK_SIZE), _CLONE_VM | _CLONE_VFORK | signal.SIGCHLD, None)
    if leader < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        yield leader
    finally:
        os.waitpid(leader, 0)


@contextmanager
def _raised_oom_score() -> Iterator[None]:
    """Raise this process's OOM score during the block, so that a child has it before it can fork."""
    with _oom_score_lock, ExitStack() as stack:
        with suppress(OSError):  # some containers forbid it
            score = stack.enter_context(open("/proc/self/oom_score_adj", "r+b", buffering=0))
            if int(earlier := score.read()) < STEP_OOM_SCORE:
                score.write(b"%d" % STEP_OOM_SCORE)
                stack.callback(score.write, earlier)
        yield


def keep_file_size_signal_for_steps() -> None:
    """Handle SIGXFSZ instead of ignoring it as Python does, since a step inherits what is ignored.

    Call this in the main thread, before any step starts.
    """
    signal.signal(signal.SIGXFSZ, lambda *_: None)


def spawn_step(popen: Popen) -> Spawned:
    """Start a step's process as GitHub's runner does, since scripts come to depend on each of these:

    - Its standard input is a closed pipe. Programs such as `rg` choose their input by this.
    - It ignores SIGPIPE, so `yes | head` sees an error instead of a signal.
    - It leads no process group. In a leader, `setsid` forks and hides its command's exit status.
    - The kernel kills it before the worker when memory runs out.
    """
    with _empty_process_group() as group, _raised_oom_score():
        process = popen(stdin=subprocess.PIPE, restore_signals=False, process_group=group)
    assert process.stdin
    process.stdin.close()
    return Spawned(process, group)
