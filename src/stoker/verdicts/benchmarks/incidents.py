"""Turns the steps at each commit into one incident for each cause."""

import math
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec.structs import replace

from stoker.results.environment import describe_changes, environment_changes
from stoker.results.model import commit_order
from stoker.verdicts.benchmarks.causes import CauseFinder, Evidence, Explanation
from stoker.verdicts.benchmarks.changes import BenchmarkChange, Incident, exceeds_min_change, format_change
from stoker.verdicts.benchmarks.drivers import driver_steps
from stoker.verdicts.benchmarks.series import BenchmarkSeries
from stoker.verdicts.benchmarks.steps import Step, gather_steps
from stoker.verdicts.explanations import short_commit
from stoker.wording import plural

_FALSE_INCIDENTS_PER_SERIES = 0.01
_FALSE_INCIDENTS = 0.5
"""Bounds on the incidents that chance alone puts in a history: for each series, and however many there are."""


def _group(steps: Iterable[Step], key: Callable[[Step], object]) -> list[list[Step]]:
    groups: dict[object, list[Step]] = {}
    for step in steps:
        groups.setdefault(key(step), []).append(step)
    return list(groups.values())


def _clearest_first(steps: Iterable[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: -abs(step.change.size) / step.change.error)


def _observations(steps: list[Step], *, before: bool) -> list[int]:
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


class IncidentFinder:
    """Finds the incidents in the series of one history. `min_change` is a fraction."""

    def __init__(self, all_series: Sequence[BenchmarkSeries], min_change: float, evidence: Evidence) -> None:
        self._evidence = evidence
        jobs = [job for series in all_series for job in series.jobs]
        self._order = commit_order(jobs)
        allowed = min(_FALSE_INCIDENTS, _FALSE_INCIDENTS_PER_SERIES * len(all_series))
        self._threshold = math.log(len(jobs) / allowed) if jobs else 0
        changes = [
            (series, change)
            for series in all_series
            for change in series.fit.steps
            if exceeds_min_change(series, change.size, min_change)
        ]
        steps = [step for group in gather_steps(changes, evidence.diffs) for step in self._convincing(group)]
        self._causes = CauseFinder(all_series, steps, evidence)
        self._explanations: dict[Step, Explanation] = {}
        for alike in _group(steps, lambda step: (step.previous_job.id, step.job.id)):
            self._explanations |= self._causes.explain(alike)
        for step in (step for series in all_series for step in driver_steps(series)):
            if step.change.evidence > self._threshold and exceeds_min_change(step.series, step.change.size, min_change):
                reason = f"the driver went from {step.previous_job.driver} to {step.job.driver}"
                self._explanations[step] = Explanation("environment", reason)

    def _convincing(self, steps: list[Step]) -> list[Step]:
        """Keep a commit's steps in each direction in which at least one is beyond doubt.

        Their evidence is not added up, since benchmarks that run together are disturbed together.
        """
        directions = {step.change.size > 0 for step in steps if step.change.evidence > self._threshold}
        return [step for step in steps if (step.change.size > 0) in directions]

    def _describe(self, step: Step) -> BenchmarkChange:
        return step.describe(self._causes.undoing_commit(step))

    def _is_improvement(self, step: Step) -> bool:
        return self._explanations[step].cause == "commit" and step.change.size < 0

    def _incident(self, steps: list[Step], benchmarks: Collection[str]) -> Incident | None:
        shown = _clearest_first(step for step in steps if step.series.benchmark in benchmarks)
        if not shown:
            return None
        clearest = shown[0]
        cause, reason = self._explanations[clearest]
        good, bad = clearest.good_and_bad
        incident = Incident(
            commit=clearest.job.commit,
            previous=min((step.previous_job.commit for step in shown), key=self._order.__getitem__),
            cause=cause,
            reason=reason,
            whole_run=self._causes.is_whole_run(steps),
            benchmarks=[self._describe(step) for step in shown],
            observations_before=_observations(shown, before=True),
            observations_after=_observations(shown, before=False),
            environment=environment_changes(*map(self._evidence.environment_of, (clearest.previous_job, clearest.job))),
            good=good,
            bad=bad,
            command=_bisect_command(clearest),
        )
        incident = self._evidence.review(incident)
        return replace(incident, sentence=_sentence(incident))

    def incidents(self, benchmarks: Collection[str]) -> list[Incident]:
        """Return the incidents of these benchmarks, newest first."""
        steps = (step for step in self._explanations if not self._is_improvement(step))
        groups = _group(steps, lambda step: (step.job.commit, self._explanations[step].cause))
        groups.sort(key=lambda group: -self._order[group[0].job.commit])
        return [incident for group in groups if (incident := self._incident(group, benchmarks))]

    def improvements(self, benchmarks: Collection[str]) -> list[BenchmarkChange]:
        """Return the improvements that commits made to these benchmarks."""
        steps = filter(self._is_improvement, self._explanations)
        return [self._describe(step) for step in steps if step.series.benchmark in benchmarks]
