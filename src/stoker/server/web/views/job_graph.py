"""Lays out a run's jobs as a graph: in columns by their `needs`, with each matrix as a grid."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

import msgspec
from msgspec import Struct

from stoker.engine.request import RunRequest
from stoker.errors import StokerError
from stoker.server.web.rendering import STATE_LABELS, display_state
from stoker.store.history.records import JobRecord
from stoker.workflow.legs import unexpanded_name
from stoker.workflow.selection import flatten_matrix

_MAX_GRID_COLUMNS = 8
_STATE_PRECEDENCE = ("in_progress", "queued", "failure", "cancelled", "success", "skipped")


class JobOutline(Struct, frozen=True):
    """A job as its workflow declares it."""

    id: str
    name: str
    needs: tuple[str, ...] = ()
    """Its direct needs, without those that it also needs through another job."""


class MatrixGrid(Struct):
    """The legs of a matrix, as a table. With no `columns`, it is a plain list."""

    axes: str
    columns: list[str]
    rows: list[tuple[str, list[list[JobRecord]]]]


class GraphNode(Struct):
    """One job of the workflow, with the records of its legs."""

    outline: JobOutline
    jobs: list[JobRecord]
    grid: MatrixGrid | None

    @property
    def state(self) -> str:
        return min(map(display_state, self.jobs), key=_STATE_PRECEDENCE.index, default="queued")


@lru_cache(maxsize=32)
def workflow_outline(stored_request: bytes) -> tuple[JobOutline, ...]:
    """Return the jobs of a stored request's workflow, or none if the workflow does not load."""
    try:
        request = msgspec.json.decode(stored_request, type=RunRequest)
        workflow = request.workflow()
    except (StokerError, msgspec.DecodeError):
        return ()
    outline = []
    for job in request.selection.select_jobs(workflow):
        implied = {name for needed in job.needs for name in workflow.ancestors(workflow.jobs[needed])}
        name = job.id if "${{" in unexpanded_name(job) else unexpanded_name(job) or job.id
        outline.append(JobOutline(job.id, name, tuple(needed for needed in job.needs if needed not in implied)))
    return tuple(outline)


def count_states(states: Iterable[str] | Counter[str]) -> list[tuple[str, int]]:
    """Count jobs by state, the most urgent state first."""
    counts = Counter(states)
    return [(name, counts[name]) for name in STATE_LABELS if counts[name]]


def _coordinates(job: JobRecord) -> dict[str, str]:
    if "/" in job.path:
        caller, _, inner = job.leg_name.partition(" / ")
        values = {"call": caller, "job": inner}
    else:
        values = dict(flatten_matrix(job.matrix or {}))
    return values | ({"copy": job.copy} if job.copy else {})


def _find_axes(coordinates: list[dict[str, str]]) -> list[str]:
    """Return the matrix keys that tell legs apart.

    A key that follows from earlier ones, as with `include`, is left out.
    """
    axes: list[str] = []
    distinct = 1
    for key in dict.fromkeys(key for leg in coordinates for key in leg):
        if (count := len({tuple(leg.get(axis) for axis in (*axes, key)) for leg in coordinates})) > distinct:
            axes, distinct = [*axes, key], count
    return axes


def _build_grid(jobs: list[JobRecord]) -> MatrixGrid:
    coordinates = list(map(_coordinates, jobs))
    axes = _find_axes(coordinates)
    values = {key: list(dict.fromkeys(leg.get(key, "") for leg in coordinates)) for key in axes}

    def label(leg: dict[str, str], keys: list[str]) -> str:
        return ", ".join(filter(None, (leg.get(key) for key in keys)))

    narrow = [key for key in axes if len(values[key]) <= _MAX_GRID_COLUMNS]
    if narrow and axes[1:]:
        across = min(reversed(narrow), key=lambda key: sum(map(len, values[key])) / len(values[key]) ** 2)
        down = [key for key in axes if key != across]
        rows: dict[str, list[list[JobRecord]]] = {}
        for job, leg in zip(jobs, coordinates, strict=True):
            row = rows.setdefault(label(leg, down), [[] for _ in values[across]])
            row[values[across].index(leg.get(across, ""))].append(job)
        if 5 * len(jobs) >= 2 * len(rows) * len(values[across]):
            return MatrixGrid(f"{', '.join(down)} \N{MULTIPLICATION SIGN} {across}", values[across], list(rows.items()))
    names = (label(leg, axes) or job.name for job, leg in zip(jobs, coordinates, strict=True))
    return MatrixGrid(", ".join(axes), [], [(name, [[job]]) for name, job in zip(names, jobs, strict=True)])


def lay_out_columns(outline: tuple[JobOutline, ...], jobs: list[JobRecord]) -> list[list[GraphNode]]:
    """Place each job to the right of all that it needs, and as level with them as possible."""
    by_id: dict[str, list[JobRecord]] = {declared.id: [] for declared in outline}
    for job in jobs:
        by_id.setdefault(job.path.partition("/")[0], []).append(job)
    known = {declared.id: declared for declared in outline}
    depths: dict[str, int] = {}
    found: list[list[GraphNode]] = []
    for name, legs in by_id.items():
        declared = known.get(name) or JobOutline(name, name)
        depth = depths[name] = max((depths[needed] + 1 for needed in declared.needs if needed in depths), default=0)
        if depth == len(found):
            found.append([])
        found[depth].append(GraphNode(declared, legs, _build_grid(legs) if legs[1:] else None))
    heights: dict[str, float] = {}
    for column in found:
        column.sort(key=lambda node: min((heights.get(needed, 0) for needed in node.outline.needs), default=0))
        heights |= {node.outline.id: index / len(column) for index, node in enumerate(column)}
    return found
