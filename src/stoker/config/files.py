"""Finds and reads the configuration, and the folders that Stoker keeps."""

import os
import re
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec
import platformdirs

from stoker.config import trust
from stoker.config.settings import Settings
from stoker.errors import StokerError, suggest, unseen
from stoker.files import read_text

FILE_NAME = "stoker.toml"


def home() -> Path:
    return Path(os.environ.get("STOKER_HOME") or platformdirs.user_data_dir("stoker")).expanduser().resolve()


def _place(path: Path, text: str, keys: tuple[str, ...]) -> str:
    """The file and line where the last of `keys` is written."""
    offset = 0
    for key in keys:
        if match := re.compile(rf"^[^#\n]*?(?<![\w-])({re.escape(key)})[\"']?\s*[=.\]]", re.M).search(text, offset):
            offset = text.rfind("\n", 0, match.start(1)) + 1
    return f"{path}:{text.count(chr(10), 0, offset) + 1}"


def _holds_tables(info: msgspec.inspect.Type) -> bool:
    inner = info.value_type if isinstance(info, msgspec.inspect.DictType) else info
    options = inner.types if isinstance(inner, msgspec.inspect.UnionType) else (inner,)
    return all(isinstance(one, msgspec.inspect.StructType) for one in options)


def _wanted(value: Any, info: msgspec.inspect.Type) -> str:
    """For text that is not one of a key's choices, where msgspec names none of them."""
    options = info.types if isinstance(info, msgspec.inspect.UnionType) else (info,)
    choices = [str(word) for one in options if isinstance(one, msgspec.inspect.LiteralType) for word in one.values]
    if not isinstance(value, str) or not choices:
        return ""
    return "write a number without quotes" if value.isdigit() else suggest(value, choices)


def _mistakes(value: Any, info: msgspec.inspect.Type, keys: tuple[str, ...]) -> list[tuple[tuple[str, ...], str]]:
    """Every unknown key and wrong value under `keys`. msgspec alone stops at the first, and names no table."""
    where = f"[{'.'.join(keys)}]" if keys else "the file"
    if not isinstance(value, dict):
        return [(keys, f"'{keys[-1]}' must be a table; write it as {where}")]
    if isinstance(info, msgspec.inspect.DictType):
        return [found for key, item in value.items() for found in _mistakes(item, info.value_type, (*keys, key))]
    if isinstance(info, msgspec.inspect.UnionType):
        kinds = {str(one.tag): one for one in info.types if isinstance(one, msgspec.inspect.StructType)}
        if (kind := str(value.get("kind", ""))) not in kinds:
            problem = f"'kind' in {where} cannot be '{kind}'" if kind else f"{where} lacks 'kind'"
            return [((*keys, "kind"), f"{problem}; {suggest(kind, kinds)}")]
        return _mistakes({key: item for key, item in value.items() if key != "kind"}, kinds[kind], keys)
    assert isinstance(info, msgspec.inspect.StructType)
    known = {field.name: field for field in info.fields}
    types = {field.name: field.type for field in msgspec.structs.fields(info.cls)}
    found = [(keys, f"{where} lacks '{name}'") for name, field in known.items() if field.required and name not in value]
    for key, item in value.items():
        if key not in known:
            dotted = isinstance(item, dict) and len(keys) == 2
            hint = f'quote a name with dots: [{keys[0]}."{keys[1]}.{key}"]' if dotted else suggest(key, known)
            found.append(((*keys, key), f"unknown key '{key}' in {where}; {hint}"))
        elif _holds_tables(known[key].type):
            found += _mistakes(item, known[key].type, (*keys, key))
        else:
            try:
                msgspec.convert(item, types[key])
            except msgspec.ValidationError as error:
                cause = _wanted(item, known[key].type) or str(error).replace(" | null", "")
                found.append(((*keys, key), f"'{key}' in {where} cannot be {item!r}: {cause}"))
    return found


def parse(path: Path, text: str) -> dict[str, Any]:
    """The table in a configuration file's text. Raises StokerError with every mistake in it."""
    import tomllib

    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        hint = unseen(text.split("\n")[int(place[1]) - 1]) if place else ""
        raise StokerError(
            f"{path}: invalid TOML: {error}", hint or "quote text values, and names with '*' or '.'"
        ) from None
    if mistakes := _mistakes(table, msgspec.inspect.type_info(Settings), ()):
        raise StokerError("\n".join(f"{_place(path, text, keys)}: {message}" for keys, message in mistakes))
    return table


def _merge(weak: dict[str, Any], strong: dict[str, Any]) -> dict[str, Any]:
    both = {key: _merge(weak[key], value) for key, value in strong.items() if isinstance(weak.get(key), dict)}
    return weak | strong | both


def load(repository: Path | None, explicit: Path | None) -> Settings:
    """The user's file, then the repository's, then the one named: later keys win."""
    users_file = Path(platformdirs.user_config_dir("stoker"), FILE_NAME)
    found = filter(os.path.isfile, [users_file, *([repository / FILE_NAME] if repository else [])])
    named = [explicit] if explicit else []
    texts = {path: read_text(path) for path in [*found, *named]}
    tables = {path: parse(path, text) for path, text in texts.items()}
    if repository and (path := repository / FILE_NAME) in tables and path != users_file:
        is_named = explicit is not None and explicit.samefile(path)
        if not is_named and (keys := trust.guarded_keys(tables[path])) and not trust.is_trusted(path, texts[path]):
            raise StokerError(
                f"{_place(path, texts[path], keys[0])}: this file sets {trust.listing(keys)}, "
                "which can run commands on this machine or lift its guards",
                "read the file, and accept it as it now is with 'stoker trust'",
            )
    table: dict[str, Any] = reduce(_merge, tables.values(), {})

    def where(label: str, key: str) -> str:
        path = next(path for path in reversed(tables) if key in tables[path].get("runners", {}).get(label, {}))
        return _place(path, texts[path], ("runners", label, key))

    settings = msgspec.convert(table, Settings) if table else Settings()
    for label, entry in settings.runners.items():
        if entry.pool != "local" and entry.pool not in settings.pools:
            hint = suggest(entry.pool, settings.pools) or f"add [pools.{entry.pool}]"
            raise StokerError(f"{where(label, 'pool')}: runner '{label}' names the unknown pool '{entry.pool}'", hint)
        if any(os.path.normpath(Path.home() / os.path.expanduser(name)) == str(Path.home()) for name in entry.keep):
            message = f"{where(label, 'keep')}: 'keep' names the whole home folder"
            raise StokerError(message, "name the folders that the job needs")
    return settings
