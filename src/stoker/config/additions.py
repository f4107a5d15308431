"""Adds keys to a configuration file, and leaves all that it holds, comments included, as it is."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from stoker.config.files import parse
from stoker.errors import StokerError
from stoker.files import read_text

Tables = Mapping[str, Mapping[str, str | int]]


def _format_keys(keys: Mapping[str, str | int]) -> str:
    return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items())


def format_tables(tables: Tables) -> str:
    return "\n".join(f"[{name}]\n{_format_keys(keys)}" for name, keys in tables.items())


def _replace_text(path: Path, text: str) -> None:
    """Replace a file in one step, with the same owner and mode."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            status = path.stat()
            os.chown(draft, status.st_uid, status.st_gid)
            draft.chmod(status.st_mode)
        draft.replace(path)


def add_keys(path: Path, tables: Tables) -> None:
    """Add keys to top-level tables. Raise StokerError, and change nothing, if one is there or the file resists."""
    text = read_text(path) if path.exists() else ""
    expected = parse(path, text)
    text = text.rstrip("\n") + "\n" if text else ""
    for name, keys in tables.items():
        for key in keys.keys() & expected.get(name, {}).keys():
            raise StokerError(f"{path} already sets '{key}' under [{name}]")
        expected[name] = {**expected.get(name, {}), **keys}
        if heading := re.search(rf"^[ \t]*\[{name}\][ \t]*(#.*)?\n", text, re.M):
            text = text[: heading.end()] + _format_keys(keys) + text[heading.end() :]
        else:
            text += ("\n" if text else "") + format_tables({name: keys})
    try:
        is_as_meant = parse(path, text) == expected
    except StokerError:
        is_as_meant = False
    if not is_as_meant:
        raise StokerError(f"{path} writes its tables in a form that Stoker cannot add to")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        _replace_text(path.resolve(), text)
    except OSError as error:
        raise StokerError(f"cannot write {path}: {error.strerror}") from None
