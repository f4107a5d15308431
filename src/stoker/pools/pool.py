"""What the engine expects of any place where jobs run."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from msgspec import Struct

from stoker.config.runners import Runner
from stoker.protocol import wire
from stoker.protocol.events import Released
from stoker.protocol.spec import Payload, Place


class LaunchState(Struct, omit_defaults=True):
    """What a pool must know to find a job again after the engine's restart. It holds no secret."""

    key: str
    """Random, and so unique among the launches of all engines."""
    agent: str = ""
    """The one that was given the job."""
    seen: int = 0
    machine: str = ""
    started: bool = False
    released: Released | None = None
    notes: dict[str, Any] = {}

    @property
    def has_begun(self) -> bool:
        """Whether a pool has acted on the job, as by submitting it, renting a machine or giving it to an agent."""
        return bool(self.agent or self.notes)


class Launch(Protocol):
    """The engine's end of one launch."""

    spec: Payload
    state: LaunchState

    def deliver(self, message: wire.ToEngine) -> None:
        """Takes each of the job's events once and in order, and last of all exactly one Released, whatever happens.

        Called from the event loop, never from inside `launch` or `send`.
        """

    def recording(self) -> AbstractContextManager[None]:
        """What is delivered inside is stored together with the docket, or not at all."""

    def fail(self, error: Exception) -> bool:
        """For a bug that this job has met. Says whether the engine goes on, having given up the job's run."""


class JobConnection(Protocol):
    """The way to one job."""

    def send(self, message: wire.ToWorker) -> None:
        """A Cancel also reaches a job that still waits for its place."""


class Pool(Protocol):
    def places(self, runner: Runner) -> list[Place]:
        """Enough to try every fitting GPU and machine. Never none: where nothing fits, the job itself says why."""

    def launch(self, order: Launch) -> JobConnection:
        """Queues a job, or finds again the one that the docket tells of."""

    def pause(self) -> None:
        """Starts no more jobs."""

    async def close(self) -> None:
        """Jobs that are under way are left to go on, if they can."""
