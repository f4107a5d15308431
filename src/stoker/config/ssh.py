"""A `[pools.NAME]` table of the kind `ssh`."""

from typing import Annotated

from msgspec import Meta

from stoker.config.pools import OneLine, PoolEntry

_Destination = Annotated[str, Meta(pattern=r"^[\w\[][\w.@:%+/\[\]-]*\Z", max_length=255)]


class SshEntry(PoolEntry, frozen=True, kw_only=True, tag="ssh"):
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
