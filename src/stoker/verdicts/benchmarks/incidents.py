"""Turns the steps at each commit into an incident, and decides whether the commit or the environment caused it.

The commit stays the suspect unless there is evidence against it. That most benchmarks moved together is not enough,
since a commit in a project's core does that too.
"""

import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stoker.results.environment import Environment, EnvironmentChange, describe_changes, environment_changes
from stoker.results.model import JobObservation, commit_order
from stoker.verdicts.benchmarks.changes import BenchmarkChange, Cause, Incident, exceeds_min_change, format_change
from stoker.verdicts.benchmarks.diffs import Diffs
from stoker.verdicts.benchmarks.series import BenchmarkSeries
from stoker.verdicts.benchmarks.steps import Step, gather_steps
from stoker.verdicts.explanations import short_commit
from stoker.wording import plural

_MIN_RUN_SIZE = 6
"""A job with fewer benchmarks cannot tell a shift of the whole run from a change in each of them."""
_PLATFORM_KINDS = ("image", "driver", "toolkit", "system")
"""The parts of an environment that every benchmark runs on."""


@dataclass(frozen=True)
class Evidence:
    """What is known of a history besides its values. With none of it, the statistics decide alone."""

    diffs: Diffs | None = None
    environment_of: Callable[[JobObservation], Environment | None] = lambda job: None
    review: Callable[[Incident], Incident] = lambda incident: incident
    """Applies what experiments have shown. The sentence and the report's `regressions` follow from its result."""


def _clearest_first(steps: Iterable[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: -abs(step.change.size) / step.change.error)


def _observations(steps: list[Step], before: bool) -> list[int]:
    """Return the jobs that measured the steps' benchmarks at their commit, or at the one before."""
    return sorted(
        {run.job.id for step in steps for run in step.series.runs if run.job.commit == step.commits[not before]}
    )


def _bisect_command(step: Step) -> str:
    job = step.job
    if not (job.workflow and job.job_key) or job.uncommitted or step.previous_job.uncommitted:
        return ""
    good, bad = map(short_commit, step.good_and_bad)
    flags = ["--good", good, "--bad", bad, "--job", job.job_key, "--benchmark", step.series.benchmark]
    return shlex.join(["stoker", "bisect", job.workflow, *flags])


def _sentence(incident: Incident) -> str:
    changes, commit = incident.benchmarks, short_commit(incident.commit)
    if changes[1:]:
        low, high = (format_change(pick(change.change for change in changes)) for pick in (min, max))
        what = f"{plural(len(changes), 'benchmark')} changed by {low if low == high else f'{low} to {high}'}"
    else:
        what = f"{changes[0].benchmark} changed by {format_change(changes[0].change)}"
    kind = "regression" if incident.cause == "commit" else "environment change"
    sentence = f"{incident.status.capitalize()} {kind} at {commit}, after {short_commit(incident.previous)}: {what}."
    sentence += f" {incident.reason[:1].upper()}{incident.reason[1:]}."
    if incident.environment:
        sentence += f" Meanwhile, {describe_changes(incident.environment)}."
    return sentence


class _IncidentFinder:
    """The steps of one history, gathered by commit, with the evidence about their causes."""

    def __init__(self, all_series: Sequence[BenchmarkSeries], min_change: float, evidence: Evidence) -> None:
        self._evidence = evidence
        changes = [
            (series, change)
            for series in all_series
            for change in series.fit.steps
            if exceeds_min_change(series, change.size, min_change)
        ]
        self.groups = gather_steps(changes, evidence.diffs)
        self._placed = {step.change: step for steps in self.groups for step in steps}
        self._run_sizes: dict[int, int] = {}
        jobs: dict[int, JobObservation] = {}
        for series in all_series:
            for job in series.jobs:
                jobs[job.id] = job
                self._run_sizes[job.id] = self._run_sizes.get(job.id, 0) + 1
        self.order = commit_order(jobs.values())

    def describe(self, step: Step) -> BenchmarkChange:
        if not (later := step.undone_by):
            return step.describe(None)
        at = self._placed[later].at if later in self._placed else later.at
        return step.describe(step.series.jobs[at].commit)

    def _is_whole_run(self, steps: list[Step]) -> bool:
        """Return whether most benchmarks of one job moved the same way."""
        moves = Counter((step.job.id, step.change.size > 0) for step in steps)
        return any(_MIN_RUN_SIZE <= self._run_sizes[job] < 2 * count for (job, _), count in moves.items())

    def _environment_changes(self, step: Step) -> list[EnvironmentChange]:
        return environment_changes(*map(self._evidence.environment_of, (step.previous_job, step.job)))

    def find_cause(self, steps: list[Step]) -> tuple[Cause, str]:
        """Return the cause of steps that share a range of commits and a job, and the reason."""
        diffs, first = self._evidence.diffs, steps[0]
        names = [step.series.benchmark for step in steps]
        if diffs and (reason := diffs.why_inert(first.commits, first.job.workflow, names)):
            return "environment", reason
        has_diff = diffs is not None and diffs.reach(first.commits, first.job.workflow) is not None
        if self._is_whole_run(steps):
            moved = any(change.kind in _PLATFORM_KINDS for change in self._environment_changes(first))
            if moved and not (diffs and diffs.sets_up_the_job(first.commits)):
                return "environment", "the whole run shifted when what it runs on changed"
        if has_diff:
            return "commit", "the diff can explain it"
        return "commit", "the diff could not be read, so only the statistics point to the commit"

    def incident(self, steps: list[Step], cause: Cause, reason: str) -> Incident:
        steps = _clearest_first(steps)
        incident = Incident(
            commit=steps[0].job.commit,
            previous=min((step.previous_job.commit for step in steps), key=self.order.__getitem__),
            cause=cause,
            reason=reason,
            whole_run=self._is_whole_run(steps),
            benchmarks=[self.describe(step) for step in steps],
            observations_before=_observations(steps, before=True),
            observations_after=_observations(steps, before=False),
            environment=self._environment_changes(steps[0]),
            good=steps[0].good_and_bad[0],
            bad=steps[0].good_and_bad[1],
            command=_bisect_command(steps[0]),
        )
        incident = self._evidence.review(incident)
        return replace(incident, sentence=_sentence(incident))


def find_incidents(
    all_series: Sequence[BenchmarkSeries], min_change: float, evidence: Evidence
) -> tuple[list[Incident], list[BenchmarkChange]]:
    """Return the incidents, newest first, and the improvements that commits made."""
    finder = _IncidentFinder(all_series, min_change, evidence)
    incidents: list[Incident] = []
    improvements: list[BenchmarkChange] = []
    for steps in sorted(finder.groups, key=lambda steps: -finder.order[steps[0].job.commit]):
        by_jobs: dict[tuple[int, int], list[Step]] = {}
        for step in _clearest_first(steps):
            by_jobs.setdefault((step.previous_job.id, step.job.id), []).append(step)
        by_cause: dict[Cause, list[Step]] = {"commit": [], "environment": []}
        reasons: dict[Cause, str] = {}
        for alike in by_jobs.values():
            cause, reason = finder.find_cause(alike)
            by_cause[cause] += alike
            reasons.setdefault(cause, reason)
        improvements += (finder.describe(step) for step in by_cause["commit"] if step.change.size < 0)
        by_cause["commit"] = [step for step in by_cause["commit"] if step.change.size > 0]
        incidents += (finder.incident(found, cause, reasons[cause]) for cause, found in by_cause.items() if found)
    return incidents, improvements
