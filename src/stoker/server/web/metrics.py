"""The `/metrics` endpoint, for Prometheus."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from math import inf
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from stoker import __version__
from stoker.fleet.documents import MachineState, machine_documents
from stoker.server.repositories.repository import Repositories
from stoker.server.web.context import RequestContext
from stoker.server.web.pages.fleet import UNFINISHED_STATUSES
from stoker.server.web.routing import RouteFactory
from stoker.store.history.queries import HistoryQueries
from stoker.store.service.events import EventLog

_BUCKETS = {str(edge): edge for edge in (1, 10, 60, 300, 900, 1800, 3600, 7200, 21_600)} | {"+Inf": inf}
"""The upper bounds in seconds, by their `le` label. The library's own Histogram would label them "1.0" and so on."""
_GPU_STATES = ("free", "leased", "busy", "quarantined")


class _Durations:
    """The data of one histogram of durations, by project."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._sums: defaultdict[str, float] = defaultdict(float)

    def observe(self, project: str, seconds: float) -> None:
        self._counts[project].update(label for label, edge in _BUCKETS.items() if seconds <= edge)
        self._sums[project] += max(0, seconds)

    def to_metric(self, name: str, description: str) -> Metric:
        metric = HistogramMetricFamily(name, description, labels=["project"])
        for project, counts in self._counts.items():
            metric.add_metric([project], [(label, counts[label]) for label in _BUCKETS], round(self._sums[project], 3))
        return metric


class _EndedJobs:
    """Counts the jobs that ended since the service started. Totals from the store would fall when runs are deleted."""

    def __init__(self, history: HistoryQueries) -> None:
        self._lock = threading.Lock()
        self._newest_id = history.last_job_id()
        self._unfinished = {job.id for status in UNFINISHED_STATUSES for job in history.unfinished_jobs(status, -1)}
        """These jobs and those after `_newest_id` are still to be counted. Times would not do: the clock can be set."""
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._waits = _Durations()
        self._run_times = _Durations()

    def _catch_up(self, history: HistoryQueries) -> None:
        jobs = history.job_timings(self._unfinished, after=self._newest_id)
        self._unfinished = set()
        for job in jobs:
            self._newest_id = max(self._newest_id, job.id)
            if job.finished_at is None:
                self._unfinished.add(job.id)
                continue
            self._counts[job.project, job.conclusion, "true" if job.machine_fault else "false"] += 1
            if job.started_at:
                self._waits.observe(job.project, job.started_at - job.queued_at)
                self._run_times.observe(job.project, job.finished_at - job.started_at)

    def metrics(self, history: HistoryQueries) -> list[Metric]:
        ended = CounterMetricFamily(
            "stoker_jobs_ended_total",
            "Jobs that ended since the service started.",
            labels=["project", "conclusion", "machine_fault"],
        )
        with self._lock:
            self._catch_up(history)
            for labels, count in self._counts.items():
                ended.add_metric(labels, count)
            return [
                ended,
                self._waits.to_metric("stoker_job_wait_seconds", "How long those jobs were queued."),
                self._run_times.to_metric("stoker_job_duration_seconds", "How long those jobs ran."),
            ]


def _fleet_metrics(context: RequestContext) -> list[Metric]:
    labels = ["machine", "pool", "state"]
    states = GaugeMetricFamily("stoker_machine_state", "1 for the state that the machine is in.", labels=labels)
    gpus = GaugeMetricFamily("stoker_machine_gpus", "The GPUs of each machine that answers.", labels=labels)
    leased = GaugeMetricFamily(
        "stoker_machine_leased_gpus", "The GPUs that jobs hold, even if quarantined.", labels=labels[:2]
    )
    local = GaugeMetricFamily("stoker_gpus", "This machine's GPUs.", labels=["state"])
    for machine in machine_documents(context.store, context.machines()):
        for state in get_args(MachineState):
            states.add_metric([machine.name, machine.pool, state], state == machine.state)
        if machine.state == "unreachable":
            continue
        leased.add_metric([machine.name, machine.pool], sum(gpu.leased for gpu in machine.gpus))
        for state in _GPU_STATES:
            count = sum(gpu.state == state for gpu in machine.gpus)
            gpus.add_metric([machine.name, machine.pool, state], count)
            if machine.pool == "local":
                local.add_metric([state], count)
    return [states, gpus, leased, local]


def _queue_metrics(context: RequestContext) -> Iterator[Metric]:
    projects = sorted({project for project, _ in context.history.workflows()})
    zeros = {(project, status): 0 for project in projects for status in UNFINISHED_STATUSES}
    runs, jobs = context.history.unfinished_counts("runs"), context.history.unfinished_counts("jobs")
    for noun, groups in (("runs", runs), ("jobs", jobs)):
        metric = GaugeMetricFamily(f"stoker_{noun}", f"Unfinished {noun}.", labels=["project", "status"])
        counts = zeros | {(group.project, group.status): group.count for group in groups}
        for labels, count in counts.items():
            metric.add_metric(labels, count)
        yield metric
    longest = max((time.time() - group.oldest_queued_at for group in jobs if group.status == "queued"), default=0)
    yield GaugeMetricFamily(
        "stoker_longest_wait_seconds", "How long the oldest queued job has waited.", round(longest, 3)
    )
    waiting = sum(EventLog(context.store.database).waiting().values())
    yield GaugeMetricFamily("stoker_events_waiting", "Events that are not yet handled.", waiting)


def _service_metrics(repositories: Repositories) -> list[Metric]:
    build = GaugeMetricFamily("stoker_build_info", "The version of Stoker.", labels=["version"])
    build.add_metric([__version__], 1)
    description = "0 if the service's last fetch of the repository failed."
    fetchable = GaugeMetricFamily("stoker_repository_fetchable", description, labels=["repository"])
    for name, repository in repositories.items():
        fetchable.add_metric([name], 0 if repository.problem else 1)
    return [build, fetchable]


class _Scrape(Collector):
    """The metrics of one request."""

    def __init__(self, context: RequestContext, repositories: Repositories, ended: _EndedJobs) -> None:
        self._context = context
        self._repositories = repositories
        self._ended = ended

    def collect(self) -> Iterable[Metric]:
        yield from _fleet_metrics(self._context)  # first, because the request starts again if it must wait for these
        yield from _service_metrics(self._repositories)
        yield from _queue_metrics(self._context)
        yield from self._ended.metrics(self._context.history)


def routes(factory: RouteFactory, history: HistoryQueries, repositories: Repositories) -> list[Route]:
    ended = _EndedJobs(history)

    def get_metrics(context: RequestContext) -> Response:
        context.require_private_access()
        text = generate_latest(_Scrape(context, repositories, ended))
        return PlainTextResponse(text, media_type="text/plain; version=0.0.4")

    return [factory.read_only("/metrics", get_metrics)]
