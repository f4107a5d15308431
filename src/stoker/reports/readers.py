"""Reads one file, of whichever format its content shows."""

import io
import zlib
from collections.abc import Callable
from functools import partial
from typing import IO

import msgspec

from stoker.reports import detection
from stoker.reports.formats import junit
from stoker.reports.formats.sink import MAX_NAME, MAX_RESULTS, MAX_SAMPLES, BadReportError, Mask, Sink, TooLargeError
from stoker.results.model import Report

MAX_SIZE = 1024**3


def digest_of(size: int, crc: int) -> str:
    return f"{size}-{crc:08x}"


def digest(file: IO[bytes]) -> str:
    """Looks no further than a report may go."""
    file.seek(0)
    size = crc = 0
    while size <= MAX_SIZE and (chunk := file.read(1024 * 1024)):
        size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return digest_of(size, crc)


def _read_text(file: IO[bytes], layout: str, sink: Sink) -> None:
    from stoker.reports.formats import documents, llama, rows

    whole = {
        "pytest-json-report": documents.read_pytest,
        "pytest-benchmark": documents.read_pytest_benchmark,
        "google-benchmark": documents.read_google_benchmark,
    }
    tables = {"json-lines": rows.json_lines, "json-array": rows.json_array, "csv": rows.table, "sql": rows.sql}
    readers: dict[str, Callable[[IO[str], Sink], None]] = {
        **whole,
        **{name: partial(rows.read, source) for name, source in tables.items()},
        "console": llama.read_console,
    }
    sink.report.format = layout if layout in whole else ""
    text = io.TextIOWrapper(file, "utf-8-sig", errors="replace")
    try:
        readers[layout](text, sink)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise BadReportError(f"an entry is not as {layout} writes it: {error}") from None
    finally:
        text.detach()


def read(file: IO[bytes], name: str, mask: Mask | None = None, size: int = 0, known_digest: str = "") -> Report | None:
    """None if the file is no report. Bad content never raises: the report says what is wrong."""
    file.seek(0)
    if not (layout := detection.layout(file.read(detection.HEAD), name)):
        return None
    sink = Sink(report := Report(), mask)
    report.file = sink.clean(name, MAX_NAME)
    try:
        if (size or file.seek(0, io.SEEK_END)) > MAX_SIZE:
            raise BadReportError(f"it is larger than {MAX_SIZE >> 30} GiB")
        if layout == "empty":
            raise BadReportError("it is empty")
        report.digest = known_digest or digest(file)
        file.seek(0)
        if layout == "xml":
            junit.read(file, sink)
        else:
            _read_text(file, layout, sink)
    except BadReportError as error:
        sink.complain(str(error))
    except TooLargeError:
        sink.complain(f"it holds more than {MAX_RESULTS:,} results or {MAX_SAMPLES:,} benchmark values")
    sink.finish()
    report.digest = report.digest or f"unread:{report.file.rpartition('/')[2]}"
    return report if report.holds_tests or report.measurements or report.parts or report.problem else None


def warning(report: Report) -> str:
    """About a report that has a problem."""
    count = sum(len(one.tests) + len(one.measurements) for one in (report, *report.parts))
    kept = f"Its {count:,} readable result{'s are' if count > 1 else ' is'} kept" if count else "Nothing of it is kept"
    return f"The report {report.file} has a problem: {report.problem}. {kept}."
