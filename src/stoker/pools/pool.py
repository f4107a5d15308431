"""What the engine and a pool expect of each other."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, field

from stoker.config.runners import ResolvedRunner
from stoker.protocol import wire
from stoker.protocol.choices import SweepTarget
from stoker.protocol.events import Released, Waiting
from stoker.protocol.machine_status import MachineStatus
from stoker.protocol.spec import Payload
from stoker.store.database import WriteObstacle

WAITING_WHILE_PAUSED = Waiting("the service to start again")


class PoolContext(NamedTuple):
    """What every pool of one engine is opened with. The defaults suit a command that a user is waiting for."""

    home: Path
    lowers_queue_priority: bool = False
    """In a queue that is shared with people, jobs go behind theirs, in the order of the jobs' own priorities."""
    waits_for_machines: bool = False
    """A job waits for machines that are drained, quarantined or out of reach, instead of failing at once."""
    resumes_after_restart: bool = False
    """If the engine dies, another takes over its jobs, so their machines must be kept for the pool's `patience`."""
    on_store_wait: Callable[[WriteObstacle | None], None] | None = None
    """The `Database.on_wait` for a pool's own connection to the store. With it, a write outwaits any obstacle."""


class QueueHistory(Struct, omit_defaults=True):
    """What the admission queue remembers of a job that has not started, however often it is launched again."""

    queued_at: float = 0
    held_up_since: float = 0
    """Since when every machine that fits it has been out of service, or 0."""
    failures: list[tuple[str, str]] = []
    """The hosts and pools that could not start it, each with the reason."""


class LaunchState(Struct, omit_defaults=True):
    """What a pool must know to find a job again after the engine's restart. It holds no secret."""

    key: str
    """Random, and so unique among the launches of all engines."""
    agent: str = ""
    """The id of the agent that was given the job."""
    last_event: int = field(default=0, name="seen")
    """The number of the agent's last event that was stored."""
    machine: str = ""
    started: bool = False
    released: Released | None = None
    backend_state: dict[str, Any] = field(default_factory=dict, name="notes")
    """The encoded Structs of the pool's backend. Only `AgentSession.load_state` and `save_state` look inside."""
    history: QueueHistory = field(default_factory=QueueHistory)

    @property
    def has_begun(self) -> bool:
        """Whether a pool has acted on the job, as by submitting it, renting a machine or giving it to an agent."""
        return bool(self.agent or self.backend_state)


class Launch(Protocol):
    """The engine's end of one launch."""

    spec: Payload
    state: LaunchState

    def deliver(self, message: wire.ToEngine) -> None:
        """Take each of the job's events once and in order, and last of all exactly one Released, whatever happens.

        A pool calls this from the event loop, never from inside `launch` or `send`.
        """

    def recording(self) -> AbstractContextManager[None]:
        """Everything that is delivered inside is stored together with `state`, or not at all."""

    def fail(self, error: Exception) -> bool:
        """Report a bug that this job has met. Return True if the engine goes on, having given up the job's run."""


class JobConnection(Protocol):
    """How the engine sends messages to one job."""

    def send(self, message: wire.ToWorker) -> None:
        """Send a message. A Cancel also reaches a job that is still queued."""


class Pool(Protocol):
    """A place where jobs run. A new kind of pool implements the smaller `PoolBackend` instead."""

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        """Return enough places for a sweep to try every fitting GPU and machine."""

    async def report_machines(self) -> list[MachineStatus]:
        """Return each machine as it is now. Raise MachineError if the host or the cluster is out of reach."""

    def launch(self, launch: Launch) -> JobConnection:
        """Start a job, or hand it to the cluster, or find again the one that the launch's state describes."""

    def pause(self) -> None:
        """Start no more jobs."""

    async def close(self) -> None:
        """Free the pool's resources. Jobs that are running are left to go on, if they can."""
