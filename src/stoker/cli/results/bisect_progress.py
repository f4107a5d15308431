"""Shows the progress of `stoker bisect`, and holds it to its budget."""

from collections.abc import Sequence
from typing import NamedTuple

from stoker.bisection.commit_range import Commits
from stoker.bisection.places import describe_place
from stoker.bisection.progress import Progress
from stoker.cli.workflows.foreground import ForegroundSession
from stoker.store.results.bisections import BisectionRecord, TryRecord
from stoker.verdicts.explanations import short_commit
from stoker.wording import format_duration, one_line, plural

_WORTH_NAMING = 0.25


class Budget(NamedTuple):
    """What one command may spend. A resumed bisection gets it anew."""

    tries: int
    gpu_seconds: float


def _outlook(progress: Progress) -> str:
    state = progress.state
    if state.is_comparing_ends:
        return f"The ends differ with a probability of {min(state.ends_differ, 0.99):.0%}."
    likeliest, chance = next(iter(state.candidates.items()))
    if chance < _WORTH_NAMING:
        return f"{plural(len(state.candidates), 'candidate')} left."
    return f"The likeliest is {short_commit(progress.commits.shas[likeliest])}, at {min(chance, 0.99):.0%}."


class TerminalOverseer:
    """The `Overseer` of a bisection that a user is waiting for."""

    def __init__(self, session: ForegroundSession, budget: Budget, earlier_tries: Sequence[TryRecord]) -> None:
        self._session = session
        self._budget = budget
        self._earlier = len(earlier_tries)

    def announce(self, record: BisectionRecord, commits: Commits) -> None:
        ends = f"{short_commit(record.good)}..{short_commit(record.bad)}"
        resumed = f" It goes on after try {self._earlier}." if self._earlier else ""
        what = f"{one_line(record.subject)}, over {plural(len(commits.shas) - 1, 'commit')} ({ends})"
        self._session.show_message(f"Bisection {record.id}: {what}.{resumed}")

    def why_stop(self, tries: Sequence[TryRecord]) -> str:
        own = tries[self._earlier :]
        if self._session.interrupts:
            return "it was interrupted"
        if sum(max(1, record.executions) for record in own) >= self._budget.tries:
            return f"it reached --max-tries {self._budget.tries}"
        if sum(record.gpu_seconds for record in own) >= self._budget.gpu_seconds:
            return f"it used the {format_duration(self._budget.gpu_seconds)} of GPU time that --max-hours allows"
        return ""

    def must_wait(self, tries: Sequence[TryRecord]) -> bool:
        return False

    def try_ended(self, record: TryRecord, progress: Progress) -> None:
        number = next(number for number, other in enumerate(progress.tries, 1) if other.id == record.id)
        run = f" (run {record.run})" if record.run else ""
        place = f" on {describe_place(record.place)}" if record.place else ""
        line = f"Try {number}{run}: {short_commit(record.sha)}{place} {record.describe()}. {_outlook(progress)}"
        self._session.show_message(one_line(line))
