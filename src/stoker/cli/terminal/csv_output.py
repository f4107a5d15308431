"""Prints CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from stoker.cli.terminal import output
from stoker.wording import one_line


def _cell(value: object) -> object:
    match value:
        case bool():
            return str(value).lower()
        case datetime():
            return value.isoformat()
        case tuple():
            return _cell(" ".join(value))
        case str():
            text = one_line(value)
            return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text  # it would be run as a formula
    return value


def print_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *([_cell(row[key]) for key in columns] for row in rows)])
    output.echo(text.getvalue().removesuffix("\n"))
