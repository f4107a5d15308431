"""Gathers the steps of all series by commit.

Noise blurs where a step lies, so one commit's steps would be scattered over its neighbours if each series were read
alone. The commit that suits the most steps best takes all that fit it, and that is repeated until none is left.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stoker.results.model import JobObservation
from stoker.verdicts.benchmarks.change_points import LevelChange
from stoker.verdicts.benchmarks.changes import Z95, BenchmarkChange, format_change, format_value
from stoker.verdicts.benchmarks.diffs import CommitRange, Diffs, Reach
from stoker.verdicts.benchmarks.series import BenchmarkSeries
from stoker.verdicts.explanations import short_commit
from stoker.wording import plural

UNDONE_SHARE = 0.25
"""A step is undone once less than this share of it is left."""
_SHARED_COMMIT_BONUS = 4.0
"""The log of the odds that nearby steps of two series share a commit, against lying at two particular ones."""
_INERT_PENALTY = 3.0
"""The log of the odds that a step lies at a commit that changed code, against one that changed none."""


@dataclass(frozen=True, eq=False)
class Step:
    """A step of one series, placed at the point `at`. `previous` is the last point on the old level."""

    series: BenchmarkSeries
    change: LevelChange
    previous: int
    at: int

    @property
    def job(self) -> JobObservation:
        return self.series.jobs[self.at]

    @property
    def previous_job(self) -> JobObservation:
        return self.series.jobs[self.previous]

    @property
    def commits(self) -> CommitRange:
        return self.previous_job.commit, self.job.commit

    @property
    def _span(self) -> tuple[int, int]:
        """The first and the last point at which the step may lie."""
        earliest, latest = self.change.likely_range
        return min(self.at, earliest), max(self.at, latest)

    @property
    def good_and_bad(self) -> CommitRange:
        """The last commit that is surely before the step, and the first that is surely after it."""
        first, last = self._span
        return self.series.jobs[min(first - 1, self.previous)].commit, self.series.jobs[last].commit

    @property
    def undone_by(self) -> LevelChange | None:
        """The later step that took back most of this one."""
        change = self.change
        later = (step for step in self.series.fit.steps if step.at > change.at)
        return next((step for step in later if (step.after - change.before) / change.size < UNDONE_SHARE), None)

    def describe(self, undone_by: str | None) -> BenchmarkChange:
        series, size = self.series, self.change.size
        before, after = series.value(self.change.before), series.value(self.change.after)
        first, last = self._span
        candidates = list(dict.fromkeys(job.commit for job in series.jobs[first : last + 1]))
        low, high = series.change_between(size, Z95 * self.change.error)
        sentence = (
            f"{series.title} got {'worse' if size > 0 else 'better'} at {short_commit(self.job.commit)}: "
            f"{format_value(before)} to {format_value(after, series.unit)} "
            f"({format_change(series.change(size))}, between {format_change(low)} and {format_change(high)})"
        )
        if candidates[1:]:
            sentence += (
                f"; it could be any of {plural(len(candidates), 'commit')}, "
                f"from {short_commit(candidates[0])} to {short_commit(candidates[-1])}"
            )
        if undone_by:
            sentence += f"; {short_commit(undone_by)} undid it"
        return BenchmarkChange(
            benchmark=series.benchmark,
            hardware=series.hardware,
            commit=self.job.commit,
            previous=self.previous_job.commit,
            candidates=candidates,
            unit=series.unit,
            before=before,
            after=after,
            change=series.change(size),
            interval=(low, high),
            undone_by=undone_by,
            sentence=f"{sentence}.",
        )


def _placements(series: BenchmarkSeries, change: LevelChange) -> Iterator[tuple[Step, float]]:
    """Yield each plausible placement of a step, with how much it speaks for that commit."""
    for at, log_likelihood in change.positions.items():
        if log_likelihood > -_SHARED_COMMIT_BONUS:
            yield Step(series, change, at - 1, at), log_likelihood + _SHARED_COMMIT_BONUS


def gather_steps(changes: Sequence[tuple[BenchmarkSeries, LevelChange]], diffs: Diffs | None) -> list[list[Step]]:
    """Place each step at a commit, and return the steps of each commit. This has `diffs` read what it will need."""
    support: dict[str, dict[Step, float]] = defaultdict(dict)
    for series, change in changes:
        for step, weight in _placements(series, change):
            support[step.job.commit][step] = weight
    penalty = dict.fromkeys(support, 0.0)
    if diffs:
        diffs.read({step.commits for steps in support.values() for step in steps})
        for commit, steps in support.items():
            ranges = {(step.commits, step.job.workflow) for step in steps}
            if all(diffs.reach(*each) in (Reach.NONE, Reach.TESTS) for each in ranges):
                penalty[commit] = _INERT_PENALTY
    scores = {commit: sum(steps.values()) - penalty[commit] for commit, steps in support.items()}
    groups: list[list[Step]] = []
    placed: set[LevelChange] = set()
    while scores:
        commit = max(scores, key=scores.__getitem__)
        remaining = {step: weight for step, weight in support[commit].items() if step.change not in placed}
        if len(remaining) < len(support[commit]):  # scores only fall, so each is corrected when it comes first
            support[commit], scores[commit] = remaining, sum(remaining.values()) - penalty[commit]
            continue
        del scores[commit]
        if remaining:
            groups.append(list(remaining))
            placed.update(step.change for step in remaining)
    return groups
