"""`PoolBackend`, which each kind of pool implements, and `AgentPool`, which makes a complete pool of one."""

import asyncio
import logging
from typing import Protocol

from stoker.config.runners import ResolvedRunner
from stoker.errors import MachineError, StokerError
from stoker.pools.base.session import AgentSession
from stoker.pools.pool import JobConnection, Launch, LaunchState
from stoker.protocol.choices import SweepTarget
from stoker.protocol.lost_jobs import Loss
from stoker.protocol.machine_status import MachineStatus

log = logging.getLogger(__name__)


def require_linux(runner: ResolvedRunner) -> None:
    """Refuse a job for another operating system. A backend calls this before it asks for a machine."""
    if runner.os:
        raise MachineError(f"'{', '.join(runner.labels)}' asks for {runner.os}, and jobs run on Linux only")


class PoolBackend(Protocol):
    """Starts an agent on a machine, and connects to it. `registry.BACKENDS` lists the implementations."""

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        """See `Pool.sweep_targets`. This may block, since only a sweep calls it."""

    async def report_machines(self) -> list[MachineStatus]:
        """See `Pool.report_machines`."""

    async def run(self, session: AgentSession) -> Loss | None:
        """Start an agent, pass each connection to `session.attach` until the session has ended, and clean up.

        Return early if the agent is known to be gone. Return a loss only if the machine failed the job. Raise
        StokerError if the job cannot run in this pool.

        After a restart this is called again, at whatever stage the job had reached, and `session.load_state` returns
        what was saved. If the task is cancelled, the engine is closing, and the job must be left as it is.
        """

    async def close(self) -> None: ...


class AgentPool:
    """A pool whose jobs run under agents. Each launch gets a session, and a task in which the backend runs it."""

    def __init__(self, backend: PoolBackend, patience: float) -> None:
        self._backend = backend
        self._patience = patience
        self._sessions: dict[asyncio.Task[None], AgentSession] = {}
        self._paused = False

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        return self._backend.sweep_targets(runner)

    async def report_machines(self) -> list[MachineStatus]:
        return await self._backend.report_machines()

    def launch(self, launch: Launch) -> JobConnection:
        session = AgentSession(launch, self._patience)
        log.info("%s: %s in the pool '%s'", session, session.state.name, launch.spec.pool)
        task = asyncio.create_task(self._run(session, launch.state))
        self._sessions[task] = session
        task.add_done_callback(self._sessions.pop)
        return session

    async def _run(self, session: AgentSession, stored: LaunchState) -> None:
        loss, refusal = None, ""
        try:
            has_begun = stored.has_begun
            if self._paused and not has_begun:
                await session.wait_until_ended()
            try:
                if has_begun or not session.has_ended:
                    loss = await self._backend.run(session)
            except (StokerError, OSError) as error:
                refusal = str(error)
            except Exception as error:
                if not session.fail(error):
                    return
            session.finish(loss, refusal)
        except Exception as error:
            session.fail(error)
        finally:
            session.close()

    def pause(self) -> None:
        self._paused = True
        for session in self._sessions.values():
            session.is_paused = True

    async def close(self) -> None:
        for task in self._sessions:
            task.cancel()
        await asyncio.gather(*self._sessions, return_exceptions=True)
        await self._backend.close()
