"""Selects the part of a workflow that `--job` and `--matrix` ask for."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec import Struct

from stoker.expressions.values import Value, to_text
from stoker.workflow.legs import Leg, unexpanded_name
from stoker.workflow.model import JobDefinition, Workflow


def flatten_matrix(values: dict[str, Value], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield a combination's keys and values as `--matrix` takes them: nested keys with dots, and lists as JSON."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten_matrix(value, f"{prefix}{key}.")
        else:
            yield prefix + key, json.dumps(value, separators=(",", ":")) if isinstance(value, list) else to_text(value)


def _lower_case_values(leg: Leg) -> dict[str, str]:
    return {key.lower(): value.lower() for key, value in flatten_matrix(leg.matrix or {})}


def matrix_arguments(leg: Leg, others: list[dict[str, str]]) -> list[str]:
    """Return the `--matrix` arguments that distinguish `leg` from the other legs, which are given flattened."""
    own = dict(flatten_matrix(leg.matrix or {}))
    chosen = []
    for key in dict.fromkeys(chain(own, *others)):
        alike = [values for values in others if values.get(key, "") == own.get(key, "")]
        if len(alike) < len(others):
            chosen.append(f"{key}={own.get(key, '')}")
            others = alike
    return chosen


def group_values(pairs: Iterable[tuple[str, str]]) -> dict[str, tuple[str, ...]]:
    """Return the values that each key of `--matrix` was given."""
    values: dict[str, tuple[str, ...]] = {}
    for key, value in pairs:
        values[key] = (*values.get(key, ()), value)
    return values


def _has_name(job: JobDefinition, name: str) -> bool:
    return name.lower() in (job.id.lower(), unexpanded_name(job).lower())


class JobSelection(Struct, frozen=True):
    """The jobs and matrix values that the command line selects. `force` ignores the `if` of the named jobs."""

    jobs: tuple[str, ...] = ()
    """Job ids or names, where `caller/inner` reaches into a called workflow. An empty tuple selects all jobs."""
    matrix: dict[str, tuple[str, ...]] = {}
    force: bool = False

    @classmethod
    def of_leg(cls, path: str, matrix: Iterable[str]) -> "JobSelection":
        """Return the selection of one job, with `matrix` in the form KEY=VALUE."""
        return cls((path,), group_values(pair.partition("=")[::2] for pair in matrix))

    def accepts(self, combination: dict[str, Value] | None) -> bool:
        """Return whether a leg has the selected value of each key that it has."""
        own = {key.lower(): value.lower() for key, value in flatten_matrix(combination or {})}
        wanted = ((key.lower(), map(str.lower, values)) for key, values in self.matrix.items())
        return all(key not in own or own[key] in values for key, values in wanted)

    def includes(self, job: JobDefinition) -> bool:
        """Return whether the job, or a job in the workflow that it calls, is named."""
        return any(_has_name(job, name) or _has_name(job, name.partition("/")[0]) for name in self.jobs)

    def forces(self, job: JobDefinition) -> bool:
        return self.force and self.includes(job)

    def for_callee(self, job: JobDefinition) -> "JobSelection":
        """Return the selection for the workflow that `job` calls."""
        whole = any(_has_name(job, name) for name in self.jobs)
        paths = (name.partition("/") for name in self.jobs)
        inner = () if whole else tuple(rest for first, _, rest in paths if _has_name(job, first))
        return JobSelection(inner, self.matrix, self.force)

    def names(self, workflow: Workflow, path: str) -> bool:
        """Return whether the job with this path is one that was asked for, and not merely needed by one."""
        first, _, rest = path.partition("/")
        if not self.jobs:
            return True
        if first not in workflow.jobs or not self.includes(workflow.jobs[first]):
            return False
        callee = workflow.called.get(first)
        return not (rest and callee) or self.for_callee(workflow.jobs[first]).names(callee, rest)

    def path_of_named_job(self, workflow: Workflow) -> str:
        """Return the path of the first job that is named, whether by its id or by its name, and in any case."""
        job = next(job for job in workflow.jobs.values() if self.includes(job))
        inner, callee = self.for_callee(job), workflow.called.get(job.id)
        return f"{job.id}/{inner.path_of_named_job(callee)}" if callee and inner.jobs else job.id

    def needed_paths(self, workflow: Workflow) -> Iterator[str]:
        """Yield the paths of the jobs that run only because a named job needs them."""
        for job in self.select_jobs(workflow) if self.jobs else ():
            if not self.includes(job):
                yield job.id
            elif callee := workflow.called.get(job.id):
                yield from (f"{job.id}/{path}" for path in self.for_callee(job).needed_paths(callee))

    def select_jobs(self, workflow: Workflow) -> list[JobDefinition]:
        """Return the named jobs, and all that they need."""
        wanted = {job.id for job in workflow.jobs.values() if not self.jobs or self.includes(job)}
        for job in reversed(workflow.jobs.values()):
            if job.id in wanted:
                wanted.update(job.needs)
        return [job for job in workflow.jobs.values() if job.id in wanted]

    def select_legs(self, job: JobDefinition, legs: list[Leg]) -> list[Leg]:
        """Return the selected legs of a job.

        Only keys that the job's matrix has can narrow it. A job that is merely needed keeps all its legs if none
        matches.
        """
        if not self.matrix:
            return legs
        leg_values = [_lower_case_values(leg) for leg in legs]
        wanted = {
            key.lower(): {value.lower() for value in values}
            for key, values in self.matrix.items()
            if any(key.lower() in own for own in leg_values)
        }
        kept = [
            leg
            for leg, own in zip(legs, leg_values, strict=True)
            if all(own.get(key, "") in values for key, values in wanted.items())
        ]
        return legs if not kept and self.jobs and not self.includes(job) else kept


def has_job(workflow: Workflow, name: str) -> bool:
    """Return whether `--job NAME` selects a job. A name inside a workflow that was not fetched is assumed to exist."""
    caller, _, rest = name.partition("/")
    for job in workflow.jobs.values():
        if _has_name(job, name):
            return True
        if job.call and _has_name(job, caller):
            callee = workflow.called.get(job.id)
            if callee is None or has_job(callee, rest):
                return True
    return False


def job_paths(workflow: Workflow) -> list[str]:
    """Return every id that `--job` accepts."""
    inner = [f"{caller}/{path}" for caller, called in workflow.called.items() for path in job_paths(called)]
    return [*workflow.jobs, *inner]
