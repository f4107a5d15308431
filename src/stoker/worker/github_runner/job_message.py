"""Reads the message that GitHub's service sent the runner, as the runner's log shows it.

The log has the message as indented JSON, with every secret masked. Each line of a secret is masked on its own, so a key
file hides all braces. The structure is therefore read from the indentation alone.
"""

import json
import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from stoker.expressions import syntax
from stoker.expressions.evaluator import ExpressionScope, NotYetKnown, Pending, evaluate
from stoker.expressions.values import ExpressionError, Value, to_text

HIDDEN = "***"
_LINE = re.compile(r'^( +)(?:"([^"\n]*)": )?(.*?),?$', re.M)
_IN_LOG = re.compile(r"^\S.* Job message:\n.*\n((?: .*\n)*+)", re.M)
_UNKNOWN = Pending("a secret")


def _scalar(text: str) -> Value:
    if HIDDEN not in text:
        with suppress(ValueError):
            return json.loads(text)
    return _UNKNOWN


def _read_block(lines: deque[tuple[str, str, str]]) -> Value:
    """Take the lines of one object or list from the front. Each is its indentation, its key and the rest."""
    indentation, entries = lines[0][0], []
    while lines and lines[0][0] == indentation:
        _, key, rest = lines.popleft()
        if lines and len(lines[0][0]) > len(indentation):
            entries.append((key, _read_block(lines)))
            if lines:
                lines.popleft()  # the closing bracket
        else:
            entries.append((key, _scalar(rest)))
    return dict(entries) if entries[0][0] else [value for _, value in entries]


def _mapping(value: Value) -> dict[str, Value]:
    return value if isinstance(value, dict) else {}


def _sequence(value: Value) -> list[Value]:
    return value if isinstance(value, list) else []


def _mappings(value: Value) -> list[dict[str, Value]]:
    return list(map(_mapping, _sequence(value)))


def _context_value(data: Value) -> Value:
    """Convert a part of a context from the runner's notation to plain JSON."""
    if not isinstance(data, dict):
        return data
    if "a" in data:
        return list(map(_context_value, _sequence(data["a"])))
    return {str(pair.get("k")): _context_value(pair.get("v")) for pair in _mappings(data.get("d"))}


def _token_value(token: Value, scope: ExpressionScope) -> Value:
    """Evaluate a part of the workflow, given in the runner's notation."""
    if not isinstance(token, dict):
        return token
    if "expr" in token:
        with suppress(ExpressionError, NotYetKnown):
            if isinstance(token["expr"], str):
                return evaluate(syntax.parse(token["expr"]), scope)
        return _UNKNOWN
    if "seq" in token:
        return [_token_value(item, scope) for item in _sequence(token["seq"])]
    if "map" in token:
        pairs = ((_token_value(pair.get(part), scope) for part in ("key", "value")) for pair in _mappings(token["map"]))
        return {str(key): value for key, value in pairs}
    return next((token[kind] for kind in ("lit", "num", "bool") if kind in token), None)


def _known(value: Value) -> Value:
    """Replace whatever depends on a secret with HIDDEN."""
    if isinstance(value, dict):
        return {key: _known(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_known, value))
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:  # the runner has only floats
        return int(value)
    return HIDDEN if isinstance(value, Pending) else value


def _literal_text(token: Value) -> str:
    """Return a part of the workflow as text. Of an expression, that is the text around its `${{ }}`."""
    if not isinstance(token, dict):
        return to_text(_known(token))
    found = to_text(_known(token.get("lit") or token.get("expr")))
    template = re.match(r"format\('((?:[^']|'')*+)'", found) if "expr" in token else None
    return template[1].replace("''", "'").replace("{{", "{").replace("}}", "}") if template else found


class WrittenStep(NamedTuple):
    action: str
    """The repository of the step's action in lower case, or an empty string."""
    inputs: dict[str, str]
    """Those of a `run` step are `script` and `shell`."""


class JobMessage:
    """A job as GitHub's service sent it. Whatever the log lacks is empty."""

    def __init__(self, log: str) -> None:
        found = _IN_LOG.search(log)
        lines = deque(_LINE.findall(found[1] if found else ""))
        self._job = _mapping(_read_block(lines)) if lines else {}
        contexts = {name: _context_value(data) for name, data in _mapping(self._job.get("contextData")).items()}
        self._contexts = contexts
        self._scope = ExpressionScope(contexts | {"secrets": _UNKNOWN})
        self.steps = _mappings(_known(self._job.get("steps")))
        """In the runner's notation."""
        self.container = _known(_token_value(self._job.get("jobContainer"), self._scope))

    def text(self, key: str) -> str:
        """Return one of the message's own fields, such as `jobDisplayName`, unless it holds a secret."""
        value = self._job.get(key)
        return value if isinstance(value, str) else ""

    def context(self, name: str) -> dict[str, Value]:
        return _mapping(_known(self._contexts.get(name)))

    def system_variable(self, name: str) -> str:
        variable = _mapping(self._job.get("variables")).get(name)
        return to_text(_known(_mapping(variable).get("value")))

    @property
    def has_container(self) -> bool:
        return bool(self.container.get("image") if isinstance(self.container, dict) else self.container)

    def written_steps(self) -> Iterator[WrittenStep]:
        for step in self.steps:
            pairs = _mappings(_mapping(step.get("inputs")).get("map"))
            inputs = {_literal_text(pair.get("key")): _literal_text(pair.get("value")) for pair in pairs}
            yield WrittenStep(to_text(_mapping(step.get("reference")).get("name")).lower(), inputs)

    def variables(self, names: Collection[str]) -> dict[str, str | None]:
        """Return those of these variables that the workflow, the job or its container sets.

        A value is None if it depends on a secret, or looks like one.
        """
        container = _token_value(self._job.get("jobContainer"), self._scope)
        given = _mapping(_mapping(container).get("env"))
        # Under `container.env`, an empty value asks for the runner's.
        env = {name: value for name, value in given.items() if value not in ("", None)}
        for level in _sequence(self._job.get("environmentVariables")):
            env |= _mapping(_token_value(level, self._scope))
        return {name: None if env[name] == _UNKNOWN else to_text(env[name]) for name in names if name in env}
