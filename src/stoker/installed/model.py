"""What a search for installed software finds."""

from msgspec import Struct

from stoker.results.environment import Kind


class Installation(Struct, frozen=True):
    """The software of one kind in one place. Its names are as the files give them, and not yet masked."""

    kind: Kind
    versions: dict[str, str]
    place: str = ""
    installed_at: dict[str, float] = {}
    """When each name was installed, in seconds since 1970, where the files tell."""
    chosen_by: str = ""
    """The folder, on PATH or in another variable, by which steps find this installation."""
