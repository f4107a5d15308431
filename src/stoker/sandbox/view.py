"""What a process inside a sandbox knows about it."""

from msgspec import Struct


class SandboxView(Struct, frozen=True):
    """How a sandbox differs from the host."""

    host_paths: dict[str, str]
    """Each folder that has another path on the host, with that path."""
