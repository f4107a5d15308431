"""The reports that are tables: JSON Lines, a JSON array, CSV or SQL. The first row's columns tell the format."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from stoker.reports import detection
from stoker.reports.formats import llama
from stoker.reports.formats.plain import Plain
from stoker.reports.formats.sink import BadReportError, Sink
from stoker.reports.formats.streams import JsonStream, lines

Rows = Iterator[tuple[str, dict[str, Any]]]
"""Each with its place in the file."""

_INSERT = re.compile(r"INSERT INTO \w+ \(([^)]*)\) VALUES \((.*)\);")
_MAX_LLAMA_ROWS = 10_000


def json_lines(text: IO[str], sink: Sink) -> Rows:
    for count, line in enumerate(lines(text), 1):
        if line.lstrip().startswith("{"):
            try:
                yield f"line {count}", json.loads(line)
            except (ValueError, RecursionError):
                sink.complain(f"it is cut off or is not valid JSON at line {count}")
        elif line.strip() and sink.report.format not in ("", "llama-bench"):  # whose log is often mixed in
            sink.complain(f"line {count} is not a JSON object")


def json_array(text: IO[str], sink: Sink) -> Rows:
    for count, item in enumerate(JsonStream(text).items(), 1):
        if not isinstance(item, dict):
            raise BadReportError(f"item {count} is not a JSON object")
        yield f"item {count}", item


def sql(text: IO[str], sink: Sink) -> Rows:
    for count, line in enumerate(lines(text), 1):
        if (start := line.find("INSERT INTO ")) < 0:
            continue
        found = _INSERT.match(line, start)
        columns = found[1].split(", ") if found else []
        values = found[2][1:-1].split("', '") if found else []
        if found and len(columns) == len(values):
            yield f"line {count}", dict(zip(columns, values, strict=True), diagnostic=line[:start])
        else:
            sink.complain(f"it is cut off or broken at line {count}")


def table(text: IO[str], sink: Sink) -> Rows:
    source = lines(text)
    headers = ((count, line, found) for count, line in enumerate(source, 1) if (found := detection.csv_header(line)))
    if not (header := next(headers, None)):
        return
    above, heading, (sink.report.format, delimiter) = header
    split = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    columns = [cell.strip().lower() for cell in next(split([heading]))]
    diagnostic = ""

    def quoted(line: str) -> str:
        """llama.cpp quotes every cell, and prints its diagnostics in front of rows and between them."""
        nonlocal diagnostic
        diagnostic, quote, rest = line.partition('"')
        return quote + rest

    reader = split(source if sink.report.format == "plain" or '"' not in heading else map(quoted, source), strict=True)
    try:
        for cells in reader:
            place = f"line {above + reader.line_num}"
            if not any(map(str.strip, cells)) or [cell.strip().lower() for cell in cells] == columns:
                continue
            if len(cells) < len(columns) or any(cells[len(columns) :]):
                sink.complain(f"{place} has {len(cells)} cells, where the header has {len(columns)}")
            else:
                yield place, dict(zip(columns, cells, strict=False), diagnostic=diagnostic)
    except csv.Error as error:
        raise BadReportError(f"it is cut off or broken at line {above + reader.line_num}: {error}") from None


def _add(add: Callable[[dict[str, Any]], None], place: str, row: dict[str, Any], sink: Sink) -> None:
    """A bad row costs only itself."""
    try:
        add(row)
    except KeyError as error:
        sink.complain(f"{place} has no {error}")
    except BadReportError as error:
        sink.complain(f"{place}: {error}")


def read(source: Callable[[IO[str], Sink], Rows], text: IO[str], sink: Sink) -> None:
    report, plain = sink.report, Plain(sink)
    adders: dict[str, Callable[[dict[str, Any]], None]] = {
        "hrx": partial(llama.add_hrx, sink=sink),
        "test-backend-ops": partial(llama.add_operation, sink=sink),
        "plain": plain.add,
    }
    held: list[tuple[str, dict[str, Any]]] = []
    try:
        for count, (place, row) in enumerate(source(text, sink)):
            report.format = report.format or detection.row_format(set(row)) or ""
            if report.format in adders:
                _add(adders[report.format], place, row, sink)
            elif report.format and len(held) < _MAX_LLAMA_ROWS:
                held.append((place, row))
            elif report.format:
                raise BadReportError(f"it has more than {_MAX_LLAMA_ROWS:,} rows")
            elif count > 10:  # the columns that were seen belong to something nested
                break
    finally:
        plain.finish()
        add = partial(llama.add_llama_bench, sink=sink, varied=llama.varied_settings(row for _, row in held))
        for place, row in held:
            _add(add, place, row, sink)
