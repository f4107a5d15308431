"""Jobs on this machine that outlive their engine."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from stoker.config.runners import Runner
from stoker.pools.agent_session import AgentSession
from stoker.protocol.spec import Place
from stoker.transport.agent_socket import enter_door, make_door


class LocalAgentBackend:
    """Agents are forked from a fresh interpreter, which has none of the engine's memory or variables."""

    def __init__(self, home: Path, environment: Mapping[str, str]) -> None:
        self._home = home
        self._environment = environment
        self._start_spawner()

    def _start_spawner(self) -> None:
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        package = str(Path(__file__).parents[2])
        program = "import sys; sys.path.insert(0, sys.argv[1]); from stoker.agent.spawner import main; main()"
        # With the engine's own standard error they would keep a pipe open long after it has ended.
        with theirs, (self._home / "agents.log").open("ab") as errors:
            self._spawner = subprocess.Popen(
                [sys.executable, "-P", "-c", program, package],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=errors,
                cwd="/",
                env=self._environment,
                start_new_session=True,
            )

    def places(self, runner: Runner) -> list[Place]:
        from stoker.pools.places import local_places

        return local_places(runner.need)

    def _start(self, folder: Path) -> None:
        if self._spawner.poll() is not None:
            self._control.close()
            self._start_spawner()
        shutil.rmtree(folder, ignore_errors=True)
        with make_door(folder) as door:
            paths = b"\0".join(map(os.fsencode, (self._home / "work", folder)))
            socket.send_fds(self._control, [paths], [door.fileno()])

    async def carry(self, passage: AgentSession) -> str:
        folder = self._home / "agents" / passage.key
        line = enter_door(folder)
        if not line and not passage.launched and not passage.over.is_set():
            self._start(folder)
            line = enter_door(folder)
        while line:
            await passage.talk(*await asyncio.open_unix_connection(sock=line))
            if not await passage.rest(0.05):
                return ""
            line = enter_door(folder)
        shutil.rmtree(folder, ignore_errors=True)
        return "" if passage.over.is_set() else "is gone, with its agent"

    async def close(self) -> None:
        self._control.close()
