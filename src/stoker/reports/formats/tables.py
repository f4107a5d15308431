"""Parses the reports that are tables (JSON Lines, a JSON array, CSV or SQL) into rows, for a row format's reader."""

import csv
import json
import re
from functools import partial
from itertools import chain
from typing import IO

from stoker.reports.builder import BadReportError, ReportBuilder, Rows
from stoker.reports.formats.registry import ROW_FORMATS, find_row_format, load_reader, parse_csv_header
from stoker.reports.formats.streams import JsonStream, is_decoded, read_lines

_INSERT = re.compile(r"INSERT INTO \w+ \(([^)]*)\) VALUES \((.*)\);")


def json_lines_rows(text: IO[str], builder: ReportBuilder) -> Rows:
    decode = json.JSONDecoder(strict=False).decode
    for count, raw in enumerate(read_lines(text), 1):
        line = raw.strip().removeprefix("\ufeff")  # files that were joined keep their byte order marks
        if line.startswith("{"):
            try:
                if is_decoded(line, count, builder):
                    yield f"line {count}", decode(line)
            except (ValueError, RecursionError):
                builder.add_problem(f"it is cut off or is not valid JSON at line {count}")
        elif line and builder.report.format not in ("", "llama-bench"):  # whose log is often mixed in
            builder.add_problem(f"line {count} is not a JSON object")


def json_array_rows(text: IO[str], builder: ReportBuilder) -> Rows:
    """Yield the items of an array, or of several that were appended to one file."""
    stream = JsonStream(text, builder)
    items = chain.from_iterable(stream.array() for _ in iter(stream.peek, ""))
    for count, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise BadReportError(f"item {count} is not a JSON object")
        yield f"item {count}", item


def _sql_rows(text: IO[str], builder: ReportBuilder) -> Rows:
    for count, line in enumerate(read_lines(text), 1):
        if (start := line.find("INSERT INTO ")) < 0 or not is_decoded(line[start:], count, builder):
            continue
        found = _INSERT.match(line, start)
        columns = found[1].split(", ") if found else []
        values = found[2][1:-1].split("', '") if found else []
        if found and len(columns) == len(values):
            yield f"line {count}", dict(zip(columns, values, strict=True), diagnostic=line[:start])
        else:
            builder.add_problem(f"it is cut off or broken at line {count}")


def _csv_rows(text: IO[str], builder: ReportBuilder) -> Rows:
    source = read_lines(text)
    header_line = 0
    for heading in source:
        header_line += 1
        if header := parse_csv_header(heading):
            break
    else:
        return
    builder.report.format, delimiter = header
    split = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    columns = [cell.strip().lower() for cell in next(split([heading]))]
    diagnostic = ""

    def strip_diagnostic(line: str) -> str:
        """Split off the text before the first quote.

        llama.cpp quotes every cell, and prints its diagnostics in front of rows and between them.
        """
        nonlocal diagnostic
        diagnostic, quote, rest = line.partition('"')
        return quote + rest

    reader = split(
        source if builder.report.format == "plain" or '"' not in heading else map(strip_diagnostic, source), strict=True
    )
    try:
        for cells in reader:
            location = f"line {header_line + reader.line_num}"
            if not any(map(str.strip, cells)) or [cell.strip().lower() for cell in cells] == columns:
                continue
            if not is_decoded("".join(cells), header_line + reader.line_num, builder):
                continue
            if len(cells) < len(columns) or any(cells[len(columns) :]):
                builder.add_problem(f"{location} has {len(cells)} cells, where the header has {len(columns)}")
            else:
                yield location, dict(zip(columns, cells, strict=False), diagnostic=diagnostic)
    except csv.Error as error:
        raise BadReportError(f"it is cut off or broken at line {header_line + reader.line_num}: {error}") from None


def _read_rows(rows: Rows, builder: ReportBuilder) -> None:
    """Find the row format from the first rows' columns, and pass the rows from there on to its reader."""
    report, remaining = builder.report, iter(rows)
    for count, (location, row) in enumerate(remaining):
        report.format = report.format or find_row_format(set(row)) or ""
        if report.format:
            reader = load_reader(ROW_FORMATS[report.format].reader)
            reader(chain([(location, row)], remaining), builder)
            return
        if count > 10:  # the columns by which the file was recognised belong to something nested
            return


def read_json_lines(text: IO[str], builder: ReportBuilder) -> None:
    _read_rows(json_lines_rows(text, builder), builder)


def read_json_array(text: IO[str], builder: ReportBuilder) -> None:
    _read_rows(json_array_rows(text, builder), builder)


def read_sql(text: IO[str], builder: ReportBuilder) -> None:
    _read_rows(_sql_rows(text, builder), builder)


def read_csv(text: IO[str], builder: ReportBuilder) -> None:
    _read_rows(_csv_rows(text, builder), builder)
