"""Finds, validates and merges the configuration files, and locates Stoker's home directory."""

import os
import re
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec
import platformdirs
from msgspec.structs import replace

from stoker.config import trust
from stoker.config.alerts import AlertConfig
from stoker.config.log_rules import LogRuleConfig, find_pattern_error
from stoker.config.sandbox import SandboxConfig
from stoker.config.settings import RunnerConfig, Settings, kept_folder
from stoker.errors import StokerError, invisible_character_hint, suggest
from stoker.files import read_text

FILE_NAME = "stoker.toml"
KEY_VARIABLE = "STOKER_KEY_FILE"
"""Names the file with the key to the stored secrets."""


def home() -> Path:
    """Return Stoker's home directory, without creating it."""
    return Path(os.environ.get("STOKER_HOME") or platformdirs.user_data_dir("stoker")).expanduser().resolve()


def user_file() -> Path:
    return Path(platformdirs.user_config_dir("stoker"), FILE_NAME)


def _locate_key(path: Path, text: str, keys: tuple[str, ...]) -> str:
    """Return `file:line` for the place where the last of `keys` is written."""
    offset = 0
    for key in keys:
        if match := re.compile(rf"^[^#\n]*?(?<![\w-])({re.escape(key)})[\"']?\s*[=.\]]", re.M).search(text, offset):
            offset = text.rfind("\n", 0, match.start(1)) + 1
    return f"{path}:{text.count(chr(10), 0, offset) + 1}"


def _holds_tables(info: msgspec.inspect.Type) -> bool:
    """Return whether a setting is a table, or a table of tables."""
    inner = info.value_type if isinstance(info, msgspec.inspect.DictType) else info
    options = inner.types if isinstance(inner, msgspec.inspect.UnionType) else (inner,)
    return all(isinstance(option, msgspec.inspect.StructType) for option in options)


def _choices_hint(value: Any, info: msgspec.inspect.Type) -> str:
    """Return a hint for a string that is not one of a key's choices, since msgspec's error does not list them."""
    if isinstance(info, msgspec.inspect.VarTupleType) and isinstance(info.item_type, msgspec.inspect.LiteralType):
        unknown = [item for item in value if item not in info.item_type.values] if isinstance(value, list) else []
        return _choices_hint(unknown[0], info.item_type) if unknown else ""
    options = info.types if isinstance(info, msgspec.inspect.UnionType) else (info,)
    literals = [option for option in options if isinstance(option, msgspec.inspect.LiteralType)]
    choices = [str(word) for literal in literals for word in literal.values]
    if not isinstance(value, str) or not choices:
        return ""
    if any(isinstance(option, msgspec.inspect.BoolType) for option in options):
        return f"write true or false without quotes, or {' or '.join(map(repr, choices))}"
    return "write a number without quotes" if value.isdigit() else suggest(value, choices)


def _find_env_errors(env: Any, keys: tuple[str, ...]) -> list[tuple[tuple[str, ...], str]]:
    """Return the errors in a runner entry's `env`. They show no value, since it may be a credential."""
    where = f"'env' in [{'.'.join(keys[:-1])}]"
    if not isinstance(env, dict):
        return [(keys, f'{where} must be a table; write it as env = {{ NAME = "value" }}')]
    found = []
    for name, value in env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            problem = f"{name!r} cannot name a variable; use letters, digits and '_', and no digit first"
        elif not isinstance(value, str):
            problem = f"the value of {name} must be text; put it in quotes"
        elif "\0" in value:
            problem = f"the value of {name} holds a null character"
        else:
            continue
        found.append(((*keys, name), f"{where}: {problem}"))
    return found


def _find_alert_errors(tables: Any) -> list[tuple[tuple[str, ...], str]]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        return [(("alerts",), "'alerts' must be a list of tables; write each as [[alerts]]")]
    found: list[tuple[tuple[str, ...], str]] = []
    for table in tables:
        if "/" in str(table.get("url_env")):  # the value is not shown, since a webhook's URL is a secret
            found.append((("alerts", "url_env"), "'url_env' in [[alerts]] must name the variable that holds the URL"))
        else:
            errors = _find_errors(table, msgspec.inspect.type_info(AlertConfig), ("alerts",))
            found += [(keys, message.replace("[alerts]", "[[alerts]]")) for keys, message in errors]
    return found


