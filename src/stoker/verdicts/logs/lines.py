"""Turns the lines of a log into the text that rules are tried on."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from stoker.wording import strip_escapes

MAX_LINES = 3000
_MAX_LENGTH = 600
_MAX_SOURCE_LINES = 16
_PREFIX = re.compile(
    r"(\d{4}-\d\d-\d\dT[\d:.]+Z "  # a time
    r"|\[(rank|default)\d+\]: ?"  # torchrun
    r"|\[\d+,\d+\]<std(out|err)>: ?"  # mpirun
    r"|\(\w+ pid=\d+\) "  # Ray and vLLM
    r"|#\d+ \d+\.\d+ "  # docker build
    r"|\d+: )+"  # ctest and srun
)
_TEST_STARTED = re.compile(r"\[ RUN +\] |\s+Start +\d+: |=== RUN ")
_TEST_PASSED = re.compile(r"\[ +(OK|SKIPPED) +\] |\s*\d+/\d+ Test +#\d+: .* Passed |--- PASS: ")
FAILED_TEST = re.compile(r"FAIL: |\[ +FAILED +\]|\s*--- FAIL|\s*\d+/\d+ Test +#\d+: .*\*\*\*|AssertionError")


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


def without_passed_tests(lines: Sequence[Line]) -> list[Line]:
    """Leave out what the passing tests of GoogleTest, CTest and Go printed, which may be errors that they provoke."""
    kept: list[Line] = []
    start = None
    for line in lines:
        if _TEST_PASSED.match(line.text):
            del kept[len(kept) if start is None else start :]
            start = None
            continue
        if _TEST_STARTED.match(line.text):
            start = len(kept)
        elif FAILED_TEST.match(line.text):
            start = None
        kept.append(line)
    return kept


def without_later_steps(lines: list[Line]) -> list[Line]:
    """A composite action's steps share one log, in which others may follow the one that failed."""
    last_error = max((index for index, line in enumerate(lines) if line.text.startswith("##[error]")), default=None)
    if last_error is not None and any(line.text.startswith("##[command]") for line in lines[last_error:]):
        return lines[: last_error + 1]
    return lines


def with_its_message(text: str, following: Sequence[Line]) -> str:
    """Complete a line that ends in a colon with the next one or, if source code follows, with the line after that."""
    texts = [line.text.strip() for line in following[:_MAX_SOURCE_LINES] if not line.text.startswith("##[")]
    if not text.endswith(":") or not texts:
        return text
    after_caret = (message for caret, message in pairwise(texts) if caret == "^")
    return f"{text} {next(after_caret, texts[0]).removeprefix('E ')}"


def clean_lines(texts: Sequence[str], first_number: int = 1) -> list[Line]:
    """Return the last lines that hold any text."""
    start = max(0, len(texts) - MAX_LINES)
    lines = (Line(number, _clean(text)) for number, text in enumerate(texts[start:], first_number + start))
    return [line for line in lines if line.text]
