"""Metrics in Prometheus's text format."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from math import inf

from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from stoker import __version__
from stoker.errors import MachineError
from stoker.server.web import fleet
from stoker.server.web.handling import reading
from stoker.server.web.site import Visit
from stoker.store.history.queries import Browser
from stoker.store.service.events import Events

_BUCKETS = (1, 10, 60, 300, 900, 1800, 3600, 7200, 21_600, inf)
_STATES = ("free", "leased", "busy", "quarantined")
_Labels = tuple[tuple[str, str], ...]
_Samples = dict[tuple[str, _Labels], float]
"""By the suffix of the name, and the labels."""


def _labels(**labels: str) -> _Labels:
    return tuple(labels.items())


def _quoted(value: str) -> str:
    return '"' + value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") + '"'


def _family(name: str, kind: str, about: str, samples: _Samples) -> Iterator[str]:
    yield f"# HELP stoker_{name} {about}\n# TYPE stoker_{name} {kind}\n"
    for (suffix, labels), value in samples.items():
        pairs = ",".join(f"{key}={_quoted(text)}" for key, text in labels)
        yield f"stoker_{name}{suffix}{f'{{{pairs}}}' * bool(pairs)} {round(value, 3)}\n"


def _gauge(name: str, about: str, values: Iterable[tuple[_Labels, float]]) -> Iterator[str]:
    return _family(name, "gauge", about, {("", labels): value for labels, value in values})


def _observe(histogram: _Samples, labels: _Labels, seconds: float) -> None:
    edges = (("_bucket", labels + _labels(le="+Inf" if edge == inf else str(edge))) for edge in _BUCKETS)
    changes = [*zip(edges, (int(seconds <= edge) for edge in _BUCKETS), strict=True)]
    for key, change in (*changes, (("_sum", labels), max(0, seconds)), (("_count", labels), 1)):
        histogram[key] = histogram.get(key, 0) + change


class _Ended:
    """Counts jobs since the service started. Totals taken from the store would fall when old runs are removed."""

    def __init__(self, browser: Browser) -> None:
        self._lock = threading.Lock()
        self._newest = browser.last_job_id()
        self._unfinished = {job.id for status in fleet.UNDER_WAY for job in browser.unfinished_jobs(status, -1)}
        """With `_newest`, the jobs that are still to be counted. Times would not do, since the clock can be set."""
        self._jobs: _Samples = {}
        self._waits: _Samples = {}
        self._lengths: _Samples = {}

    def lines(self, visit: Visit) -> list[str]:
        with self._lock:
            rows = visit.browser.job_ends(self._unfinished, after=self._newest)
            self._unfinished = set()
            for job, project, conclusion, is_machines, queued, started, finished in rows:
                self._newest = max(self._newest, job)
                if finished is None:
                    self._unfinished.add(job)
                    continue
                labels = _labels(project=project)
                key = "", labels + _labels(conclusion=conclusion, machine_fault="true" if is_machines else "false")
                self._jobs[key] = self._jobs.get(key, 0) + 1
                if started:
                    _observe(self._waits, labels, started - queued)
                    _observe(self._lengths, labels, finished - started)
            return [
                *_family("jobs_ended_total", "counter", "Jobs that ended since the service started.", self._jobs),
                *_family("job_wait_seconds", "histogram", "How long those jobs were queued.", self._waits),
                *_family("job_duration_seconds", "histogram", "How long those jobs ran.", self._lengths),
            ]


def _gpus(visit: Visit) -> Iterator[str]:
    try:
        local = fleet.here(visit)
    except MachineError:
        local = None
    if local:
        counts = Counter(gpu["state"] for gpu in local["gpus"])
        yield from _gauge("gpus", "This machine's GPUs.", ((_labels(state=one), counts[one]) for one in _STATES))


def _load(visit: Visit) -> Iterator[str]:
    projects = {project for project, _ in visit.browser.workflows()}
    idle = {_labels(project=name, status=status): 0 for name in sorted(projects) for status in fleet.UNDER_WAY}
    load = {table: visit.browser.load(table) for table in ("runs", "jobs")}
    for table, rows in load.items():
        counts = idle | {_labels(project=project, status=status): count for project, status, count, _ in rows}
        yield from _gauge(table, f"Unfinished {table}.", counts.items())
    oldest = max((time.time() - since for _, status, _, since in load["jobs"] if status == "queued"), default=0)
    yield from _gauge("longest_wait_seconds", "How long the oldest queued job has waited.", [((), oldest)])
    waiting = sum(Events(visit.store.database).waiting().values())
    yield from _gauge("events_waiting", "Events that are not yet handled.", [((), waiting)])
    served = visit.site.service.repositories.values()
    fetchable = ((_labels(repository=one.name), int(not one.problem)) for one in served)
    yield from _gauge("repository_fetchable", "0 if the service's last fetch of the repository failed.", fetchable)


def route(browser: Browser) -> Route:
    ended = _Ended(browser)

    def metrics(visit: Visit) -> Response:
        visit.insider()
        gpus = list(_gpus(visit))  # first, since it may have to be waited for
        about = _gauge("build_info", "The version of Stoker.", [(_labels(version=__version__), 1)])
        text = "".join([*about, *_load(visit), *gpus, *ended.lines(visit)])
        return PlainTextResponse(text, media_type="text/plain; version=0.0.4")

    return reading("/metrics", metrics)
