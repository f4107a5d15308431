"""The `[verdicts]` table of `stoker.toml`."""

from typing import Annotated

from msgspec import Meta

from stoker.config.table import Table


class Verdicts(Table, frozen=True):
    """The `[verdicts]` table: automatic quarantine, and the threshold for benchmark changes."""

    quarantine: bool = False
    """Whether to quarantine the GPUs of a machine, or a physical GPU, when a job's failure is attributed to it."""
    min_change: Annotated[float, Meta(ge=0, le=1000)] = 2.0
    """The smallest change in a benchmark that is reported, in percent."""
