"""Checks at a job's end whether it may have written reports. Most jobs stop here, before any reader is imported."""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from stoker.errors import StokerError
from stoker.protocol import job_api
from stoker.worker.cancellation import JobCancellation
from stoker.worker.connection import EngineConnection, JobApiClient
from stoker.worker.reports.scan import ReportScan
from stoker.worker.state import JobState
from stoker.workflow.model import UsesStep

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

            ReportCollector(job, client, scan, check).run(traffic)


def collect_reports(job: JobState) -> None:
    """Find the job's reports and send them to the engine. No error here changes the job's result."""

    def check() -> None:
        if job.cancellation.forced():
            raise StokerError("the job was stopped")

    client = _TimeLimitedClient(job.connection, job.cancellation, check)
    job.cancellation.cleaning_up.add(client)  # reading one large report can take longer than the grace period
    try:
        with nullcontext() if job.cancellation.requested() else job.cancellation.paused():
            _collect(job, client, check)
    except Exception as error:  # even after a bug in Stoker, the worker must still report the job's result
        if not job.cancellation.forced():
            job.log.annotate("warning", f"The job's reports could not be collected: {error}")
    finally:
        job.cancellation.cleaning_up.discard(client)
