"""A `[pools.NAME]` table of the kind `vast`."""

from typing import Annotated, Literal

from msgspec import Meta

from stoker.config.pools import PoolEntry

INTERVAL = 5.0

_Dollars = Annotated[float, Meta(gt=0, le=1_000_000)]
_Operand = bool | int | float | str | list[int | float | str]


class VastEntry(PoolEntry, frozen=True, kw_only=True, tag="vast"):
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
    interval: Annotated[float, Meta(ge=0.01, le=60)] = INTERVAL
    """The seconds between two API requests of the same kind. Vast.ai allows one rental every 4.5 seconds."""