def _find_errors(value: Any, info: msgspec.inspect.Type, keys: tuple[str, ...]) -> list[tuple[tuple[str, ...], str]]:
    """Return every unknown key and wrong value under `keys`, as pairs of a key path and a message.

    msgspec alone stops at the first error, and does not name the table.
    """
    where = f"[{'.'.join(keys)}]" if keys else "the file"
    if not isinstance(value, dict):
        form = f"[{keys[0]}.NAME]" if len(keys) == 1 and isinstance(info, msgspec.inspect.DictType) else where
        return [(keys, f"'{keys[-1]}' must be a table; write it as {form}")]
    if isinstance(info, msgspec.inspect.DictType):
        return [found for key, item in value.items() for found in _find_errors(item, info.value_type, (*keys, key))]
    if isinstance(info, msgspec.inspect.UnionType):
        kinds = {str(option.tag): option for option in info.types if isinstance(option, msgspec.inspect.StructType)}
        if (kind := str(value.get("kind", ""))) not in kinds:
            problem = f"'kind' in {where} cannot be '{kind}'" if kind else f"{where} lacks 'kind'"
            return [((*keys, "kind"), f"{problem}; {suggest(kind, kinds)}")]
        return _find_errors({key: item for key, item in value.items() if key != "kind"}, kinds[kind], keys)
    assert isinstance(info, msgspec.inspect.StructType)
    known = {field.name: field for field in info.fields}
    types = {field.name: field.type for field in msgspec.structs.fields(info.cls)}
    found = [(keys, f"{where} lacks '{name}'") for name, field in known.items() if field.required and name not in value]
    for key, item in value.items():
        if key not in known:
            dotted = isinstance(item, dict) and len(keys) == 2
            hint = f'quote a name with dots: [{keys[0]}."{keys[1]}.{key}"]' if dotted else suggest(key, known)
            found.append(((*keys, key), f"unknown key '{key}' in {where}; {hint}"))
        elif info.cls is RunnerConfig and key == "env":
            found += _find_env_errors(item, (*keys, key))
        elif info.cls is LogRuleConfig and key == "pattern" and isinstance(item, str):
            if problem := find_pattern_error(item):
                found.append(((*keys, key), f"'pattern' in {where} {problem}"))
        elif info.cls is Settings and key == "alerts":
            found += _find_alert_errors(item)
        elif _holds_tables(known[key].type):
            found += _find_errors(item, known[key].type, (*keys, key))
        else:
            try:
                msgspec.convert(item, types[key])
            except msgspec.ValidationError as error:
                cause = _choices_hint(item, known[key].type) or str(error).replace(" | null", "")
                if info.cls is SandboxConfig:
                    cause = "list files or folders that start with '/' or '~/'"
                found.append(((*keys, key), f"'{key}' in {where} cannot be {item!r}: {cause}"))
    return found


def parse(path: Path, text: str) -> dict[str, Any]:
    """Parse and validate the text of a configuration file. Raise one StokerError that lists every error in it."""
    import tomllib

    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        hint = invisible_character_hint(text.split("\n")[int(place[1]) - 1]) if place else ""
        raise StokerError(
            f"{path}: invalid TOML: {error}", hint or "quote text values, and names with '*' or '.'"
        ) from None
    if errors := _find_errors(table, msgspec.inspect.type_info(Settings), ()):
        raise StokerError("\n".join(f"{_locate_key(path, text, keys)}: {message}" for keys, message in errors))
    return table


def _merge(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    nested = {key: _merge(base[key], value) for key, value in override.items() if isinstance(base.get(key), dict)}
    return base | override | nested


def _require_trust(path: Path, text: str, table: dict[str, Any]) -> None:
    """Raise if a repository's file sets keys that need trust, and the user has not accepted it."""
    keys = trust.keys_needing_trust(table)
    if keys and not trust.is_trusted(path, text):
        raise StokerError(
            f"{_locate_key(path, text, keys[0])}: this file sets {trust.format_keys(keys)}, "
            "which can run commands on this machine or turn off its safeguards",
            "read the file, then accept its current contents with 'stoker trust'",
        )


def _is_workspace_glob(pattern: str) -> bool:
    """Return whether a glob names files below the folder where it starts, with `**` only for whole folders."""
    parts = Path(pattern).parts
    if not parts or parts[0] == "~" or os.path.isabs(pattern) or ".." in parts or "\0" in pattern:
        return False
    return "**" not in parts[-1] and all(part == "**" or "**" not in part for part in parts)


def load(repository: Path | None, explicit: Path | None) -> Settings:
    """Load the user's file, then the repository's, then the `explicit` one. Keys in later files win."""
    repository_file = repository / FILE_NAME if repository else None
    paths = [path for path in (user_file(), repository_file) if path and os.path.isfile(path)]
    if explicit:
        paths.append(explicit)
    texts = {path: read_text(path) for path in paths}
    tables = {path: parse(path, text) for path, text in texts.items()}
    if repository_file and repository_file in tables and repository_file != user_file():
        is_explicit = explicit is not None and explicit.samefile(repository_file)
        if not is_explicit:
            _require_trust(repository_file, texts[repository_file], tables[repository_file])
    table: dict[str, Any] = reduce(_merge, tables.values(), {})

    def locate(label: str, key: str) -> str:
        path = next(path for path in reversed(tables) if key in tables[path].get("runners", {}).get(label, {}))
        return _locate_key(path, texts[path], ("runners", label, key))

    if table.get("github", {}).get("webhook_secret_file"):  # the App's webhook takes the place of polling
        table["repos"] = {name: {"poll": 0} | entry for name, entry in table.get("repos", {}).items()}
    settings = msgspec.convert(table, Settings) if table else Settings()
    for label, entry in settings.runners.items():
        for pool in entry.pools:
            if pool != "local" and pool not in settings.pools:
                hint = f"add [pools.{pool}], or name another pool; {suggest(pool, ['local', *settings.pools])}"
                raise StokerError(f"{locate(label, 'pool')}: runner '{label}' names the unknown pool '{pool}'", hint)
        if any(kept_folder(name) == Path.home() for name in entry.keep):
            message = f"{locate(label, 'keep')}: 'keep' names the whole home folder"
            raise StokerError(message, "name the folders that the job needs")
        for pattern in entry.reports:
            if not _is_workspace_glob(pattern.removeprefix("!")):
                message = f"{locate(label, 'reports')}: 'reports' cannot hold {pattern!r}"
                raise StokerError(message, 'name files inside the workspace, such as "out/**/*.xml"')
    if explicit and explicit.is_file():
        return replace(settings, sandbox=SandboxConfig((*settings.sandbox.hide, str(explicit.resolve()))))
    return settings
