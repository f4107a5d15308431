"""Tells which paths a call of a well-known program needs, and which it writes to."""

import re

from stoker.checks.obstacles.activities import Called
from stoker.workflow.shell_calls import SHELLS

_NEED_THEIR_FIRST_OPERAND = re.compile(rf"source|\.|cd|pushd|cat|ls|cp|mv|python[\d.]*|{SHELLS.pattern}")
_WRITE_EVERY_OPERAND = re.compile(r"(?:mkdir|touch|tee|virtualenv|python[\d.]* -m venv|uv venv) ")
_WRITE_THEIR_LAST_OPERAND = re.compile(r"(?:cp|mv|ln|install|git clone) ")


def _words(called: Called) -> list[str]:
    return [called.expand(word.text) for word in called.call.words]


def _operands(words: list[str]) -> list[str]:
    return [word for word in words[1:] if not word.startswith("-")]


def needed_paths(called: Called) -> list[str]:
    """Return the words of a call that make it fail if they name nothing. The first is the program."""
    words = _words(called)
    return words[:1] + (_operands(words)[:1] if _NEED_THEIR_FIRST_OPERAND.fullmatch(called.call.name) else [])


def written_paths(called: Called) -> list[str]:
    """Return the files that a call's output is redirected to, and the words that name what it creates or changes."""
    words = _words(called)
    redirected = [called.expand(word.text) for word in called.call.command.writes]
    line = " ".join([called.call.name, *words[1:]])
    if _WRITE_EVERY_OPERAND.match(line):
        return redirected + _operands(words)
    return redirected + (_operands(words)[1:][-1:] if _WRITE_THEIR_LAST_OPERAND.match(line) else [])
