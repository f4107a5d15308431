"""The `[pools.NAME]` tables of `stoker.toml`. Each kind of pool has a class, whose tag is the value of `kind`."""

from typing import Annotated

from msgspec import Meta

from stoker.config.table import Table

OneLine = Annotated[str, Meta(pattern=r"^[^\x00\n]*\Z")]


class PoolEntry(Table, frozen=True, kw_only=True, tag_field="kind"):
    """The keys that every kind of pool has."""

    patience: Annotated[float, Meta(ge=1, le=86_400)] = 300
    """How many seconds a worker and its engine may be out of contact before each treats the other as lost."""
    forks: bool = False
    """Whether the pool's machines are reserved for pull requests from forks, and hold nothing that those may not see.
    """
