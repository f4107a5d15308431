"""Forks a supervisor for each connection that it is handed. It holds no thread, no store and no stored secret."""

import gc
import os
import select
import signal
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stoker.gpu import visibility
from stoker.gpu.health import quarantine
from stoker.gpu.locks import lock_folder
from stoker.gpu.model import sysroot
from stoker.masking.inherited import inherited_credentials
from stoker.processes import reaping
from stoker.processes.forking import SUPERVISOR_NAME, in_child, wake_on
from stoker.sandbox import layout
from stoker.supervisor import watchdog
from stoker.supervisor.process import SupervisorProcess
from stoker.supervisor.workspaces import recover_abandoned


def _run_supervisor(connection: socket.socket, work: Path) -> None:
    SupervisorProcess(connection, work, is_reusable=True).run()


def _fill_caches() -> None:
    """Fill the caches that each job would otherwise fill for itself."""
    quarantine.current_user()
    visibility.machine_has_nvidia(sysroot())
    lock_folder()
    inherited_credentials()
    layout.fill_caches()


def _run_child(start: Callable[..., None], control: socket.socket, connection: int, paths: list[Path]) -> None:
    control.close()
    os.set_inheritable(connection, False)
    signal.set_wakeup_fd(-1)
    gc.enable()
    start(socket.socket(fileno=connection), *paths)


def _reap_children(children: dict[int, Path]) -> None:
    """Forget the children that have ended, and clean up after any that was killed."""
    ended = {pid: status for pid, status in reaping.collect()[0].items() if pid in children}
    while ended:
        folders = {children.pop(pid) for pid in ended}
        if not any(ended.values()):
            return
        reaping.end_descendants(spare=children)
        for work in folders:
            recover_abandoned(work)
        # That also collected any supervisor that ended meanwhile, so assume the worst of those.
        ended = {pid: 1 for pid in children if not os.path.exists(f"/proc/{pid}")}


def serve(control: socket.socket, name: str = SUPERVISOR_NAME, start: Callable[..., None] = _run_supervisor) -> None:
    """Fork a child for each connection that arrives on `control`, until the engine is gone and all have ended.

    `start` gets a socket and the paths that came with it, of which the first is the folder of the workspaces.
    """
    reaping.adopt_orphans()
    signals = wake_on(signal.SIGCHLD)
    timer = watchdog.Watchdog()
    _fill_caches()
    gc.freeze()  # so that a child's collector does not touch, and copy, every page
    children: dict[int, Path] = {}
    recovered: set[Path] = set()
    listening = True
    while listening or children:
        timer.expect_within(watchdog.PATIENCE)
        ready = select.select([signals, *([control.fileno()] if listening else [])], [], [], watchdog.PATIENCE / 4)[0]
        timer.expect_within(watchdog.CLEAN_UP)
        if control.fileno() in ready:
            message, connections, _, _ = socket.recv_fds(control, 65536, 1)
            listening = bool(message)
            for connection in connections:
                paths = [Path(os.fsdecode(path)) for path in message.split(b"\0")]
                if (work := paths[0]) not in recovered:
                    recovered.add(work)
                    recover_abandoned(work)
                if (pid := os.fork()) == 0:
                    in_child(name, partial(_run_child, start, control, connection, paths))
                children[pid] = work
                os.close(connection)
        if signals in ready:
            os.read(signals, 4096)
            _reap_children(children)
