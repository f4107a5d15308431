"""Local jobs under `stoker serve`. They run under agents, so they outlive a restart of the engine."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import stoker
from stoker.config.runners import ResolvedRunner
from stoker.pools.base.session import AgentSession
from stoker.pools.local.status_reader import StatusReader
from stoker.protocol.choices import SweepTarget
from stoker.protocol.lost_jobs import AgentGone, Loss
from stoker.protocol.machine_status import MachineStatus
from stoker.transport.agent_socket import connect_to_agent, start_agent


class LocalAgentBackend:
    """Agents are forked from the spawner: a fresh interpreter that has none of the engine's memory or variables."""

    def __init__(self, home: Path, environment: Mapping[str, str]) -> None:
        self._home = home
        self._environment = environment
        self._status = StatusReader(environment)
        self._start_spawner()

    def _start_spawner(self) -> None:
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        import_path = str(Path(stoker.__file__).parents[1])
        program = (
            "import gc, sys; gc.disable(); sys.path.insert(0, sys.argv[1]); "  # each agent enables the collector again
            "from stoker.agent.local_fork_server import main; main()"
        )
        # If agents inherited the engine's standard error, they would keep a pipe open long after it has ended.
        with theirs, (self._home / "agents.log").open("ab") as errors:
            self._spawner = subprocess.Popen(
                [sys.executable, "-P", "-c", program, import_path],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=errors,
                cwd="/",
                env=self._environment,
                start_new_session=True,
            )

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        from stoker.pools.local.sweep_targets import local_sweep_targets

        return local_sweep_targets(runner.requirements)

    async def report_machines(self) -> list[MachineStatus]:
        return [await self._status.read()]

    def _start_agent(self, key: str) -> socket.socket | None:
        if self._spawner.poll() is not None:
            self._control.close()
            self._start_spawner()
        return start_agent(self._control, self._home, key)

    async def run(self, session: AgentSession) -> Loss | None:
        connection = connect_to_agent(self._home, session.key)
        if not connection and not session.has_agent and not session.has_ended:
            connection = self._start_agent(session.key)
        while connection:
            await session.attach(*await asyncio.open_unix_connection(sock=connection))
            if await session.wait_until_ended(0.05):
                return None
            connection = connect_to_agent(self._home, session.key)
        return None if session.has_ended else AgentGone(os.uname().nodename)

    async def close(self) -> None:
        self._status.close()
        self._control.close()
