"""An agent's process: it forks the job's guardian, and stays until that has cleared up."""

import asyncio
import os
import shutil
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stoker.agent.relay import Door, Relay, Talk
from stoker.processes import reaping
from stoker.processes.forking import in_child
from stoker.supervisor.job import JobSupervisor
from stoker.worker.workspace import sweep

FIRST_CONTACT = 120.0
"""How long an agent that was started by its engine waits to hear from it."""


def run_agent(folder: Path, work: Path, door: Door, patience: float, disown: Callable[[], None] = lambda: None) -> None:
    """`folder` is this agent's own, and is removed. The guardian calls `disown`, to close what is the door's."""
    reaping.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the spawner's handler would wake a loop that has closed
    ours, theirs = socket.socketpair()

    def guard() -> None:
        ours.close()
        disown()
        JobSupervisor(theirs, work).run()

    def clear_up() -> None:
        reaping.end_descendants()
        sweep(work)

    if (pid := os.fork()) == 0:
        in_child("stoker-guardian", guard)
    theirs.close()
    try:
        asyncio.run(Relay(folder, patience, clear_up).run(ours, door))
    finally:
        ours.close()
        with suppress(ChildProcessError):
            if os.waitpid(pid, 0)[1]:
                clear_up()
        shutil.rmtree(folder, ignore_errors=True)


def run_listening(listener: socket.socket, work: Path, folder: Path) -> None:
    """An agent to which the engine comes, as often as it needs to."""

    async def door(talk: Talk) -> None:
        async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(asyncio.CancelledError):  # which asyncio would report as an error
                await talk(reader, writer)

        # From Python 3.13 on, start_unix_server looks the socket's path up, and that of a door is no longer valid.
        server = await asyncio.start_server(answer, sock=listener)
        try:
            await asyncio.Future()
        finally:
            server.close()

    os.setsid()
    run_agent(folder, work, door, FIRST_CONTACT, listener.close)
