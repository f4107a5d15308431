"""Groups the jobs of a history that failed in the same way."""

from msgspec import Struct

from stoker.results.model import JobObservation, ResultHistory
from stoker.verdicts.explanations import join_names
from stoker.wording import plural

_MAX_SOURCES = 20


class FailureGroup(Struct, frozen=True):
    """Jobs whose logs have the same signature. `line` and `advice` are those of the newest."""

    signature: str
    kind: str
    line: str
    infrastructure: bool
    advice: str
    jobs: int
    runs: int
    names: tuple[str, ...]
    machines: tuple[str, ...]
    sources: tuple[str, ...]
    """The newest jobs, newest first, such as `stoker:17`."""
    sentence: str


def _describe(history: ResultHistory, jobs: list[JobObservation]) -> FailureGroup:
    failure, runs = history.failures[jobs[0].id], len({job.run for job in jobs})
    names = tuple(sorted({job.job for job in jobs}))
    machines = tuple(sorted({job.machine for job in jobs} - {""}))
    where = f" on {join_names(machines)}" if machines else ""
    count = f"{plural(len(jobs), 'job')} in {plural(runs, 'run')} ({join_names(names)}){where}"
    sentence = f"{count}, last in run {jobs[0].run}. {failure.describe()}"
    return FailureGroup(
        signature=failure.signature,
        kind=failure.kind,
        line=failure.line,
        infrastructure=failure.infrastructure,
        advice=failure.advice,
        jobs=len(jobs),
        runs=runs,
        names=names,
        machines=machines,
        sources=tuple(job.source for job in jobs[:_MAX_SOURCES]),
        sentence=sentence,
    )


def group_failures(history: ResultHistory) -> list[FailureGroup]:
    """Return the ways in which at least two jobs failed, the most frequent first."""
    by_signature: dict[str, list[JobObservation]] = {}
    for job in reversed(history.observations):
        if (failure := history.failures.get(job.id)) and failure.signature:
            by_signature.setdefault(failure.signature, []).append(job)
    groups = [_describe(history, jobs) for jobs in by_signature.values() if len(jobs) > 1]
    return sorted(groups, key=lambda group: -group.jobs)
