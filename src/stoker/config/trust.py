"""Records which checkouts' own `stoker.toml` the user has accepted.

That file comes with a clone, so anybody may have written it. Until it is accepted it may only describe hardware and
leave legs out. An acceptance covers one text at one path, and is kept in the user's state folder, where no repository
can put it.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import platformdirs

Key: TypeAlias = tuple[str, ...]

_HARMLESS_FOR_RUNNERS = frozenset(
    ("gpus", "vendor", "arch", "model", "exclusive", "pack", "cancel_grace", "reports", "gpu_hour_price")
)
_HARMLESS = frozenset(("verdicts", key) for key in ("min_change", "inert_paths", "relevant_paths"))
"""Only what is harmless is listed, so a new setting needs trust unless somebody decides otherwise."""
_MAX_LISTED = 5


def _leaves(table: Mapping[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, object]]:
    """Yield every value that is not a table, with the full path of its key."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def _is_harmless(key: Key, value: object) -> bool:
    if len(key) != 3 or key[0] != "runners":
        return key in _HARMLESS
    # The author could as well delete the job. But `skip = false` could run one that the user has left out.
    return key[2] in _HARMLESS_FOR_RUNNERS or (key[2] == "skip" and value is True)


def keys_needing_trust(table: Mapping[str, Any]) -> list[Key]:
    """Return the keys of a file that take effect only if the file is trusted."""
    return [key for key, value in _leaves(table) if not _is_harmless(key, value)]


def format_keys(keys: list[Key]) -> str:
    names = ", ".join(".".join(key) for key in keys[:_MAX_LISTED])
    return f"{names} and {len(keys) - _MAX_LISTED} more" if len(keys) > _MAX_LISTED else names


def _digest(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()


def _records_folder() -> Path:
    return platformdirs.user_state_path("stoker") / "trusted"


def _record_path(path: Path) -> Path:
    """Return the file that holds the digest of the text accepted for this checkout."""
    return _records_folder() / _digest(os.fsencode(path.parent.resolve()))


def is_trusted(path: Path, text: str) -> bool:
    record = _record_path(path)
    return record.is_file() and record.read_bytes() == _digest(text.encode()).encode()


def accept(path: Path, text: str) -> None:
    """Trust this text at this path, in place of any text that was accepted before."""
    if not is_trusted(path, text):
        record = _record_path(path)
        record.parent.mkdir(0o700, parents=True, exist_ok=True)
        record.write_text(_digest(text.encode()))


def revoke(path: Path) -> bool:
    """Stop trusting the file. Return True if any text had been accepted at that path."""
    was_accepted = _record_path(path).exists()
    _record_path(path).unlink(missing_ok=True)
    return was_accepted
