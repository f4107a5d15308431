"""Text for people, and JSON for programs. Names and messages come from workflows, so control characters are removed."""

import errno
import os
import re
import select
from collections.abc import Sequence
from typing import TextIO

import click
import msgspec

from stoker.errors import MachineError, StokerError
from stoker.wording import duration as duration
from stoker.wording import one_line as one_line
from stoker.wording import plain as plain
from stoker.wording import size as size

_MARKER = re.compile(rb"^##\[(?:endgroup\].*\n|(error|warning|notice|debug|group|command)\])", re.M)
_WORDS = {None: b"", b"group": b"", b"command": b"> "}
MARKS = {
    "success": ("✓", "green"),
    "failure": ("✗", "red"),
    "cancelled": ("⊘", "yellow"),
    "skipped": ("-", "bright_black"),
    "in_progress": ("●", "cyan"),
    "queued": ("○", "bright_black"),
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def readable(lines: bytes, prefix: bytes = b"") -> bytes:
    """Stored log lines, with their markers as words and a prefix on each."""
    if b"##[" in lines:
        lines = _MARKER.sub(lambda match: _WORDS[match[1]] if match[1] in _WORDS else match[1].title() + b": ", lines)
    return prefix + lines[:-1].replace(b"\n", b"\n" + prefix) + b"\n" if prefix and lines else lines


def styled(text: str, color: str | None = None, bold: bool = False) -> str:
    return plain(text) if os.environ.get("NO_COLOR") else click.style(plain(text), fg=color, bold=bold or None)


def faint(text: str) -> str:
    return styled(text, "bright_black")


def mark(state: str) -> str:
    return styled(*MARKS[state])


def say(text: str | bytes = "", aside: bool = False) -> None:
    """With `aside`, to standard error. A reader that has gone is no reason to stop."""
    try:
        click.echo(text, err=aside)
    except OSError as error:
        if not aside and error.errno not in (errno.EPIPE, errno.EIO):
            raise MachineError(f"cannot write the output: {error.strerror}") from None


def write_all(stream: TextIO, data: bytes) -> None:
    """Also to a descriptor that another program left non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(stream.fileno(), rest) :]
        except BlockingIOError:
            select.select([], [stream], [])


def note(message: str, level: str = "note") -> None:
    say(f"{styled(f'{level}:', 'yellow', bold=True)} {plain(message)}", aside=True)


def error(problem: StokerError) -> None:
    if problem.is_report:
        say(plain(problem.message), aside=True)
    else:
        say(f"{styled('error:', 'red', bold=True)} {plain(problem.message)}", aside=True)
    if problem.hint:
        say(f"  hint: {plain(problem.hint)}", aside=True)


def document(value: object) -> None:
    say(msgspec.json.format(msgspec.json.encode(value)))


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Cells may be styled. The last of a row is not padded, and sets no width."""
    columns = range(max(map(len, rows), default=0))
    widths = [max((len(click.unstyle(row[i])) for row in rows if i < len(row) - 1), default=0) for i in columns]
    padded = (
        (cell + " " * (width - len(click.unstyle(cell))) for cell, width in zip(row, widths, strict=False))
        for row in rows
    )
    return "\n".join((indent + "  ".join(cells)).rstrip() for cells in padded)
