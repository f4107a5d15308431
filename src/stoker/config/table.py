"""The base class of every table in `stoker.toml`."""

from msgspec import Struct


class ConfigTable(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of `stoker.toml`. Unknown keys are errors."""
