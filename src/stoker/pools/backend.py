"""A pool whose jobs run under agents. Only how an agent is started and reached differs between kinds."""

import asyncio
from typing import Protocol

from stoker.config.runners import Runner
from stoker.errors import MachineError, StokerError
from stoker.pools.agent_session import AgentSession
from stoker.pools.pool import JobConnection, Launch, LaunchState
from stoker.protocol.spec import Place


def require_linux(runner: Runner) -> None:
    """For a carrier to call before it asks for a machine."""
    if runner.os:
        raise MachineError(f"'{', '.join(runner.labels)}' asks for {runner.os}, and jobs run on Linux only")


class PoolBackend(Protocol):
    def places(self, runner: Runner) -> list[Place]:
        """As `Pool.places`. It may block: only a sweep asks."""

    async def carry(self, passage: AgentSession) -> str:
        """Starts an agent, gives `passage.talk` each line to it until `passage.over`, then clears up.

        Returns early if the agent is known to be gone. What it returns completes 'it was lost: its worker ...', and
        is empty unless the machine let the job down. StokerError says why the job cannot run in this pool.

        After a restart it is called again, with the notes that it left, at whatever stage it had reached. If it is
        cancelled, the engine is closing, and the job is to be left as it is.
        """

    async def close(self) -> None: ...


class AgentPool:
    def __init__(self, carrier: PoolBackend, patience: float) -> None:
        self._carrier = carrier
        self._patience = patience
        self._tasks: dict[asyncio.Task[None], AgentSession] = {}
        self._paused = False

    def places(self, runner: Runner) -> list[Place]:
        return self._carrier.places(runner)

    def launch(self, order: Launch) -> JobConnection:
        passage = AgentSession(order, self._patience)
        task = asyncio.create_task(self._carry(passage, order.state))
        self._tasks[task] = passage
        task.add_done_callback(self._tasks.pop)
        return passage

    async def _carry(self, passage: AgentSession, docket: LaunchState) -> None:
        loss = refusal = ""
        try:
            begun = docket.has_begun
            if self._paused and not begun:
                await passage.rest()
            try:
                loss = await self._carrier.carry(passage) if begun or not passage.over.is_set() else ""
            except (StokerError, OSError) as error:
                refusal = str(error)
            except Exception as error:
                if not passage.fail(error):
                    return
            passage.conclude(loss, refusal)
        except Exception as error:
            passage.fail(error)
        finally:
            passage.hang_up()

    def pause(self) -> None:
        self._paused = True
        for passage in self._tasks.values():
            passage.is_held = True

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._carrier.close()
