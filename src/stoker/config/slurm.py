"""A `[pools.NAME]` table of the kind `slurm`."""

from typing import Annotated

from msgspec import Meta

from stoker.config.pools import OneLine, PoolEntry

_Port = Annotated[int, Meta(ge=0, le=65_535)]


class SlurmEntry(PoolEntry, frozen=True, tag="slurm"):
    """A pool that submits jobs to a Slurm cluster."""

    partition: OneLine = ""
    advertise: Annotated[str, Meta(pattern=r"^[\w.:%-]*\Z", max_length=255)] = ""
    """The name or address by which nodes reach the engine, if not its host name."""
    ports: tuple[_Port, _Port] = (0, 0)
    """The first and the last port that an engine may listen on."""
    sbatch: tuple[OneLine, ...] = ()
    """Extra arguments for `sbatch`, placed before those of a runner's entry."""
    gres: Annotated[str, Meta(pattern=r"^[\w.-]*\Z")] = "gpu"
    """The name of the generic resource for GPUs. It is empty where Slurm does not schedule GPUs."""
    python: OneLine = ""
    folder: OneLine = ""
    """The folder in which each node keeps its workspaces and its copy of Stoker."""
    poll: Annotated[float, Meta(ge=1, le=600)] = 2
    drain: bool = False
    """Whether a node with a quarantined GPU is drained in Slurm, and not only excluded from Stoker's jobs."""
