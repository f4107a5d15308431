"""A run's jobs, laid out: columns by what they need, and each matrix as a grid."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

import msgspec
from msgspec import Struct

from stoker.engine.request import RunRequest
from stoker.errors import StokerError
from stoker.server.web.rendering import WORDS, state
from stoker.store.history.records import JobRecord
from stoker.workflow.legs import plain_name
from stoker.workflow.selection import flatten

_WIDEST = 8
_BY_WEIGHT = ("in_progress", "queued", "failure", "cancelled", "success", "skipped")


class Outline(Struct, frozen=True):
    """A job as its workflow has it."""

    id: str
    name: str
    needs: tuple[str, ...] = ()
    """Without those that it needs anyway through another."""


class Grid(Struct):
    """With no `columns`, a plain list."""

    axes: str
    columns: list[str]
    rows: list[tuple[str, list[list[JobRecord]]]]


class Node(Struct):
    outline: Outline
    jobs: list[JobRecord]
    grid: Grid | None

    @property
    def state(self) -> str:
        return min(map(state, self.jobs), key=_BY_WEIGHT.index, default="queued")


@lru_cache(maxsize=32)
def outline_of(stored_request: bytes) -> tuple[Outline, ...]:
    """Empty for a workflow that does not load."""
    try:
        request = msgspec.json.decode(stored_request, type=RunRequest)
        workflow = request.workflow()
    except (StokerError, msgspec.DecodeError):
        return ()
    outline = []
    for job in request.selection.jobs_of(workflow):
        implied = {name for needed in job.needs for name in workflow.ancestors(workflow.jobs[needed])}
        name = job.id if "${{" in plain_name(job) else plain_name(job) or job.id
        outline.append(Outline(job.id, name, tuple(needed for needed in job.needs if needed not in implied)))
    return tuple(outline)


def at_attempt(tries: list[JobRecord], attempt: int) -> list[JobRecord]:
    """The tries that counted at the end of an earlier attempt, among them those that it kept."""
    last = {job.key: job for job in tries if job.attempt <= attempt}
    return [job for job in last.values() if job.attempt == attempt or job.conclusion == "success"]


def tally(states: Iterable[str] | Counter[str]) -> list[tuple[str, int]]:
    counts = Counter(states)
    return [(name, counts[name]) for name in WORDS if counts[name]]


def _coordinates(job: JobRecord) -> dict[str, str]:
    if "/" in job.path:
        caller, _, inner = job.leg_name.partition(" / ")
        values = {"call": caller, "job": inner}
    else:
        values = dict(flatten(job.matrix or {}))
    return values | ({"copy": job.copy} if job.copy else {})


def _axes(places: list[dict[str, str]]) -> list[str]:
    """The keys that tell legs apart. One that follows from the earlier ones, as `include` makes them, does not."""
    axes: list[str] = []
    told = 1
    for key in dict.fromkeys(key for place in places for key in place):
        if (count := len({tuple(place.get(one) for one in (*axes, key)) for place in places})) > told:
            axes, told = [*axes, key], count
    return axes


def _grid(jobs: list[JobRecord]) -> Grid:
    places = list(map(_coordinates, jobs))
    axes = _axes(places)
    values = {key: list(dict.fromkeys(place.get(key, "") for place in places)) for key in axes}

    def label(place: dict[str, str], keys: list[str]) -> str:
        return ", ".join(filter(None, (place.get(key) for key in keys)))

    narrow = [key for key in axes if len(values[key]) <= _WIDEST]
    if narrow and axes[1:]:
        across = min(reversed(narrow), key=lambda key: sum(map(len, values[key])) / len(values[key]) ** 2)
        down = [key for key in axes if key != across]
        rows: dict[str, list[list[JobRecord]]] = {}
        for job, place in zip(jobs, places, strict=True):
            row = rows.setdefault(label(place, down), [[] for _ in values[across]])
            row[values[across].index(place.get(across, ""))].append(job)
        if 5 * len(jobs) >= 2 * len(rows) * len(values[across]):
            return Grid(f"{', '.join(down)} \N{MULTIPLICATION SIGN} {across}", values[across], list(rows.items()))
    names = (label(place, axes) or job.name for job, place in zip(jobs, places, strict=True))
    return Grid(", ".join(axes), [], [(name, [[job]]) for name, job in zip(names, jobs, strict=True)])


def columns(outline: tuple[Outline, ...], jobs: list[JobRecord]) -> list[list[Node]]:
    """Each node lies to the right of all that it needs, and as level with them as it can."""
    by_id: dict[str, list[JobRecord]] = {one.id: [] for one in outline}
    for job in jobs:
        by_id.setdefault(job.path.partition("/")[0], []).append(job)
    known = {one.id: one for one in outline}
    depths: dict[str, int] = {}
    found: list[list[Node]] = []
    for name, own in by_id.items():
        one = known.get(name) or Outline(name, name)
        depth = depths[name] = max((depths[needed] + 1 for needed in one.needs if needed in depths), default=0)
        found += [[]] * (depth == len(found))
        found[depth].append(Node(one, own, _grid(own) if own[1:] else None))
    heights: dict[str, float] = {}
    for column in found:
        column.sort(key=lambda node: min((heights.get(needed, 0) for needed in node.outline.needs), default=0))
        heights |= {node.outline.id: place / len(column) for place, node in enumerate(column)}
    return found
