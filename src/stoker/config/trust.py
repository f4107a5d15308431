"""Which checkouts' own `stoker.toml` the user has accepted.

That file comes with a clone, so anybody may have written it. Until it is accepted it may only describe hardware. The
acceptance is of one text at one path, and is kept in the user's state folder, where no repository can put it.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import platformdirs

Key: TypeAlias = tuple[str, ...]

_HARMLESS_FOR_RUNNERS = frozenset(("gpus", "vendor", "arch", "model", "exclusive", "cancel_grace"))
_HARMLESS = frozenset([("verdicts", "min_change")])
"""Only what is harmless is listed, so a new setting needs trust unless somebody decides otherwise."""
_MAX_LISTED = 5


def _keys(table: Mapping[str, Any], above: Key = ()) -> Iterator[Key]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _keys(value, (*above, name))
        else:
            yield (*above, name)


def _is_harmless(key: Key) -> bool:
    return key in _HARMLESS or (len(key) == 3 and key[0] == "runners" and key[2] in _HARMLESS_FOR_RUNNERS)


def guarded_keys(table: Mapping[str, Any]) -> list[Key]:
    """The keys of a file that need trust."""
    return [key for key in _keys(table) if not _is_harmless(key)]


def listing(keys: list[Key]) -> str:
    names = ", ".join(".".join(key) for key in keys[:_MAX_LISTED])
    return f"{names} and {len(keys) - _MAX_LISTED} more" if len(keys) > _MAX_LISTED else names


def _digest(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()


def _record(path: Path, state_folder: Path | None = None) -> Path:
    checkout = os.fsencode(path.parent.resolve())
    return (state_folder or platformdirs.user_state_path("stoker")) / "trusted" / _digest(checkout)


def is_trusted(path: Path, text: str) -> bool:
    record = _record(path)
    return record.is_file() and record.read_bytes() == _digest(text.encode()).encode()


def accept(path: Path, text: str, state_folder: Path | None = None) -> None:
    if not (record := _record(path, state_folder)).is_file() or record.read_text() != _digest(text.encode()):
        record.parent.mkdir(0o700, parents=True, exist_ok=True)
        record.write_text(_digest(text.encode()))


def revoke(path: Path) -> bool:
    """Returns whether any text had been accepted at that path."""
    was_accepted = _record(path).exists()
    _record(path).unlink(missing_ok=True)
    return was_accepted
