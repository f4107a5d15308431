"""Parses the values that users give in flags and files: NAME=VALUE pairs, secrets and JSON."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from stoker.errors import StokerError
from stoker.expressions.json_text import parse_standard
from stoker.expressions.values import ExpressionError, Value
from stoker.files import read_text

MAX_SECRET = 48 * 1024

_SECRET_NAME = re.compile(r"[A-Za-z_][\w-]*", re.ASCII)
_BLANK = re.compile(r"(?:\s++|#.*+)*+")
_ENTRY = re.compile(
    rf"""(?:export[ \t]+)?(?P<name>{_SECRET_NAME.pattern})[ \t]*=[ \t]*+
    (?: "(?P<double>(?:[^"\\]|\\[\s\S])*+)" | '(?P<single>[^']*+)'
      | (?!["'])(?P<bare>(?>(?:[^\s]|[ \t]++(?![\#\n]|\Z))*)) )
    [ \t]*(?:\#.*)?$""",
    re.X | re.M | re.ASCII,
)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "$": "$"}


def parse_pairs(flag: str, given: Iterable[str]) -> list[tuple[str, str]]:
    found = []
    for text in given:
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise StokerError(f"{flag} takes NAME=VALUE, not '{text}'", f"write {flag} {name or 'NAME'}=VALUE")
        found.append((name, value))
    return found


def parse_json_object(text: str, origin: str) -> dict[str, Value]:
    """Parse a JSON object. `origin` names the flag or file in error messages."""
    if not text.strip():
        raise StokerError(f"{origin}: was given an empty string", "give one JSON object")
    try:
        value = parse_standard(text)
    except ExpressionError as error:
        raise StokerError(f"{origin}: {error.message}", "give one JSON object") from None
    if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
        raise StokerError(f"{origin} holds half of a surrogate pair, which is no character", "remove that \\u escape")
    if not isinstance(value, dict):
        raise StokerError(f"{origin} holds no JSON object", "give one, such as {}")
    return value


def _parse_secrets_file(path: Path) -> dict[str, str]:
    """Parse a file in .env format. An error never quotes the line, which may hold a secret."""
    text = read_text(path)
    found, position = {}, 0
    while (blank := _BLANK.match(text, position)) and blank.end() < len(text):
        if not (entry := _ENTRY.match(text, blank.end())):
            line = text.count("\n", 0, blank.end()) + 1
            raise StokerError(f"{path}:{line}: this is not NAME=VALUE", "put a value of several lines in quotes")
        double = re.sub(r"\\(.)", lambda match: _ESCAPED.get(match[1], match[0]), entry["double"] or "")
        found[entry["name"].upper()], position = double or entry["single"] or entry["bare"] or "", entry.end()
    return found


def read_secrets(flags: Iterable[str], files: Iterable[Path]) -> dict[str, str]:
    """Return the secrets from --secret and --secrets-file, by upper-case name. A flag overrides a file."""
    found = {name: value for path in files for name, value in _parse_secrets_file(path).items()}
    for text in flags:
        name, equals, value = text.partition("=")
        if not _SECRET_NAME.fullmatch(name):
            raise StokerError("--secret takes NAME or NAME=VALUE", "a name has letters, digits and underscores")
        if not equals and name not in os.environ:
            raise StokerError(f"--secret {name}: the variable {name} is not set", f"export it, or give {name}=VALUE")
        found[name.upper()] = value if equals else os.environ[name]
    for name, value in found.items():
        if len(value.encode()) > MAX_SECRET:
            raise StokerError(f"the secret {name} is larger than {MAX_SECRET >> 10} KiB", "keep it in a file")
    return found
