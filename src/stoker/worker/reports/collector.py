"""Reads a job's own reports, from its workspace and its artifacts, and hands them to the engine."""

import io
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

import msgspec

from stoker.protocol import job_api
from stoker.reports import archives, readers
from stoker.reports.duplicates import distinct
from stoker.reports.formats.sink import MAX_RESULTS, MAX_SAMPLES
from stoker.results.model import Report
from stoker.worker.link import JobApiClient, UploadStream
from stoker.worker.output.step_log import StepLog
from stoker.worker.reports.scan import ReportScan, open_file

MAX_REPORTS = 20_000


class _Remote(io.RawIOBase):
    """A blob as a file, so that only the parts of an artifact that matter are fetched."""

    def __init__(self, client: JobApiClient, blob: job_api.Blob) -> None:
        self._client = client
        self._blob = blob
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._blob.size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._client.call(job_api.ReadBlob(self._blob.handle, self._at), bytes)[: len(buffer)]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class ReportCollector:
    def __init__(self, log: StepLog, client: JobApiClient, scan: ReportScan, check: Callable[[], None]) -> None:
        self._log = log
        self._client = client
        self._scan = scan
        self._check = check
        self._mask = log.masker.text if log.masker.longest else None
        self._met: set[str] = set()
        """Digests."""

    def _open(self, blob: job_api.Blob) -> IO[bytes]:
        return io.BufferedReader(_Remote(self._client, blob), job_api.CHUNK)

    def _digests(self, blob: job_api.Blob) -> set[str]:
        try:
            return {digest for _, digest in archives.members(zipfile.ZipFile(self._open(blob)))}
        except zipfile.BadZipFile:
            return set()

    def _is_unmet(self, member: zipfile.ZipInfo, digest: str) -> bool:
        """An artifact may also hold what the job found in its checkout or in a cache."""
        self._check()
        if digest in self._met:
            return False
        self._met.add(digest)
        for path in self._scan.brought.get((member.filename.rpartition("/")[2], member.file_size), ()):
            with suppress(OSError), open_file(path) as file:
                if readers.digest(file) == digest:
                    return False
        return True

    def _in_workspace(self) -> Iterator[Report]:
        for path in self._scan.new:
            self._check()
            with suppress(FileNotFoundError), open_file(path) as file:  # the job's daemons still run
                if (digest := readers.digest(file)) not in self._met:
                    self._met.add(digest)
                    name = os.path.relpath(path, self._log.workspace)
                    if report := readers.read(file, name, self._mask, known_digest=digest):
                        yield report

    def _own(self, traffic: job_api.ArtifactTraffic) -> Iterator[Report]:
        yield from self._in_workspace()
        for name, blob in traffic.uploaded.items():
            yield from archives.each_report(self._open(blob), name, self._mask, self._is_unmet)

    def _within_limits(self, reports: Iterator[Report]) -> list[Report]:
        taken: list[Report] = []
        results = samples = 0
        for report in reports:
            if results >= MAX_RESULTS or samples >= MAX_SAMPLES or len(taken) == MAX_REPORTS:
                limits = f"{MAX_REPORTS:,} reports, {MAX_RESULTS:,} results and {MAX_SAMPLES:,} benchmark values"
                self._log.annotate("warning", f"A job keeps {limits}, so those from {report.file} on are left out.")
                break
            taken.append(report)
            results, samples = results + len(report.tests), samples + len(report.measurements)
        return taken

    def run(self, traffic: job_api.ArtifactTraffic) -> None:
        log = self._log
        self._met.update(*map(self._digests, traffic.downloaded))
        # A file that covers several jobs is an export of history.
        reports = [report for report in self._within_limits(self._own(traffic)) if not report.parts]
        borrowed: list[Report] = []
        if any(report.tests for report in reports):
            found = (
                one for blob in traffic.downloaded for one in archives.each_report(self._open(blob), "", self._mask)
            )
            borrowed = self._within_limits(found)
        if not (reports := distinct(reports, borrowed)):
            return
        for report in reports:
            if report.problem:
                log.annotate("warning", readers.warning(report))
        upload = UploadStream(self._client)
        with io.BufferedWriter(upload, job_api.CHUNK) as stream:
            stream.write(msgspec.msgpack.encode(reports))
        self._client.find(job_api.SaveReports(upload.handle), bool)
        log.say(f"Reports: {', '.join(report.file for report in reports[:10])}{', ...' * (len(reports) > 10)}")
