"""At a job's end: looks whether it may have made reports. Most jobs stop here, before any reader is loaded."""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from stoker.errors import StokerError
from stoker.protocol import job_api
from stoker.worker.cancellation import JobCancellation
from stoker.worker.link import JobApiClient, Link
from stoker.worker.reports.scan import ReportScan
from stoker.worker.state import JobState
from stoker.workflow.model import Uses

_ENGINES_PATIENCE = 5.0


class _ImpatientClient(JobApiClient):
    """Gives up on an engine that does not answer once the job's time is over, since the job still holds its GPUs."""

    def __init__(self, link: Link, cancellation: JobCancellation, check: Callable[[], None]) -> None:
        super().__init__(link, check)
        self._cancellation = cancellation
        self._limit = cancellation.deadline

    def _ask(self, request: job_api.Request, answer: Any) -> Any:
        if isinstance(
            request, job_api.SaveReports
        ):  # storing many results takes long, and the engine has just answered
            return super()._ask(request, answer)
        patience_ends = time.monotonic() + _ENGINES_PATIENCE

        def check() -> None:
            self._check()
            now = time.monotonic()
            if now > patience_ends and (now > self._limit or self._cancellation.requested()):
                raise StokerError("the job's time is over, and the Stoker that drives its run does not answer")

        return self._link.call(request, answer, check)


def _collect(job: JobState, client: JobApiClient, check: Callable[[], None]) -> None:
    traffic = job_api.ArtifactTraffic({}, [])
    if any(isinstance(step.does, Uses) for step in job.spec.job.steps):
        traffic = client.call(job_api.GetArtifactTraffic(), job_api.ArtifactTraffic)
    scan = ReportScan(job.folders.workspace, job.runner_files.started_ns, check)
    with ExitStack() as stack:
        if scan.denied and job.containers.runtime:  # taking files back from a container is slow, and seldom needed
            stack.enter_context(job.containers.own_files())
            scan = ReportScan(job.folders.workspace, job.runner_files.started_ns, check)
        if scan.new or traffic.uploaded:
            from stoker.worker.reports.collector import ReportCollector

            ReportCollector(job.log, client, scan, check).run(traffic)


def collect_reports(job: JobState) -> None:
    """Whatever goes wrong here leaves the job's result alone."""

    def check() -> None:
        if job.cancellation.forced():
            raise StokerError("the job was stopped")

    client = _ImpatientClient(job.link, job.cancellation, check)
    job.cancellation.cleaning_up.add(client)  # reading one large report can take longer than the grace period
    try:
        with job.cancellation.paused() if not job.cancellation.requested() else nullcontext():
            _collect(job, client, check)
    except Exception as error:  # even a fault of Stoker's own: the worker must live to tell how the job ended
        if not job.cancellation.forced():
            job.log.annotate("warning", f"The job's reports could not be collected: {error}")
    finally:
        job.cancellation.cleaning_up.discard(client)
