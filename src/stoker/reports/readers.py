"""Reads one report file, in whichever format its content shows."""

import io
import re
import zlib
from typing import IO

import msgspec

from stoker.reports import detection
from stoker.reports.builder import (
    MAX_NAME,
    MAX_RESULTS,
    MAX_SAMPLES,
    BadReportError,
    Mask,
    ReportBuilder,
    TooLargeError,
)
from stoker.reports.formats.registry import FILE_FORMATS, load_reader
from stoker.results.model import BetterDirection, ParsedReport

MAX_SIZE = 1024**3
_XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)""")


def format_digest(size: int, crc: int) -> str:
    return f"{size}-{crc:08x}"


def file_digest(file: IO[bytes]) -> str:
    """Return a file's size and CRC-32 as one string. It reads no further than the largest size of a report."""
    file.seek(0)
    size = crc = 0
    while size <= MAX_SIZE and (chunk := file.read(1024 * 1024)):
        size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return format_digest(size, crc)


def _stated_encoding(head: bytes) -> str:
    """Return the encoding that a file states, with a byte order mark or an XML declaration, or else UTF-8."""
    declared = _XML_ENCODING.match(head)
    return detection.marked_encoding(head) or (declared[1].decode() if declared else "utf-8")


def _run_reader(file: IO[bytes], encoding: str, format_key: str, builder: ReportBuilder) -> None:
    file_format = FILE_FORMATS[format_key]
    try:
        text = io.TextIOWrapper(file, encoding, "replace" if file_format.replaces_bad_bytes else "surrogateescape")
    except LookupError:
        raise BadReportError(f"it declares the unknown encoding '{encoding}'") from None
    try:
        load_reader(file_format.reader)(text, builder)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise BadReportError(f"an entry is not as {format_key} writes it: {error}") from None
    except UnicodeError:
        raise BadReportError(f"it is not {encoding.upper()} text, as it states; save it as UTF-8") from None
    finally:
        text.detach()


def read(
    file: IO[bytes],
    name: str,
    mask: Mask | None = None,
    size: int = 0,
    known_digest: str = "",
    better: BetterDirection | None = None,
) -> ParsedReport | None:
    """Read a file, or return None if it is not a report. `better` is for the rows of a table that do not say.

    Bad content never raises: the report's `problem` says what is wrong.
    """
    file.seek(0)
    head = file.read(detection.HEAD_BYTES)
    if not (format_key := detection.detect_format(head, name)):
        return None
    report = ParsedReport()
    builder = ReportBuilder(report, mask, better)
    report.file = builder.sanitize(name, MAX_NAME)
    try:
        if (size or file.seek(0, io.SEEK_END)) > MAX_SIZE:
            raise BadReportError(f"it is larger than {MAX_SIZE >> 30} GiB")
        if format_key in detection.UNREADABLE:
            raise BadReportError(detection.UNREADABLE[format_key])
        report.digest = known_digest or file_digest(file)
        file.seek(0)
        _run_reader(file, _stated_encoding(head), format_key, builder)
    except BadReportError as error:
        builder.add_problem(str(error))
    except TooLargeError:
        builder.add_problem(f"it holds more than {MAX_RESULTS:,} results or {MAX_SAMPLES:,} benchmark values")
    builder.finish()
    report.digest = report.digest or f"unread:{report.file.rpartition('/')[2]}"
    return report if report.holds_tests or report.measurements or report.parts or report.problem else None


def format_warning(report: ParsedReport) -> str:
    """Return the warning for a report that has a problem."""
    count = sum(len(part.tests) + len(part.measurements) for part in (report, *report.parts))
    if count > 1:
        kept = f"Its {count:,} readable results are kept"
    elif count:
        kept = "Its 1 readable result is kept"
    else:
        kept = "Nothing of it is kept"
    return f"The report {report.file} has a problem: {report.problem}. {kept}."
