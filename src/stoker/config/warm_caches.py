"""The `[warm_caches]` table of `stoker.toml`, and the warm caches that a job is given."""

from typing import Annotated

from msgspec import Meta, Struct

from stoker.config.table import ConfigTable


class WarmCachesConfig(ConfigTable, frozen=True):
    """The `[warm_caches]` table: how much of what tools download and compile is kept between jobs."""

    size_gb: Annotated[float, Meta(ge=0, le=1e6)] = 50
    """The limit for one scope on one machine. With 0, jobs get no warm caches."""
    days: Annotated[float, Meta(gt=0, le=1e6)] = 30
    """A scope that no job has had for this long is emptied."""


class WarmCacheScope(Struct, frozen=True):
    """The jobs that share warm caches: those of one project that are trusted alike."""

    name: str
    """The name of the scope's folder, on each machine."""
    limits: WarmCachesConfig
