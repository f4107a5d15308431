"""Turns the lines of a log into the text that rules are tried on."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from stoker.wording import strip_escapes

MAX_LINES = 3000
_MAX_LENGTH = 600
_PREFIX = re.compile(
    r"(\d{4}-\d\d-\d\dT[\d:.]+Z "  # a time
    r"|\[(rank|default)\d+\]: ?"  # torchrun
    r"|\[\d+,\d+\]<std(out|err)>: ?"  # mpirun
    r"|\(\w+ pid=\d+\) "  # Ray and vLLM
    r"|#\d+ \d+\.\d+ "  # docker build
    r"|\d+: )+"  # ctest and srun
)


class Line(NamedTuple):
    number: int
    text: str


def _clean(text: str) -> str:
    """Return what a terminal would show of a line, without what launchers put before it."""
    text = text.rstrip().rpartition("\r")[2]
    if len(text) > _MAX_LENGTH:  # a tool names its error at the start of a line or at the end
        text = f"{text[: _MAX_LENGTH * 2 // 3]} ... {text[-_MAX_LENGTH // 3 :]}"
    text = strip_escapes(text).rstrip()
    prefix = _PREFIX.match(text)
    return text[prefix.end() :] if prefix else text


def clean_lines(texts: Sequence[str], first_number: int = 1) -> list[Line]:
    """Return the last lines that hold any text."""
    start = max(0, len(texts) - MAX_LINES)
    lines = (Line(number, _clean(text)) for number, text in enumerate(texts[start:], first_number + start))
    return [line for line in lines if line.text]
