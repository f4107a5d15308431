"""Finds the reports in a zip file, such as an artifact, without unpacking the rest."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from stoker.reports import detection, readers
from stoker.reports.formats.sink import MAX_NAME, Mask, Sink
from stoker.results.model import Report

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def members(archive: zipfile.ZipFile) -> Iterator[tuple[zipfile.ZipInfo, str]]:
    """Those that may be reports, each with its digest."""
    for member in archive.infolist():
        *folders, name = member.filename.split("/")
        if name and detection.may_be_report(name) and detection.FOREIGN_FOLDERS.isdisjoint(folders):
            yield member, readers.digest_of(member.file_size, member.CRC)


def _damaged(name: str, error: Exception, mask: Mask | None) -> Report:
    sink = Sink(report := Report(), mask)
    report.file = sink.clean(name, MAX_NAME)
    report.digest = f"unread:{report.file}"
    sink.complain(f"it cannot be unpacked: {error}")
    return report


def each_report(
    file: IO[bytes], label: str, mask: Mask | None = None, wanted: Callable[[zipfile.ZipInfo, str], bool] | None = None
) -> Iterator[Report]:
    """`wanted` is asked with a member and its digest, before any of it is read."""
    try:
        archive = zipfile.ZipFile(file)
    except _DAMAGE as error:
        yield _damaged(label, error, mask)
        return
    for member, digest in members(archive):
        if wanted and not wanted(member, digest):
            continue
        name = f"{label}/{member.filename}" if label else member.filename
        try:
            with archive.open(member) as content:
                report = readers.read(content, name, mask, member.file_size, digest)
        except _DAMAGE as error:
            report = _damaged(name, error, mask)
        if report:
            yield report


def reports_in(file: IO[bytes], label: str = "") -> list[Report]:
    return list(each_report(file, label))
