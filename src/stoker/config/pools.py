"""The `[pools.NAME]` tables of `stoker.toml`. Each kind of pool has a class, whose tag is the value of `kind`."""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta

from stoker.config.table import ConfigTable

OneLine = Annotated[str, Meta(pattern=r"^[^\x00\n]*\Z")]


class PoolConfig(ConfigTable, frozen=True, kw_only=True, tag_field="kind"):
    """The keys that every kind of pool has."""

    patience: Annotated[float, Meta(ge=1, le=86_400)] = 300
    """How many seconds a worker and its engine may be out of contact before each treats the other as lost."""
    forks: bool = False
    """Whether the pool's machines are reserved for pull requests from forks, and hold nothing that those may not see.
    """

    def can_find_jobs_of(self, earlier: "PoolConfig") -> bool:
        """Return whether this pool can take over the jobs that it was given under an earlier configuration."""
        return type(earlier) is type(self)


_Port = Annotated[int, Meta(ge=0, le=65_535)]


class SlurmPoolConfig(PoolConfig, frozen=True, tag="slurm"):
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


_Destination = Annotated[str, Meta(pattern=r"^[\w\[][\w.@:%+/\[\]-]*\Z", max_length=255)]


class SshPoolConfig(PoolConfig, frozen=True, kw_only=True, tag="ssh"):
    """A pool that runs jobs on a fixed list of hosts over SSH."""

    hosts: Annotated[tuple[_Destination, ...], Meta(min_length=1, max_length=100)]
    """The destinations, as `ssh` takes them or as HOST:PORT."""
    options: tuple[OneLine, ...] = ()
    """Extra arguments for `ssh`."""
    python: OneLine = ""
    folder: OneLine = ""
    """STOKER_HOME on the hosts."""
    jobs: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    """How many jobs without GPUs a host runs at once."""


VAST_REQUEST_INTERVAL = 5.0

_Dollars = Annotated[float, Meta(gt=0, le=1_000_000)]
_Operand = bool | int | float | str | list[int | float | str]


class VastPoolConfig(PoolConfig, frozen=True, kw_only=True, tag="vast"):
    """A pool that rents instances from Vast.ai. Prices are in dollars."""

    max_price: _Dollars
    """The highest hourly price of a whole instance, its disk included."""
    budget: _Dollars
    """The most that all instances may cost in any period of `budget_days` days."""
    budget_days: Annotated[float, Meta(gt=0, le=36_500)] = 30
    max_traffic_price: Annotated[float, Meta(ge=0, le=1_000)] = 0.02
    """The highest price of a gigabyte of traffic, in either direction."""
    max_rentals: Annotated[int, Meta(ge=1, le=1_000)] = 4
    key_env: Annotated[str, Meta(pattern=r"^[A-Za-z_]\w*$")] = "VAST_API_KEY"
    vendor: Literal["nvidia", "amd"] = "nvidia"
    """The GPU vendor for a job that names none."""
    min_reliability: Annotated[float, Meta(ge=0, le=1)] = 0.95
    min_cuda: Annotated[float, Meta(ge=0, le=100)] = 0
    min_gpu_memory_gb: Annotated[float, Meta(ge=0, le=100_000)] = 0
    disk_gb: Annotated[float, Meta(ge=8, le=100_000)] = 40
    filters: dict[str, dict[Literal["eq", "neq", "gt", "gte", "lt", "lte", "in", "notin"], _Operand]] = {}
    """Extra conditions on an offer, in the form that the API takes."""
    image: str = ""
    vms: bool = False
    vm_image: Annotated[str, Meta(min_length=1)] = "docker.io/vastai/kvm:ubuntu_terminal"
    setup: str = ""
    """A script that `sh` runs on each instance, before Stoker is installed there."""
    python: str = ""
    options: tuple[str, ...] = ()
    """Extra arguments for `ssh`."""
    tries: Annotated[int, Meta(ge=1, le=100)] = 3
    """How many machines a job may rent in search of a healthy one."""
    boot_timeout: Annotated[float, Meta(ge=1, le=86_400)] = 900
    interval: Annotated[float, Meta(ge=0.01, le=60)] = VAST_REQUEST_INTERVAL
    """The seconds between two API requests of the same kind. Vast.ai allows one rental every 4.5 seconds."""


_Image = Annotated[str, Meta(pattern=r"^\S*\Z")]


class KubernetesPoolConfig(PoolConfig, frozen=True, tag="kubernetes"):
    """A pool that runs each job as a pod."""

    context: OneLine = ""
    """The kubeconfig's context. If it is empty, `kubectl` takes the current one, or else the pod's service account."""
    namespace: Annotated[str, Meta(pattern=r"^[a-z0-9-]{0,63}\Z")] = ""
    image: _Image = ""
    """The image of a job that names none."""
    tools_image: _Image = ""
    """An image from which each pod copies Python and git, so that the engine need not send its own."""
    pod: dict[str, Any] = {}
    """Merged into each pod's spec, except for `metadata`, which is merged into the pod's metadata."""
    autoscaling: bool = False
    """Whether the cluster adds nodes on demand, so that a job that fits no node waits for one."""
    max_pending: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    """How many pods with the same request may wait for a node at once."""
    start_timeout: Annotated[float, Meta(ge=1, le=86_400)] = 1800
    """How many seconds a pod that has a node may take to pull its images and start."""

    def can_find_jobs_of(self, earlier: PoolConfig) -> bool:
        place = self.context, self.namespace
        return isinstance(earlier, KubernetesPoolConfig) and (earlier.context, earlier.namespace) == place


AnyPoolConfig: TypeAlias = KubernetesPoolConfig | SlurmPoolConfig | SshPoolConfig | VastPoolConfig
