"""The `[actions]` table of `stoker.toml`."""

from typing import Annotated, Literal

from msgspec import Meta

from stoker.config.table import ConfigTable

BuiltInActionName = Literal[
    "actions/cache",
    "actions/checkout",
    "actions/download-artifact",
    "actions/setup-python",
    "actions/upload-artifact",
    "astral-sh/setup-uv",
    "styfle/cancel-workflow-action",
]
"""The actions that have a built-in implementation which `real` can turn off."""


class ActionsConfig(ConfigTable, frozen=True):
    """The `[actions]` table: where actions and Node.js come from, and how much is cached."""

    real: tuple[BuiltInActionName, ...] = ()
    """Repositories whose own code runs in place of the built-in action."""
    replace: dict[str, Annotated[str, Meta(pattern=r"^[\w.-]+/[\w.-]+(@[^@\s]+)?$")]] = {}
    """Maps an action, as `owner/name` or `owner/name@ref`, to the one that runs in its place."""
    node_mirror: Annotated[str, Meta(pattern="^(https?://.+)?$")] = "https://nodejs.org/dist"
    cache_size_gb: Annotated[float, Meta(gt=0, le=1e6)] = 10
    cache_days: Annotated[float, Meta(gt=0, le=1e6)] = 7
