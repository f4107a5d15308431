"""An agent's process: it forks the job's supervisor, and stays until that has cleaned up."""

import asyncio
import logging
import os
import shutil
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stoker.agent.per_job_agent import Attach, Connector, PerJobAgent
from stoker.processes import reaping
from stoker.processes.forking import SUPERVISOR_NAME, in_child
from stoker.supervisor.process import SupervisorProcess
from stoker.supervisor.workspaces import recover_abandoned

_FIRST_CONTACT_TIMEOUT = 120.0
"""How many seconds an agent that was started by its engine waits to hear from it."""


def _log_to_standard_error(key: str) -> None:
    """Standard error is agents.log, which all agents of a machine share, so each line names the launch."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s launch %(key)s: %(message)s", defaults={"key": key}))
    logger = logging.getLogger("stoker.agent")
    logger.addHandler(handler)
    logger.propagate = False
    logger.setLevel(logging.INFO)


def run_agent(
    folder: Path, work: Path, connector: Connector, patience: float, after_fork: Callable[[], None] = lambda: None
) -> None:
    """Run an agent, and then remove its `folder`. The supervisor calls `after_fork` to close inherited sockets."""
    reaping.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the spawner's handler would wake a loop that has closed
    ours, theirs = socket.socketpair()

    def supervise() -> None:
        ours.close()
        after_fork()
        SupervisorProcess(theirs, work).run()

    def clean_up() -> None:
        reaping.end_descendants()
        recover_abandoned(work)

    if (pid := os.fork()) == 0:
        in_child(SUPERVISOR_NAME, supervise)
    theirs.close()
    _log_to_standard_error(folder.name)
    try:
        asyncio.run(PerJobAgent(folder, patience, clean_up).run(ours, connector))
    finally:
        ours.close()
        with suppress(ChildProcessError):
            if os.waitpid(pid, 0)[1]:
                clean_up()
        shutil.rmtree(folder, ignore_errors=True)


def run_listening(listener: socket.socket, work: Path, folder: Path) -> None:
    """Run an agent that accepts connections from its engine on a Unix socket."""

    async def accept_connections(attach: Attach) -> None:
        async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(asyncio.CancelledError):  # which asyncio would report as an error
                await attach(reader, writer)

        # From Python 3.13 on, start_unix_server looks the socket's path up, and this one's is no longer valid.
        server = await asyncio.start_server(answer, sock=listener)
        try:
            await asyncio.Future()
        finally:
            server.close()

    os.setsid()
    run_agent(folder, work, accept_connections, _FIRST_CONTACT_TIMEOUT, listener.close)
