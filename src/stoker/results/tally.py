"""Merges the test reports of one job."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct, field

from stoker.results.model import ParsedReport


class JobTally(Struct):
    """The results of one job's tests, by test number."""

    passes: Counter[int] = field(default_factory=Counter)
    failures: Counter[int] = field(default_factory=Counter)
    seconds: dict[int, float] = {}
    """Each test's duration, summed over its runs. Every test that ran is here."""
    skipped: set[int] = set()
    messages: dict[int, str] = {}
    """The first failure message of each test."""

    def add(self, report: ParsedReport, numbers: Sequence[int]) -> None:
        """Add a report. `numbers` holds the number of each of `report.tests`."""
        seconds: Sequence[float] = report.seconds
        failed = [numbers[index] for index in report.failures]
        for test, message in zip(failed, report.failures.values(), strict=True):
            self.messages.setdefault(test, message)
        if skipped := set(report.skipped):
            self.skipped.update(numbers[index] for index in skipped)
            seconds = [value for index, value in enumerate(seconds) if index not in skipped]
            numbers = [test for index, test in enumerate(numbers) if index not in skipped]
        self.failures.update(failed)
        self.passes.update(numbers)
        self.passes.subtract(failed)
        durations = dict(zip(numbers, seconds, strict=True))
        if self.seconds or len(durations) < len(numbers):
            for test, value in zip(numbers, seconds, strict=True):
                self.seconds[test] = self.seconds.get(test, 0) + value
        else:
            self.seconds = durations

    def usual_passes(self) -> int:
        """Return the most common number of passes among the tests that passed."""
        counts = Counter(self.passes.values())
        counts.pop(0, None)
        return counts.most_common(1)[0][0] if counts else 1

    def unusual(self, rounds: int) -> list[int]:
        """Return the tests that did anything other than pass `rounds` times."""
        return sorted({test for test, count in self.passes.items() if count != rounds} | self.failures.keys())
