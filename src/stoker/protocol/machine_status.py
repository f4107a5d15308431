"""One machine as its pool reports it. Jobs are placed by this, and `stoker fleet` shows it."""

from collections import Counter

from msgspec import Struct

from stoker.gpu.leasing.states import GpuState, MachineSize, QueueEntry
from stoker.gpu.model import Gpu


class MachineStatus(Struct, frozen=True, kw_only=True):
    """A pool leaves empty whatever it cannot know, such as the board id of a GPU on a cluster's node."""

    name: str = ""
    """The pool's name for the machine."""
    unreachable: str = ""
    """Why the machine cannot be reached, if that is so."""
    drained: str = ""
    """Why the cluster itself gives the machine no new jobs, if that is so."""
    cpu: str = ""
    cores: int = 0
    memory: int = 0
    """The machine's own, in bytes."""
    has_container_engine: bool = False
    gpu_states: list[GpuState] = []
    queue: list[QueueEntry] = []
    """Those who wait on the machine itself for its GPUs, in the order in which they are served."""
    notes: list[str] = []
    """Why a GPU that is present cannot be used."""
    faults: dict[str, str] = {}
    """Why a physical GPU failed its check, by its board id. It is empty unless a check was asked for."""

    @property
    def size(self) -> MachineSize:
        return MachineSize(self.cores, self.memory)

    @property
    def gpus(self) -> list[Gpu]:
        return [status.gpu for status in self.gpu_states]

    @property
    def leased(self) -> dict[str, str]:
        """The holder of each leased GPU, by the GPU's id."""
        return {status.gpu.id: str(status.holder or "a job") for status in self.gpu_states if status.state == "leased"}

    @property
    def busy(self) -> set[str]:
        """The ids of the GPUs that are used outside Stoker."""
        return {status.gpu.id for status in self.gpu_states if status.state == "busy"}

    @property
    def barred(self) -> dict[str, str]:
        """Why a physical GPU is quarantined or failed its check, by its board id."""
        return {one.gpu.board: one.quarantine.reason for one in self.gpu_states if one.quarantine} | self.faults

    def describe(self) -> str:
        kinds = Counter(f"{gpu.model} ({gpu.arch})" for gpu in self.gpus)
        gpus = [f"{count} x {kind}" for kind, count in kinds.items()] or ["no GPU"]
        return ", ".join([*gpus, *self.notes])
