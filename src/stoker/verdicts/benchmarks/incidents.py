"""Turns the steps at each commit into one incident for each cause."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec.structs import replace

from stoker.results.environment import describe_changes, environment_changes
from stoker.results.model import commit_order
from stoker.verdicts.benchmarks.causes import CauseFinder, Evidence, Explanation
from stoker.verdicts.benchmarks.changes import BenchmarkChange, Incident, exceeds_min_change, format_change
from stoker.verdicts.benchmarks.drivers import driver_steps
from stoker.verdicts.benchmarks.recent import why_too_new
from stoker.verdicts.benchmarks.series import BenchmarkSeries
from stoker.verdicts.benchmarks.steps import Step, gather_steps
from stoker.verdicts.commands import bisect_line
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


def _bisect_command(file: str, job: str, good: str, bad: str, benchmark: str) -> str:
    return bisect_line(file, good, bad, ["--job", job, "--benchmark", benchmark]) if good != bad else ""


def _command_for(step: Step) -> str:
    job = step.job
    if not (job.workflow and job.job_key) or job.uncommitted or step.previous_job.uncommitted:
        return ""
    return _bisect_command(job.workflow, job.job_key, *step.good_and_bad, step.series.benchmark)


def command_to_show(incident: Incident, edits: Collection[str]) -> str:
    """Return the incident's command, with placeholders if its results name no workflow and job, as another CI's do.

    `edits` are the snapshots of uncommitted work, which cannot be bisected.
    """
    if incident.status == "confirmed" or incident.good in edits or incident.bad in edits:
        return ""
    benchmark = incident.benchmarks[0].benchmark
    return incident.command or _bisect_command("FILE", "ID", incident.good, incident.bad, benchmark)


def _sentence(incident: Incident, is_recent: bool) -> str:
    changes, commit = incident.benchmarks, short_commit(incident.commit)
    if changes[1:]:
        low, high = (format_change(pick(change.change for change in changes)) for pick in (min, max))
        what = f"{plural(len(changes), 'benchmark')} changed by {low if low == high else f'{low} to {high}'}"
    else:
        what = f"{changes[0].benchmark} changed by {format_change(changes[0].change)}"
    kind = "regression" if incident.cause == "commit" else "environment change"
    status = "Possible" if is_recent and incident.status == "suspected" else incident.status.capitalize()
    sentence = f"{status} {kind} at {commit}, after {short_commit(incident.previous)}: {what}."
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
        self._steps_by_series = {same[0].series: same for same in _group(self._explanations, lambda step: step.series)}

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

    def _incident(self, steps: list[Step], benchmarks: Collection[str], is_recent: bool = False) -> Incident | None:
        shown = _clearest_first(step for step in steps if step.series.benchmark in benchmarks)
        if not shown:
            return None
        clearest = shown[0]
        cause, reason = Explanation("commit", why_too_new(clearest)) if is_recent else self._explanations[clearest]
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
            command=_command_for(clearest),
        )
        incident = self._evidence.review(incident)
        return replace(incident, sentence=_sentence(incident, is_recent))

    def has_step(self, series: BenchmarkSeries, since: int = 0) -> bool:
        """Return whether a step of the series is reported, at the point `since` or later."""
        return any(step.at >= since for step in self._steps_by_series.get(series, ()))

    def incidents(self, benchmarks: Collection[str], recent: Iterable[Step]) -> tuple[list[Incident], list[Incident]]:
        """Return the incidents of these benchmarks, and those that are too new to tell. Both are newest first.

        The latter are made of the `recent` steps. One that a bisection has settled is no longer too new.
        """
        steps = (step for step in self._explanations if not self._is_improvement(step))
        groups = _group(steps, lambda step: (step.job.commit, self._explanations[step].cause))
        recent = (step for step in recent if not self.has_step(step.series, step.at))
        candidates = [(group, False) for group in groups]
        candidates += ((group, True) for group in _group(recent, lambda step: step.job.commit))
        candidates.sort(key=lambda candidate: -self._order[candidate[0][0].job.commit])
        incidents: list[Incident] = []
        too_new: list[Incident] = []
        for group, is_recent in candidates:
            if incident := self._incident(group, benchmarks, is_recent):
                (too_new if is_recent and incident.status == "suspected" else incidents).append(incident)
        return incidents, too_new

    def improvements(self, benchmarks: Collection[str]) -> list[BenchmarkChange]:
        """Return the improvements that commits made to these benchmarks."""
        steps = filter(self._is_improvement, self._explanations)
        return [self._describe(step) for step in steps if step.series.benchmark in benchmarks]
