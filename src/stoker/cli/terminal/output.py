"""Prints text and JSON. Names and messages come from workflows, so control characters are removed from text."""

import errno
import os
import re
import select
from collections.abc import Sequence
from typing import TextIO

import click
import msgspec

from stoker.errors import MachineError, StokerError
from stoker.wording import strip_escapes

_MARKER = re.compile(rb"^##\[(?:endgroup\].*\n|(error|warning|notice|debug|group|command)\])", re.M)
_MARKER_TEXT = {None: b"", b"group": b"", b"command": b"> "}
MARKS = {
    "success": ("✓", "green"),
    "failure": ("✗", "red"),
    "cancelled": ("⊘", "yellow"),
    "skipped": ("-", "bright_black"),
    "in_progress": ("●", "cyan"),
    "queued": ("○", "bright_black"),
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def _replace_marker(match: re.Match[bytes]) -> bytes:
    kind = match[1]
    return _MARKER_TEXT[kind] if kind in _MARKER_TEXT else kind.title() + b": "


def format_log_lines(lines: bytes, prefix: bytes = b"") -> bytes:
    """Format stored log lines for a terminal: replace `##[...]` markers with words, and prefix each line."""
    if b"\r" in lines:  # the frames of a progress bar, which would overwrite the prefix
        lines = lines.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"##[" in lines:
        lines = _MARKER.sub(_replace_marker, lines)
    return prefix + lines[:-1].replace(b"\n", b"\n" + prefix) + b"\n" if prefix and lines else lines


def styled(text: str, color: str | None = None, bold: bool = False) -> str:
    return (
        strip_escapes(text)
        if os.environ.get("NO_COLOR")
        else click.style(strip_escapes(text), fg=color, bold=bold or None)
    )


def dim(text: str) -> str:
    return styled(text, "bright_black")


def mark(state: str) -> str:
    """Return the colored symbol for a status or conclusion."""
    return styled(*MARKS[state])


def echo(text: str | bytes = "", to_stderr: bool = False) -> None:
    """Print a line. A closed pipe or terminal is ignored, since it is no reason to stop the command."""
    try:
        click.echo(text, err=to_stderr)
    except OSError as error:
        if not to_stderr and error.errno not in (errno.EPIPE, errno.EIO):
            raise MachineError(f"cannot write the output: {error.strerror}") from None


def write_all(stream: TextIO, data: bytes) -> None:
    """Write all of `data`, even if another program has left the descriptor non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(stream.fileno(), rest) :]
        except BlockingIOError:
            select.select([], [stream], [])


def note(message: str, level: str = "note") -> None:
    """Print a note or a warning to standard error."""
    echo(f"{styled(f'{level}:', 'yellow', bold=True)} {strip_escapes(message)}", to_stderr=True)


def print_error(problem: StokerError) -> None:
    if problem.is_report:
        echo(strip_escapes(problem.message), to_stderr=True)
    else:
        echo(f"{styled('error:', 'red', bold=True)} {strip_escapes(problem.message)}", to_stderr=True)
    if problem.hint:
        echo(f"  hint: {strip_escapes(problem.hint)}", to_stderr=True)


def print_json(value: object) -> None:
    echo(msgspec.json.format(msgspec.json.encode(value)))


def print_json_error(problem: StokerError) -> None:
    print_json({"error": {"message": problem.message, "hint": problem.hint}})


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Format rows as aligned columns. Cells may be styled. The last cell of a row does not affect column widths."""
    columns = range(max(map(len, rows), default=0))
    widths = [max((len(click.unstyle(row[i])) for row in rows if i < len(row) - 1), default=0) for i in columns]
    padded = (
        (cell + " " * (width - len(click.unstyle(cell))) for cell, width in zip(row, widths, strict=False))
        for row in rows
    )
    return "\n".join((indent + "  ".join(cells)).rstrip() for cells in padded)
