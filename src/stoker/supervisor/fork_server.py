"""Forks a guardian for each connection that it is handed. It holds no thread, no store and no stored secret."""

import gc
import os
import select
import signal
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stoker.gpu import quarantine, visibility
from stoker.gpu.model import sysroot
from stoker.masking.inherited import inherited_credentials
from stoker.processes import reaping
from stoker.processes.forking import in_child, wake_on
from stoker.supervisor import watchdog
from stoker.supervisor.job import JobSupervisor
from stoker.worker.workspace import sweep


def _guard(line: socket.socket, work: Path) -> None:
    JobSupervisor(line, work).run()


def _look_up_once() -> None:
    """Fills the caches that each job would otherwise fill for itself."""
    quarantine.user()
    visibility.has_nvidia_on_bus(sysroot())
    inherited_credentials()


def _become(start: Callable[..., None], control: socket.socket, line: int, paths: list[Path]) -> None:
    control.close()
    os.set_inheritable(line, False)
    signal.set_wakeup_fd(-1)
    gc.enable()
    start(socket.socket(fileno=line), *paths)


def _bury(guardians: dict[int, Path]) -> None:
    """Forgets the guardians that have ended. What one that was killed guarded is now this process's to clear."""
    ended = {pid: status for pid, status in reaping.collect()[0].items() if pid in guardians}
    while ended:
        folders = {guardians.pop(pid) for pid in ended}
        if not any(ended.values()):
            return
        reaping.end_descendants(spare=guardians)
        for work in folders:
            sweep(work)
        # That also collected any guardian that ended meanwhile, so assume the worst of those.
        ended = {pid: 1 for pid in guardians if not os.path.exists(f"/proc/{pid}")}


def serve(control: socket.socket, name: str = "stoker-guardian", start: Callable[..., None] = _guard) -> None:
    """Until the engine is gone and every child has ended.

    `start` gets a socket and the paths that came with it, of which the first is the folder of the workspaces.
    """
    reaping.adopt_orphans()
    signals = wake_on(signal.SIGCHLD)
    timer = watchdog.Watchdog()
    _look_up_once()
    gc.freeze()  # so that a child's collector does not touch, and copy, every page
    guardians: dict[int, Path] = {}
    swept: set[Path] = set()
    listening = True
    while listening or guardians:
        timer.expect_within(watchdog.PATIENCE)
        ready = select.select([signals, *([control.fileno()] if listening else [])], [], [], watchdog.PATIENCE / 4)[0]
        timer.expect_within(watchdog.CLEAN_UP)
        if control.fileno() in ready:
            message, lines, _, _ = socket.recv_fds(control, 65536, 1)
            listening = bool(message)
            for line in lines:
                paths = [Path(os.fsdecode(path)) for path in message.split(b"\0")]
                if (work := paths[0]) not in swept:
                    swept.add(work)
                    sweep(work)
                if (pid := os.fork()) == 0:
                    in_child(name, partial(_become, start, control, line, paths))
                guardians[pid] = work
                os.close(line)
        if signals in ready:
            os.read(signals, 4096)
            _bury(guardians)
