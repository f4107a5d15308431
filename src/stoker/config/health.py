"""The `[health]` table of `stoker.toml`."""

from typing import Annotated, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from stoker.config.containers import Containers
from stoker.config.table import Table


class Health(Table, frozen=True):
    """The `[health]` table: how GPUs and disks are checked and monitored."""

    canary: bool = True
    command: str = ""
    """The operator's own check, run by `sh` once for each GPU."""
    hip_image: str = ""
    """The image in which the AMD canary runs if the host has no ROCm."""
    hip_engine: Literal["docker", "podman"] | None = None
    timeout: Annotated[float, Meta(gt=0, le=86_400)] = 60
    """The time limit for each part of a check, in seconds."""
    min_free_disk_gib: Annotated[float, Meta(ge=0, le=1_000_000)] = 0.25
    sample_interval: Annotated[float, Meta(ge=0.05, le=3600)] = 1

    def under(self, containers: Containers) -> Self:
        """Return a copy in which `[containers]` is applied to the canary's image and engine."""
        image = self.hip_image and containers.image_for(self.hip_image)
        return replace(self, hip_image=image, hip_engine=self.hip_engine or containers.engine)
