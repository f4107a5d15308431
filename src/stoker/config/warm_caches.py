"""The `[warm_caches]` table of `stoker.toml`, and the warm caches that a job is given."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from stoker.config.table import ConfigTable


class WarmCachesConfig(ConfigTable, frozen=True):
    """The `[warm_caches]` table: how much of what tools download and compile is kept between jobs."""

    size_gb: Annotated[float, Meta(ge=0, le=1e6)] = 50
    """The limit for one scope on one machine. With 0, jobs get no warm caches."""
    days: Annotated[float, Meta(gt=0, le=1e6)] = 30
    """A scope that no job has had for this long is emptied."""

    def scope_for(self, project: str, origin: str, cache_mode: str) -> "WarmCacheScope | None":
        """Return the scope of a project's trusted jobs that have this origin, or None if a job gets none.

        Whoever can use a warm cache can read and write it, so a job whose `cache-mode` forbids either gets none.
        """
        if not self.size_gb or cache_mode not in ("", "write"):
            return None
        import hashlib  # it is slow to load, and every command reads the settings

        readable = re.sub(r"[^\w.-]+", "-", project.rpartition("/")[2], flags=re.ASCII)[:40]
        digest = hashlib.sha256(project.encode(errors="replace")).hexdigest()[:16]
        return WarmCacheScope(f"{origin}-{readable}-{digest}", self)


class WarmCacheScope(Struct, frozen=True):
    """The jobs that share warm caches: those of one project that are trusted alike."""

    name: str
    """The name of the scope's folder, on each machine."""
    limits: WarmCachesConfig
