"""Reads the reports that a job wrote, from its workspace and its artifacts, and sends them to the engine."""

import io
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

import msgspec

from stoker.protocol import job_api
from stoker.reports import archives, detection, readers
from stoker.reports.builder import MAX_RESULTS, MAX_SAMPLES
from stoker.reports.duplicates import remove_duplicates
from stoker.results.model import ParsedReport
from stoker.worker.connection import JobApiClient
from stoker.worker.reports.named import NamedReports, ReportingJob, stated_direction
from stoker.worker.reports.scan import ReportScan, open_file

MAX_REPORTS = 20_000


class _BlobFile(io.RawIOBase):
    """A blob as a seekable file, so that only the needed parts of an artifact are fetched."""

    def __init__(self, client: JobApiClient, blob: job_api.Blob) -> None:
        self._client = client
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._blob.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._client.call(job_api.ReadBlob(self._blob.handle, self._position), bytes)[: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class ReportCollector:
    """Collects each of a job's own reports once, leaving out those that it checked out, restored or downloaded."""

    def __init__(self, job: ReportingJob, client: JobApiClient, scan: ReportScan, check: Callable[[], None]) -> None:
        self._job = job
        self._log = log = job.log
        self._client = client
        self._scan = scan
        self._check = check
        self._mask = log.masker.text if log.masker.longest else None
        self._seen_digests: set[str] = set()
        """The digests of the files that have been read or downloaded."""

    def _open(self, blob: job_api.Blob) -> IO[bytes]:
        return io.BufferedReader(_BlobFile(self._client, blob), job_api.CHUNK)

    def _digests(self, blob: job_api.Blob) -> set[str]:
        try:
            return {digest for _, digest in archives.candidate_members(zipfile.ZipFile(self._open(blob)))}
        except zipfile.BadZipFile:
            return set()

    def _is_new(self, member: zipfile.ZipInfo, digest: str) -> bool:
        """Return whether a file in an artifact is new: not read already, and not from the job's checkout or a cache."""
        self._check()
        if digest in self._seen_digests:
            return False
        self._seen_digests.add(digest)
        for path in self._scan.preexisting.get((member.filename.rpartition("/")[2], member.file_size), ()):
            with suppress(OSError), open_file(path) as file:
                if readers.file_digest(file) == digest:
                    return False
        return True

    def _read_once(self, path: str, name: str) -> Iterator[ParsedReport | None]:
        """Yield the result of reading a file, unless one with the same content has been seen."""
        self._check()
        with open_file(path) as file:
            if (digest := readers.file_digest(file)) not in self._seen_digests:
                better = stated_direction(self._job, name)
                if report := readers.read(file, name, self._mask, known_digest=digest, better=better):
                    self._seen_digests.add(digest)
                yield report

    def _named_reports(self, named: NamedReports) -> Iterator[ParsedReport]:
        for path in sorted(named.included):
            name = os.path.relpath(path, self._job.workspace)
            try:
                reports = list(self._read_once(named.resolve(path), name))
            except OSError as error:
                named.warn(name, f"it cannot be read: {error.strerror}")
                continue
            for report in reports:
                if report is None:
                    named.warn(name, "it holds no results in a format that Stoker reads")
                elif report.parts:
                    named.warn(name, "it holds the results of several jobs; store it with 'stoker ingest'")
                else:
                    yield report

    def _workspace_reports(self) -> Iterator[ParsedReport]:
        named = NamedReports(self._job)
        yield from self._named_reports(named)
        for path in self._scan.new:
            if path not in named.excluded:
                with suppress(FileNotFoundError):  # the job's daemons still run
                    yield from filter(None, self._read_once(path, os.path.relpath(path, self._job.workspace)))
        for path in named.excluded:  # their copies in artifacts are left out too
            with suppress(OSError), open_file(named.resolve(path)) as file:
                if detection.detect_format(file.read(detection.HEAD_BYTES), path):  # others may be huge
                    self._seen_digests.add(readers.file_digest(file))

    def _own_reports(self, traffic: job_api.ArtifactTraffic) -> Iterator[ParsedReport]:
        yield from self._workspace_reports()
        for name, blob in traffic.uploaded.items():
            yield from archives.iter_reports(self._open(blob), name, self._mask, self._is_new)

    def _within_limits(self, reports: Iterator[ParsedReport]) -> list[ParsedReport]:
        """Take reports until one of the job's limits is reached."""
        taken: list[ParsedReport] = []
        results = samples = 0
        for report in reports:
            if results >= MAX_RESULTS or samples >= MAX_SAMPLES or len(taken) == MAX_REPORTS:
                limits = f"{MAX_REPORTS:,} reports, {MAX_RESULTS:,} results and {MAX_SAMPLES:,} benchmark values"
                self._log.annotate("warning", f"A job keeps {limits}, so those from {report.file} on are left out.")
                break
            taken.append(report)
            results, samples = results + len(report.tests), samples + len(report.measurements)
        return taken

    def collect(self, traffic: job_api.ArtifactTraffic) -> list[ParsedReport]:
        self._seen_digests.update(*map(self._digests, traffic.downloaded))
        # A file that covers several jobs is an export of history.
        reports = [report for report in self._within_limits(self._own_reports(traffic)) if not report.parts]
        downloaded: list[ParsedReport] = []
        if any(report.tests for report in reports):
            found = (
                report
                for blob in traffic.downloaded
                for report in archives.iter_reports(self._open(blob), "", self._mask)
            )
            downloaded = self._within_limits(found)
        return remove_duplicates(reports, downloaded)

    def send(self, reports: list[ParsedReport], deliver: Callable[[bytes], None]) -> None:
        """Pass the encoded reports, if there are any, to `deliver`, and say so in the job's log."""
        if not reports:
            return
        for report in reports:
            if report.problem:
                self._log.annotate("warning", readers.format_warning(report))
        deliver(msgspec.msgpack.encode(reports))
        names = [report.file for report in reports[:10]]
        if len(reports) > 10:
            names.append("...")
        self._log.say(f"Reports: {', '.join(names)}")
