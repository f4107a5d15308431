"""The ways in which a job can be lost: it ended without reporting a result, or its result cannot be trusted."""

from typing import TypeAlias

from msgspec import Struct


class _Loss(Struct, frozen=True, tag=True):
    pass


class WorkerDied(_Loss, frozen=True):
    status: int
    """The worker's exit status, or the negated number of the signal that killed it."""

    def describe(self) -> str:
        if self.status < 0:
            return f"its worker was killed by signal {-self.status}"
        return f"its worker exited with status {self.status}"


class WorkerKilled(_Loss, frozen=True):
    """The supervisor killed the worker, because the supervisor itself had been told to stop."""

    def describe(self) -> str:
        return "its worker was stopped by force"


class SupervisorDied(_Loss, frozen=True):
    def describe(self) -> str:
        return "its supervisor process died"


class PoolLoss(_Loss, frozen=True):
    text: str

    def describe(self) -> str:
        return f"its worker {self.text}"


Loss: TypeAlias = WorkerDied | WorkerKilled | SupervisorDied | PoolLoss
