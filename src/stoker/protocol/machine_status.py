"""What a machine tells an engine about itself, so that jobs go where they fit and can start soonest."""

from collections import Counter

from msgspec import Struct, field

from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.model import Gpu


class MachineStatus(Struct, frozen=True):
    cpu: str
    cores: int
    has_container_engine: bool = field(name="has_engine")
    gpus: list[Gpu] = field(name="cards")
    notes: list[str]
    """Why a GPU that is present cannot be used."""
    leased: dict[str, str] = {}
    """The holder of each leased GPU, by the GPU's id."""
    busy: set[str] = set()
    """The GPUs that are used outside Stoker."""
    barred: dict[str, str] = {}
    """Why a physical GPU is quarantined, or failed its check."""
    queue: list[GpuRequest] = []

    def describe(self) -> str:
        kinds = Counter(f"{gpu.model} ({gpu.arch})" for gpu in self.gpus)
        gpus = [f"{count} x {kind}" for kind, count in kinds.items()] or ["no GPU"]
        return ", ".join([*gpus, *self.notes])
