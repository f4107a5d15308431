"""Turns the end of a search into a verdict, and says how it is known."""

import math
import statistics
from collections.abc import Sequence

from stoker.bisection.history import StoredHistory
from stoker.bisection.places import describe_place
from stoker.bisection.progress import Progress
from stoker.bisection.readings import TEST_IS_ABSENT
from stoker.results.environment import EnvironmentChange, describe_changes, environment_changes
from stoker.results.model import JobObservation
from stoker.store.results.bisections import BisectionRecord, BisectionResult, Verdict
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store
from stoker.verdicts.bisection.belief import Sample
from stoker.verdicts.bisection.search import Finding
from stoker.verdicts.explanations import join_names, short_commit
from stoker.wording import plural


def _count_failures(values: Sequence[float]) -> str:
    return f"{sum(values):.0f} of {len(values)} {'try' if len(values) == 1 else 'tries'}"


def _step_between(before: Sequence[Sample], after: Sequence[Sample]) -> float:
    """Return how much worse the later samples are, on the logarithmic scale. Those of one place are compared."""
    pairs = [(old, new) for old in before for new in after]
    alike = [(old, new) for old, new in pairs if old.place == new.place] or pairs
    return statistics.median(new.value - old.value for old, new in alike)


class VerdictWriter:
    """Words the result of one bisection."""

    def __init__(
        self,
        store: Store,
        bisection: BisectionRecord,
        progress: Progress,
        history: StoredHistory | None,
        min_change: float,
    ) -> None:
        self._store = store
        self._bisection = bisection
        self._progress = progress
        self._state = progress.state
        self._history = history
        self._min_step = math.log1p(min_change)
        self._subject = bisection.subject
        self._good, self._bad = short_commit(bisection.good), short_commit(bisection.bad)
        self._last = len(progress.commits.shas) - 1

    def result(self) -> BisectionResult | None:
        """Return the result, or None if more tries are needed."""
        if self._state.cannot_be_tried(0) or self._state.cannot_be_tried(self._last):
            return self._end_cannot_be_tried()
        match finding := self._state.finding:
            case Finding("commit" | "stretch"):
                return self._commit(finding)
            case Finding("always_fails"):
                values = [sample.value for sample in self._progress.samples]
                sentence = (
                    f"The environment is at fault, not a commit: {self._subject} now fails at the good commit "
                    f"{self._good} too, in {_count_failures(values)} of both commits."
                )
                return self._with_environment("environment", sentence, finding.confidence)
            case Finding("no_difference") if self._bisection.benchmark:
                return self._equally_fast(finding.confidence)
            case Finding("no_difference"):
                return self._fails_equally_often(finding.confidence)
        return None

    def stopped_early(self, reason: str) -> BisectionResult:
        candidates = self._state.candidates
        if self._state.is_comparing_ends:
            known = "It is not yet known whether the good and the bad commit differ."
        else:
            likeliest, chance = next(iter(candidates.items()))
            known = (
                f"{plural(len(candidates), 'commit')} may be at fault, and the likeliest is "
                f"{self._progress.commits.describe(likeliest)}, at {math.floor(100 * chance)}%."
            )
        return BisectionResult(
            "unsure",
            f"The bisection of {self._subject} stopped early, since {reason}. {known}",
            max(candidates.values()),
            candidates=self._candidates(),
            may_resume=True,
        )

    def _candidates(self) -> tuple[str, ...]:
        return tuple(self._progress.commits.shas[position] for position in self._state.candidates)

    def _change(self, step: float) -> str:
        """Format a step on the logarithmic scale as the change of the benchmark's value."""
        return f"{math.expm1(-step if self._progress.counted[0].higher_is_better else step):+.1%}"

    def _commit(self, finding: Finding) -> BisectionResult:
        commits, candidates = self._progress.commits, self._candidates()
        culprit = commits.positions[candidates[0]]
        before, after = self._progress.sides(culprit)
        if self._bisection.benchmark:
            effect = f"made {self._subject} worse"
            evidence = (
                f"it changed by {self._change(_step_between(before, after))}, over {len(after)} tries with that commit "
                f"and {len(before)} without"
            )
        else:
            effect = f"broke {self._subject}"
            with_it, without = ([sample.value for sample in side] for side in (after, before))
            evidence = f"it failed {_count_failures(with_it)} with that commit, and {_count_failures(without)} without"
            parents = {commits.shas[parent] for parent in commits.parents[culprit]}
            if {record.reason for record in self._progress.counted if record.sha in parents} == {TEST_IS_ABSENT}:
                effect = f"added, renamed or enabled {self._subject}"
                evidence = f"it did not run just before that commit, and failed {_count_failures(with_it)} with it"
        if finding.kind == "commit":
            sentence = f"The commit {commits.describe(culprit)} {effect}: {evidence}.{self._bad_places()}"
            return BisectionResult("commit", sentence, finding.confidence, candidates[0], candidates[:1])
        reason = next(record.reason for record in reversed(self._progress.tries) if record.outcome == "no_result")
        sentence = (
            f"One of {join_names(list(map(short_commit, candidates)), 5)} {effect}: {evidence}. They cannot be told "
            f"apart, since the commits between give no result: {reason}."
        )
        return BisectionResult("unsure", sentence, finding.confidence, candidates=candidates)

    def _bad_places(self) -> str:
        places = [describe_place(place) for place in self._progress.places if place in self._state.belief.bad_places]
        if not places:
            return ""
        return f" Tries fail more often on {join_names(places)} than elsewhere, which 'stoker sweep' can confirm."

    def _end_cannot_be_tried(self) -> BisectionResult | None:
        """If the bad commit gives no result, the good one is tried too, since both may have stopped building."""
        good, bad = self._bisection.good, self._bisection.bad
        last = {record.sha: record for record in self._progress.tries if record.outcome == "no_result"}
        if not self._state.cannot_be_tried(0):
            if not self._progress.values_at(0) and last[bad].has_failed_job:
                return None
            sentence = f"The bad commit {self._bad} gives no result for {self._subject}: {last[bad].reason}."
            advice = " Bisect that failure first." if last[bad].has_failed_job else ""
            return BisectionResult("unsure", sentence + advice)
        both_fail = self._state.cannot_be_tried(self._last) and last[good].has_failed_job and last[bad].has_failed_job
        if both_fail:
            sentence = (
                f"The environment is at fault, not a commit: the good commit {self._good} now fails too, before "
                f"{self._subject} has a result. There, {last[good].reason}."
            )
            return self._with_environment("environment", sentence, self._state.confidence_without_results)
        sentence = f"The good commit {self._good} gives no result for {self._subject}: {last[good].reason}."
        return self._with_environment("unsure", f"{sentence} Name another good commit.", 0)

    def _fails_equally_often(self, confidence: float) -> BisectionResult:
        good, bad = self._progress.values_at(0), self._progress.values_at(self._last)
        counts = f"{_count_failures(good)} at {self._good}, and {_count_failures(bad)} at {self._bad}"
        bad_places = self._state.belief.bad_places
        fails_elsewhere = any(sample.value and sample.place not in bad_places for sample in self._progress.samples)
        if self._bad_places() and not fails_elsewhere:
            sentence = f"The machine is at fault, not a commit: {self._subject} failed {counts}.{self._bad_places()}"
            return BisectionResult("environment", sentence, confidence)
        if any(good + bad):
            sentence = f"No commit is at fault, and {self._subject} is flaky: it failed {counts}.{self._bad_places()}"
            return self._with_environment("flaky", sentence, confidence)
        sentence = f"No commit is at fault: {self._subject} passed all {len(bad)} tries at the bad commit {self._bad}."
        history, bisection = self._history, self._bisection
        stored = (history.last_pass(bisection.good), history.last_failure(bisection.bad)) if history else (None, None)
        return self._has_passed(sentence, confidence, *stored, "It is flaky, or its cause has gone away.")

    def _equally_fast(self, confidence: float) -> BisectionResult:
        step = _step_between(*self._progress.sides(self._last))
        measured = f"{self._subject} differs by {self._change(step)} between {self._good} and {self._bad}"
        if step < -2 * self._min_step:
            return BisectionResult("unsure", f"The bad commit is the better one: {measured}.", confidence)
        today = self._progress.values_at(0)
        stored_good, stored_bad = (
            self._history.at(sha) if self._history else [] for sha in (self._bisection.good, self._bisection.bad)
        )
        if not stored_good:
            level = statistics.median(today)
            if statistics.median(abs(value - level) for value in today) < self._min_step:
                sentence = (
                    f"No commit is at fault: today, {measured}. No earlier result of {self._good} is stored. The "
                    "benchmark is steady, so if it was once better, the environment has changed."
                )
                return BisectionResult("environment", sentence, confidence)
            return BisectionResult("flaky", f"No commit is at fault, and it is noisy: today, {measured}.", confidence)
        good_job, earlier = min(stored_good, key=lambda stored: stored[1])
        bad_job, slow = max(stored_bad, key=lambda stored: stored[1], default=(None, earlier))
        if (shift := statistics.median(today) - earlier) > max(self._min_step, (slow - earlier) / 2):
            sentence = (
                f"The environment is at fault, not a commit: today, {measured}. The good commit is "
                f"{self._change(shift)} from its stored result."
            )
            return self._with_environment("environment", sentence, confidence, good_job)
        sentence = f"No commit is at fault: today, {measured}, and both are as good as before."
        return self._has_passed(
            sentence, confidence, good_job, bad_job, "The slow result was noise, or its cause is gone."
        )

    def _has_passed(
        self, sentence: str, confidence: float, good: JobObservation | None, bad: JobObservation | None, otherwise: str
    ) -> BisectionResult:
        """The trouble does not recur. The environment is blamed if a part of it changed then, and again since."""
        changed_again = {(change.kind, change.name) for change in self._changes_since(bad)}
        changes = [change for change in self._changes(good, bad) if (change.kind, change.name) in changed_again]
        if not changes:
            return BisectionResult("flaky", f"{sentence} {otherwise}", confidence)
        sentence += f" The environment was at fault: {describe_changes(changes)}, and that has changed again since."
        return BisectionResult("environment", sentence, confidence, environment=tuple(changes))

    def _changes(self, before: JobObservation | None, after: JobObservation | None) -> list[EnvironmentChange]:
        if not before or not after:
            return []
        return environment_changes(self._store.environments.of(before), self._store.environments.of(after))

    def _changes_since(self, stored: JobObservation | None) -> list[EnvironmentChange]:
        """Compare a stored job with a try of the same commit, on the same machine if there was one."""
        if not stored:
            return []
        jobs = (record.job for record in self._progress.tries if record.sha == stored.commit)
        tries = filter(None, (self._store.observations.find(stored.project, source_for_job(job)) for job in jobs))
        alike = (job for job in tries if job.job == stored.job)
        return self._changes(stored, max(alike, key=lambda job: job.machine == stored.machine, default=None))

    def _with_environment(
        self, verdict: Verdict, sentence: str, confidence: float, stored: JobObservation | None = None
    ) -> BisectionResult:
        """Add what has changed since `stored`, which by default is the last pass of either end."""
        if self._history and not self._bisection.benchmark:
            stored = self._history.last_pass(self._bisection.bad) or self._history.last_pass(self._bisection.good)
        if stored and (changes := self._changes_since(stored)):
            sentence += f" Since run {stored.run} of {short_commit(stored.commit)}, {describe_changes(changes)}."
            return BisectionResult(verdict, sentence, confidence, environment=tuple(changes))
        return BisectionResult(verdict, sentence, confidence)
