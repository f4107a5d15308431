"""Reads a job's `env` from the message that GitHub's service sent the runner, as the runner's log shows it.

The log has the message as indented JSON, with every secret masked. Each line of a secret is masked on its own, so a key
file hides all braces. The structure is therefore read from the indentation alone.
"""

import json
import re
from collections import deque
from collections.abc import Collection
from contextlib import suppress

from stoker.expressions import syntax
from stoker.expressions.evaluator import ExpressionScope, NotYetKnown, Pending, evaluate
from stoker.expressions.values import ExpressionError, Value, to_text

_LINE = re.compile(r'^( +)(?:"([^"\n]*)": )?(.*?),?$', re.M)
_UNKNOWN = Pending("a secret")


def _scalar(text: str) -> Value:
    if "***" not in text:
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


def _context_value(data: Value) -> Value:
    """Convert a part of a context from the runner's notation to plain JSON."""
    if not isinstance(data, dict):
        return data
    if "a" in data:
        return list(map(_context_value, data["a"]))
    return {str(pair.get("k")): _context_value(pair.get("v")) for pair in data.get("d", ())}


def _token_value(token: Value, scope: ExpressionScope) -> Value:
    """Evaluate a part of the workflow, given in the runner's notation."""
    if not isinstance(token, dict):
        return token
    if "expr" in token:
        with suppress(ExpressionError, NotYetKnown):
            if isinstance(token["expr"], str):
                return evaluate(syntax.parse(token["expr"]), scope)
        return _UNKNOWN
    if "map" in token:
        pairs = ((_token_value(pair.get(part), scope) for part in ("key", "value")) for pair in token["map"])
        return {str(key): value for key, value in pairs}
    return next((token[kind] for kind in ("lit", "num", "bool") if kind in token), None)


def _mapping(value: Value) -> dict[str, Value]:
    return value if isinstance(value, dict) else {}


def job_variables(message: str, names: Collection[str]) -> dict[str, str | None]:
    """Return those of these variables that the workflow, the job or its container sets.

    A value is None if it depends on a secret, or looks like one.
    """
    lines = deque(_LINE.findall(message))
    job = _read_block(lines) if lines else {}
    contexts = {name: _context_value(data) for name, data in _mapping(job.get("contextData")).items()}
    scope = ExpressionScope(contexts | {"secrets": _UNKNOWN})
    container = _token_value(job.get("jobContainer"), scope)
    # Under `container.env`, an empty value asks for the runner's.
    env = {name: value for name, value in _mapping(_mapping(container).get("env")).items() if value not in ("", None)}
    levels = job.get("environmentVariables")
    for level in levels if isinstance(levels, list) else ():
        env |= _mapping(_token_value(level, scope))
    return {name: None if env[name] == _UNKNOWN else to_text(env[name]) for name in names if name in env}
