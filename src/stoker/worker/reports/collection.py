"""Checks at a job's end whether it may have written reports. Most jobs stop here, before any reader is imported."""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from stoker.errors import StokerError
from stoker.protocol import job_api
from stoker.worker.cancellation import JobCancellation
from stoker.worker.connection import EngineConnection, JobApiClient, UploadStream
from stoker.worker.output.step_log import StepLog
from stoker.worker.reports.scan import ReportScan
from stoker.worker.state import JobState
from stoker.workflow.evaluation import evaluate_text
from stoker.workflow.model import UsesStep
from stoker.workflow.nodes import fields

_ENGINE_TIMEOUT = 5.0


class _TimeLimitedClient(JobApiClient):
    """Stops waiting for an unresponsive engine once the job's time is over, since the job still holds its GPUs."""

    def __init__(self, connection: EngineConnection, cancellation: JobCancellation, check: Callable[[], None]) -> None:
        super().__init__(connection, check)
        self._cancellation = cancellation
        self._job_deadline = cancellation.deadline

    def _request(self, request: job_api.JobApiRequest, reply_type: Any) -> Any:
        if isinstance(request, job_api.SaveReports):  # storing many results is slow, and the engine has just answered
            return super()._request(request, reply_type)
        give_up_at = time.monotonic() + _ENGINE_TIMEOUT

        def check() -> None:
            self._check()
            now = time.monotonic()
            if now > give_up_at and (now > self._job_deadline or self._cancellation.requested()):
                raise StokerError("the job's time is over, and the Stoker process that manages its run does not answer")

        return self._connection.call(request, reply_type, check)


def _benchmark_files(job: JobState) -> Iterator[tuple[str, str]]:
    for step in job.spec.job.steps:
        inputs = fields(step.body.inputs) if isinstance(step.body, UsesStep) else {}
        if "output-file-path" in inputs and "tool" in inputs:
            with suppress(StokerError):
                yield evaluate_text(inputs["output-file-path"], job.scope()), evaluate_text(inputs["tool"], job.scope())


def _upload(client: JobApiClient, reports: bytes) -> None:
    upload = UploadStream(client)
    with io.BufferedWriter(upload, job_api.CHUNK) as stream:
        stream.write(reports)
    client.find(job_api.SaveReports(upload.handle), bool)


def _collect(job: JobState, client: JobApiClient, check: Callable[[], None]) -> None:
    traffic = job_api.ArtifactTraffic({}, [])
    if any(isinstance(step.body, UsesStep) for step in job.spec.job.steps):
        traffic = client.call(job_api.GetArtifactTraffic(), job_api.ArtifactTraffic)
    scan = ReportScan(job.folders.workspace, job.runner_files.started_ns, check)
    with ExitStack() as stack:
        if scan.denied and job.containers.runtime:  # taking files back from a container is slow, and seldom needed
            stack.enter_context(job.containers.own_files())
            scan = ReportScan(job.folders.workspace, job.runner_files.started_ns, check)
        if scan.new or traffic.uploaded or job.spec.runner.entry.reports:
            from stoker.worker.reports.collector import ReportCollector
            from stoker.worker.reports.named import ReportingJob

            patterns, has_containers = job.spec.runner.entry.reports, bool(job.containers.runtime)
            reporting = ReportingJob(job.log, job.folders.workspace, patterns, has_containers, [*_benchmark_files(job)])
            collector = ReportCollector(reporting, client, scan, check)
            collector.send(collector.collect(traffic), partial(_upload, client))


@contextmanager
def collecting_reports(cancellation: JobCancellation, log: StepLog) -> Iterator[Callable[[], None]]:
    """Provide a function that raises once the collection must stop. No error in the block changes the job's result."""

    def check() -> None:
        if cancellation.forced():
            raise StokerError("the job was stopped")

    cancellation.cleaning_up.add(check)  # reading one large report can take longer than the grace period
    try:
        yield check
    except Exception as error:  # even after a bug in Stoker, the worker must still report the job's result
        if not cancellation.forced():
            log.annotate("warning", f"The job's reports could not be collected: {error}")
    finally:
        cancellation.cleaning_up.discard(check)


def collect_reports(job: JobState) -> None:
    """Find the job's reports and send them to the engine."""
    with collecting_reports(job.cancellation, job.log) as check:
        client = _TimeLimitedClient(job.connection, job.cancellation, check)
        with nullcontext() if job.cancellation.requested() else job.cancellation.paused():
            _collect(job, client, check)
