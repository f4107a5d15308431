"""Collects the reports of a job on GitHub's runner, and sends them as events.

Only the runner knows the job's secrets, and it masks them in the log and not in files. So a line of a failure message
is kept only if the log has shown the same text.
"""

import time
from collections.abc import Callable
from functools import partial

from stoker.containers import cleanup, engine_records
from stoker.protocol import job_api
from stoker.protocol.events import ReportChunk
from stoker.worker.connection import EngineConnection, JobApiClient
from stoker.worker.github_runner.job import RunnerJob
from stoker.worker.github_runner.state import RunnerState
from stoker.worker.reports.collection import collecting_reports
from stoker.worker.reports.scan import ReportScan

_SEARCH_SECONDS = 2.0
"""Each line is searched for in megabytes of output. Once that has taken so long, the other messages are left out."""
_HIDDEN_PROBLEM = "a part of it cannot be read"


def _shown_lines(message: str, output: bytearray, deadline: float) -> str:
    lines = message.splitlines()
    return "\n".join(line for line in lines if time.monotonic() < deadline and line.strip().encode() in output).strip()


def _send(connection: EngineConnection, reports: bytes) -> None:
    for offset in range(0, len(reports), job_api.CHUNK):
        connection.emit(ReportChunk(offset, reports[offset : offset + job_api.CHUNK]))


def _collect(runner: RunnerState, job: RunnerJob, output: bytearray, check: Callable[[], None]) -> None:
    folders, patterns = runner.folders, runner.spec.runner.entry.reports
    has_used_containers = bool(engine_records.read(engine_records.own_file(folders.containers)))
    scan = ReportScan(folders.workspace, job.started_ns, check)
    if scan.denied and has_used_containers:
        cleanup.restore_ownership(folders.workspace, folders.containers)
        scan = ReportScan(folders.workspace, job.started_ns, check)
    if not scan.new and not patterns:
        return
    from stoker.worker.reports.collector import ReportCollector
    from stoker.worker.reports.named import ReportingJob

    steps = (inputs for _, inputs in job.message.written_steps() if {"output-file-path", "tool"} <= inputs.keys())
    benchmark_files = [(inputs["output-file-path"], inputs["tool"]) for inputs in steps]
    reporting = ReportingJob(runner.log, folders.workspace, patterns, has_used_containers, benchmark_files)
    collector = ReportCollector(reporting, JobApiClient(runner.connection, check), scan, check)
    reports = collector.collect(job_api.ArtifactTraffic({}, []))
    deadline = time.monotonic() + _SEARCH_SECONDS
    for report in reports:
        report.failures = {test: _shown_lines(message, output, deadline) for test, message in report.failures.items()}
        report.problem = report.problem and _HIDDEN_PROBLEM
    collector.send(reports, partial(_send, runner.connection))


def collect_reports(runner: RunnerState, job: RunnerJob, output: bytearray) -> None:
    """`output` is what the job's steps have printed. No error here changes the job's result."""
    with collecting_reports(runner.cancellation, runner.log) as check:
        _collect(runner, job, output, check)
