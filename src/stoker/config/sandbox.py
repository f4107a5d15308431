"""The `[sandbox]` table of `stoker.toml`."""

from typing import Annotated

from msgspec import Meta

from stoker.config.table import ConfigTable


class SandboxConfig(ConfigTable, frozen=True):
    """The `[sandbox]` table. Whether a job gets a sandbox is up to its runner entry."""

    hide: tuple[Annotated[str, Meta(pattern=r"^(/|~/)[^/\0][^\0]*$")], ...] = ()
    """Files and folders that no sandbox shows. The file given with `--config` is added to them."""
