"""Decides whether the commit or the environment caused a step.

The commit stays the suspect unless there is evidence against it. That most benchmarks moved together is not enough,
since a commit in a project's core does that too.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stoker.results.environment import Environment, environment_changes
from stoker.results.model import JobObservation
from stoker.verdicts.benchmarks.change_points import MIN_SEGMENT_LENGTH
from stoker.verdicts.benchmarks.changes import Cause, Incident
from stoker.verdicts.benchmarks.diffs import Diffs
from stoker.verdicts.benchmarks.run_noise import MIN_RUN_SIZE
from stoker.verdicts.benchmarks.series import BenchmarkSeries
from stoker.verdicts.benchmarks.steps import UNDONE_SHARE, Step

_PLATFORM_KINDS = ("image", "toolkit", "system")
"""The parts of an environment that every benchmark runs on. The driver is part of a job's place instead."""
_BEYOND_THE_RUN = 3
"""A benchmark that got worse by this many times the shift of its run has a cause of its own."""
_MANY_SLOW_SPELLS = 3
"""A run that slowed down and recovered so often is suspected of doing so by itself, whatever the diffs hold."""


@dataclass(frozen=True)
class Evidence:
    """What is known of a history besides its values. With none of it, the statistics decide alone."""

    diffs: Diffs | None = None
    environment_of: Callable[[JobObservation], Environment | None] = lambda job: None
    review: Callable[[Incident], Incident] = lambda incident: incident
    """Applies what experiments have shown. The sentence and the report's `regressions` follow from its result."""


class Explanation(NamedTuple):
    """The fields of an incident that say why it happened."""

    cause: Cause
    reason: str


class CauseFinder:
    """Explains the steps of one history. Its methods take steps that lie between the same two jobs."""

    def __init__(self, all_series: Sequence[BenchmarkSeries], steps: Iterable[Step], evidence: Evidence) -> None:
        self._evidence = evidence
        self._run_sizes = Counter(job.id for series in all_series for job in series.jobs)
        self._placed = {step.change: step for step in steps}
        self._undone = [step for step in self._placed.values() if step.change.size > 0 and self._return_of(step)]
        self._slow_spells = self._shifted_jobs(self._undone)

    def _shifted_jobs(self, steps: Iterable[Step]) -> set[int]:
        """Return the jobs in which most benchmarks moved the same way."""
        moves = Counter((step.job.id, step.change.size > 0) for step in steps)
        return {job for (job, _), count in moves.items() if MIN_RUN_SIZE <= self._run_sizes[job] < 2 * count}

    def is_whole_run(self, steps: Iterable[Step]) -> bool:
        return bool(self._shifted_jobs(steps))

    def undoing_commit(self, step: Step) -> str | None:
        if not (later := step.undone_by):
            return None
        return step.series.jobs[self._placed.get(later, later).at].commit

    def _return_of(self, step: Step) -> Step | None:
        """Return the later step that went from this one's new level back to its old one."""
        later, change = step.undone_by, step.change
        if not later:
            return None
        mismatch = max(abs(later.before - change.after), abs(later.after - change.before))
        return self._placed.get(later) if mismatch < UNDONE_SHARE * abs(change.size) else None

    def _why_inert(self, steps: Sequence[Step]) -> str:
        diffs, first = self._evidence.diffs, steps[0]
        names = [step.series.benchmark for step in steps]
        return diffs.why_inert(first.commits, first.job.workflow, names) if diffs else ""

    def _ended_by_itself(self, steps: Sequence[Step]) -> bool:
        """Return whether every slowdown ended at a commit that cannot explain that."""
        returns: dict[object, list[Step]] = {}
        for step in steps:
            if step.change.size > 0:
                if not (back := self._return_of(step)):
                    return False
                returns.setdefault(back.commits, []).append(back)
        return bool(returns) and all(map(self._why_inert, returns.values()))

    def _platform_changed(self, step: Step) -> bool:
        """Return whether something that every benchmark runs on had one version before a step, and another after.

        Several jobs on each side must agree, since machines differ, and some projects build an image for each commit.
        """
        environment_of, jobs = self._evidence.environment_of, step.series.jobs
        pairs = zip(jobs[step.previous :: -1], jobs[step.at : step.at + MIN_SEGMENT_LENGTH], strict=False)
        changes = [set(environment_changes(environment_of(old), environment_of(new))) for old, new in pairs]
        return any(change.kind in _PLATFORM_KINDS for change in set.intersection(*changes))

    def _is_diff_known(self, step: Step) -> bool:
        diffs = self._evidence.diffs
        return diffs is not None and diffs.reach(step.commits, step.job.workflow) is not None

    @cached_property
    def _run_flips(self) -> bool:
        """Whether the whole run has had more slow spells than regressions and their fixes would explain."""
        if len(self._slow_spells) >= _MANY_SLOW_SPELLS:
            return True
        spells = [[step for step in self._undone if step.job.id == job] for job in self._slow_spells]
        return len(spells) > 1 and not all(
            self._is_diff_known(steps[0]) and not self._why_inert(steps) and not self._ended_by_itself(steps)
            for steps in spells
        )

    def _why_the_run_shifted(self, step: Step) -> str:
        """Return why a shift of the whole run is not the commit's doing, or an empty string if it may be."""
        diffs = self._evidence.diffs
        if self._platform_changed(step) and not (diffs and diffs.sets_up_the_job(step.commits)):
            return "the whole run shifted when what it runs on changed"
        if step.job.id in self._slow_spells and self._run_flips:
            doubt = "the diff could explain it too" if self._is_diff_known(step) else "its diff could not be read"
            return f"the whole run slowed down and recovered, as it has at other times, but {doubt}"
        return ""

    def explain(self, steps: Sequence[Step]) -> dict[Step, Explanation]:
        """Return the cause of each step."""
        if reason := self._why_inert(steps):
            return dict.fromkeys(steps, Explanation("environment", reason))
        if self._ended_by_itself(steps):
            return dict.fromkeys(steps, Explanation("environment", "it ended again without a change to the code"))
        first = steps[0]
        if self._is_diff_known(first):
            commit = Explanation("commit", "the diff can explain it")
        else:
            commit = Explanation("commit", "the diff could not be read, so only the statistics point to the commit")
        if not (self.is_whole_run(steps) and (reason := self._why_the_run_shifted(first))):
            return dict.fromkeys(steps, commit)
        limit = _BEYOND_THE_RUN * max(0, statistics.median(step.change.size for step in steps))
        return {step: commit if step.change.size > limit else Explanation("environment", reason) for step in steps}
