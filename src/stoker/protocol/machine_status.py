"""What a machine tells an engine of itself, so that jobs go where they fit and can start soonest."""

from collections import Counter

from msgspec import Struct, field

from stoker.gpu.model import Gpu
from stoker.gpu.placement import GpuRequest


class MachineStatus(Struct, frozen=True):
    cpu: str
    cores: int
    has_engine: bool
    """It has Docker or Podman."""
    gpus: list[Gpu] = field(name="cards")
    notes: list[str]
    """Why a GPU that is there cannot be used."""
    leased: dict[str, str] = {}
    """The holders, by GPU."""
    busy: set[str] = set()
    barred: dict[str, str] = {}
    """The reasons for quarantine, by board."""
    queue: list[GpuRequest] = []

    def describe(self) -> str:
        kinds = Counter(f"{gpu.model} ({gpu.arch})" for gpu in self.gpus)
        return ", ".join([*([f"{count} x {kind}" for kind, count in kinds.items()] or ["no GPU"]), *self.notes])
