"""Finds the reports in a zip file, such as an artifact, without unpacking the rest."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from stoker.reports import detection, readers
from stoker.reports.builder import MAX_NAME, Mask, ReportBuilder
from stoker.results.model import BetterDirection, ParsedReport

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def candidate_members(archive: zipfile.ZipFile) -> Iterator[tuple[zipfile.ZipInfo, str]]:
    """Yield the members that may be reports, each with its digest."""
    for member in archive.infolist():
        *folders, name = member.filename.split("/")
        if name and detection.may_be_report(name) and detection.THIRD_PARTY_FOLDERS.isdisjoint(folders):
            yield member, readers.format_digest(member.file_size, member.CRC)


def _unreadable_report(name: str, error: Exception, mask: Mask | None) -> ParsedReport:
    report = ParsedReport()
    builder = ReportBuilder(report, mask)
    report.file = builder.sanitize(name, MAX_NAME)
    report.digest = f"unread:{report.file}"
    builder.add_problem(f"it cannot be unpacked: {error}")
    return report


def iter_reports(
    file: IO[bytes],
    label: str,
    mask: Mask | None = None,
    wanted: Callable[[zipfile.ZipInfo, str], bool] | None = None,
    better: BetterDirection | None = None,
) -> Iterator[ParsedReport]:
    """Yield the reports in a zip file. `wanted` is called with each member and its digest, before it is read."""
    try:
        archive = zipfile.ZipFile(file)
    except _ZIP_ERRORS as error:
        yield _unreadable_report(label, error, mask)
        return
    for member, digest in candidate_members(archive):
        if wanted and not wanted(member, digest):
            continue
        name = f"{label}/{member.filename}" if label else member.filename
        try:
            with archive.open(member) as content:
                report = readers.read(content, name, mask, member.file_size, digest, better)
        except _ZIP_ERRORS as error:
            report = _unreadable_report(name, error, mask)
        if report:
            yield report


def read_reports(file: IO[bytes], label: str = "") -> list[ParsedReport]:
    return list(iter_reports(file, label))
