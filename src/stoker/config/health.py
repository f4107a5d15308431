"""The `[health]` and `[verdicts]` tables of `stoker.toml`."""

from typing import Annotated, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from stoker.config.containers import ContainersConfig
from stoker.config.table import ConfigTable


class HealthConfig(ConfigTable, frozen=True):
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

    def with_container_settings(self, containers: ContainersConfig) -> Self:
        """Return a copy in which `[containers]` is applied to the canary's image and engine."""
        image = self.hip_image and containers.image_for(self.hip_image)
        return replace(self, hip_image=image, hip_engine=self.hip_engine or containers.engine)


class VerdictsConfig(ConfigTable, frozen=True):
    """The `[verdicts]` table: automatic quarantine, and which benchmark changes are reported."""

    quarantine: bool = False
    """Whether to quarantine the GPUs of a machine, or a physical GPU, when a job's failure is attributed to it."""
    retry: bool = False
    """Whether a job gets one more try if only known flaky tests or an infrastructure error failed it."""
    bisect_hours: Annotated[float, Meta(ge=0, le=1e6)] = 0
    """The GPU time that the service may spend in 24 hours on bisecting the default branch's new trouble."""
    min_change: Annotated[float, Meta(ge=0, le=1000)] = 2.0
    """The smallest change in a benchmark that is reported, in percent."""
    inert_paths: tuple[str, ...] = ()
    """Globs or folders of further files that cannot change a benchmark."""
    relevant_paths: tuple[str, ...] = ()
    """Globs or folders of files that can, whatever the built-in rules and `inert_paths` say."""
