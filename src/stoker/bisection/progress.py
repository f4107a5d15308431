"""What a bisection knows after some of its tries."""

from collections.abc import Hashable, Sequence

from stoker.bisection.commit_range import Commits
from stoker.bisection.history import log_cost
from stoker.protocol.choices import SweepTarget
from stoker.store.results.bisections import TryRecord
from stoker.verdicts.bisection.belief import Sample
from stoker.verdicts.bisection.search import Search, SearchState


def _counted(tries: Sequence[TryRecord]) -> list[TryRecord]:
    """Throttled measurements are left out, unless throttling is the rule on these GPUs."""
    finished = [record for record in tries if record.has_result]
    steady = [record for record in finished if not record.throttled]
    return steady if 2 * len(steady) > len(finished) else finished


def _value(record: TryRecord) -> float:
    if record.value is None:
        return float(record.outcome == "failed")
    return log_cost(record.value, record.unit, record.higher_is_better)


class Progress:
    """The tries of a bisection, and the state of the search that follows from them."""

    def __init__(
        self,
        search: Search,
        commits: Commits,
        tries: Sequence[TryRecord],
        places: Sequence[SweepTarget],
        first_seen_on: Hashable,
    ) -> None:
        self.commits = commits
        self.tries = tries
        self.places = places
        in_range = [record for record in tries if record.sha in commits.positions]
        self.counted = _counted(in_range)
        self.samples = [Sample(commits.positions[record.sha], record.place, _value(record)) for record in self.counted]
        without_result = [commits.positions[record.sha] for record in in_range if record.outcome == "no_result"]
        self.state = SearchState(search, self.samples, without_result, places, first_seen_on)
        self._contains = search.contains

    def sides(self, culprit: int) -> tuple[list[Sample], list[Sample]]:
        """Return the samples of the commits that lack this one, and of those that have it."""
        without = [sample for sample in self.samples if not self._contains[sample.commit, culprit]]
        return without, [sample for sample in self.samples if self._contains[sample.commit, culprit]]

    def values_at(self, position: int) -> list[float]:
        return [sample.value for sample in self.samples if sample.commit == position]
