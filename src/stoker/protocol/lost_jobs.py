"""The ways in which a job can be lost: it ended without reporting a result, or its result cannot be trusted.

The text of each `describe` follows the words "it was lost: ".
"""

from enum import Enum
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


def _agent_on(machine: str) -> str:
    return f"its agent on {machine}" if machine else "its agent"


class AgentGone(_Loss, frozen=True):
    machine: str

    def describe(self) -> str:
        return f"{_agent_on(self.machine)} is gone; see agents.log in Stoker's home directory on that machine"


class AgentSilent(_Loss, frozen=True):
    machine: str
    seconds: float

    def describe(self) -> str:
        return f"{_agent_on(self.machine)} was silent for {self.seconds:g} seconds"


class AgentUnreadable(_Loss, frozen=True):
    """The agent sent a message that the engine cannot decode."""

    machine: str
    agent_version: str
    """Empty if even the agent's first message could not be read."""
    engine_version: str
    error: str

    def describe(self) -> str:
        version = f"Stoker {self.agent_version}" if self.agent_version else "an unknown version of Stoker"
        problem = f"sent a message that Stoker {self.engine_version} cannot read: {self.error}"
        return f"{_agent_on(self.machine)} runs {version}, and {problem}"


class PoolFailed(_Loss, frozen=True):
    """The pool's backend raised an error after an agent had been given the job."""

    machine: str
    error: str

    def describe(self) -> str:
        return f"its pool could no longer follow {_agent_on(self.machine)}: {self.error}"


class BootstrapFailure(Enum):
    """Why a machine that was to connect to the engine did not get as far as starting an agent."""

    NO_PYTHON = "found no Python 3.11 or later; name one with the pool's 'python'"
    CANNOT_INSTALL = "could not install Stoker; check the pool's 'folder', which must belong to this user"
    UNREACHABLE = "could not reach this machine at {address}; check the pool's 'advertise' and 'ports'"
    WRONG_CERTIFICATE = "found a certificate other than this engine's at {address}"
    TOKEN_USED = "was refused, since its registration token was already used"


SLURM_INTERVENTIONS = {
    "PREEMPTED": "was pre-empted",
    "TIMEOUT": "reached Slurm's time limit",
    "NODE_FAIL": "went down with its node",
    "BOOT_FAIL": "had a node that did not boot",
    "DEADLINE": "reached Slurm's deadline",
    "CANCELLED": "was cancelled in Slurm",
    "REVOKED": "was revoked by Slurm",
}
"""The final states of a Slurm job that cannot be attributed to the job's code, with the wording of each."""


class SlurmJobEnded(_Loss, frozen=True):
    """The batch job ended before its agent had released the job, or Slurm ended it."""

    job: str
    node: str
    state: str
    signal: int
    status: int
    bootstrap_failure: BootstrapFailure | None = None
    engine_address: str = ""

    def describe(self) -> str:
        if self.state in SLURM_INTERVENTIONS:
            what = SLURM_INTERVENTIONS[self.state]
        elif self.state == "OUT_OF_MEMORY":
            what = "ran out of the memory that Slurm gave it; ask for more with --mem under 'sbatch'"
        elif self.signal:
            what = f"was killed by signal {self.signal}"
        elif self.bootstrap_failure:
            what = self.bootstrap_failure.value.format(address=self.engine_address)
        else:
            what = f"exited with status {self.status}"
        node = f" on {self.node}" if self.node else ""
        return f"Slurm job {self.job}{node} {what}"


class SlurmJobVanished(_Loss, frozen=True):
    job: str

    def describe(self) -> str:
        return f"Slurm no longer knows its job {self.job}"


class SlurmAgentHungUp(_Loss, frozen=True):
    """The agent closed its connection for good, while Slurm still lists the batch job as running."""

    job: str
    node: str

    def describe(self) -> str:
        return f"{_agent_on(self.node)} closed its connection and did not reconnect (Slurm job {self.job})"


class RentalEnded(_Loss, frozen=True):
    machine: str

    def describe(self) -> str:
        return f"its rental of {self.machine or 'a machine'} ended while it was running; see 'stoker rentals'"


class RentalDeadlinePassed(_Loss, frozen=True):
    machine: str

    def describe(self) -> str:
        return f"it was still running at the deadline of its rental of {self.machine}"


class PodEnded(_Loss, frozen=True):
    """Kubernetes evicted, pre-empted or deleted the job's pod, or its container stopped."""

    pod: str
    node: str
    cause: str

    def describe(self) -> str:
        node = f" on {self.node}" if self.node else ""
        return f"its pod {self.pod}{node} {self.cause}"


class NodeLost(_Loss, frozen=True):
    pod: str
    node: str

    def describe(self) -> str:
        return f"the node {self.node} of its pod {self.pod} stopped answering"


Loss: TypeAlias = (
    WorkerDied
    | WorkerKilled
    | SupervisorDied
    | AgentGone
    | AgentSilent
    | AgentUnreadable
    | PoolFailed
    | SlurmJobEnded
    | SlurmJobVanished
    | SlurmAgentHungUp
    | RentalEnded
    | RentalDeadlinePassed
    | PodEnded
    | NodeLost
)
