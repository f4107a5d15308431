"""The findings of `stoker bench`, whose fields are the keys of its JSON."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from stoker.results.environment import EnvironmentChange
from stoker.results.model import BetterDirection
from stoker.verdicts.benchmarks.series import BenchmarkSeries
from stoker.wording import format_number

Z95 = 1.96

Cause = Literal["commit", "environment"]


class BenchmarkChange(Struct, frozen=True):
    """A change in the level of one benchmark, first measured at `commit`."""

    benchmark: str
    hardware: str
    commit: str
    previous: str
    """The commit measured before it. Any that were not measured lie between the two."""
    candidates: list[str]
    """The measured commits among which the change lies, with 95% confidence."""
    unit: str
    before: float
    after: float
    change: float
    interval: tuple[float, float]
    undone_by: str | None
    sentence: str


class Incident(Struct, frozen=True, kw_only=True):
    """One finding: the benchmarks that a commit made worse, or that changed there for a reason outside the commit."""

    commit: str
    previous: str
    """The commit measured before it. Any that were not measured lie between the two."""
    cause: Cause
    status: Literal["suspected", "confirmed"] = "suspected"
    """Statistics only raise a suspicion. An experiment confirms it."""
    reason: str
    """Why that is the cause, as a clause such as "no file changed"."""
    whole_run: bool
    """Whether most benchmarks of the job moved the same way."""
    benchmarks: list[BenchmarkChange]
    """The clearest change first."""
    observations_before: list[int]
    observations_after: list[int]
    """The ids of the jobs that measured these benchmarks just before the change, and at `commit`."""
    environment: list[EnvironmentChange]
    """What is known to differ between the jobs on the two sides."""
    good: str
    bad: str
    """The last commit that is surely before the change, and the first that is surely after it."""
    bisection: int | None = None
    """The bisection that confirmed the cause."""
    command: str
    """The `stoker bisect` that would confirm it. Empty if the workflow or the job is not known."""
    sentence: str = ""


class UnattributedChange(Struct, frozen=True):
    """A change that is not attributed to a commit: it is too recent to confirm, or affects only one machine."""

    benchmark: str
    hardware: str
    commit: str
    machine: str
    change: float
    sentence: str


class SeriesPoint(Struct):
    """One run of a benchmark."""

    observation: int
    """The id of the job's observation."""
    commit: str
    time: datetime
    branch: str
    machine: str
    boards: tuple[str, ...]
    driver: str
    throttled: bool
    value: float
    adjusted: float | None = None
    """The value as the average machine would have measured it. None for a run that was left out."""
    level: float | None = None
    outlier: bool = False


class SeriesSummary(Struct, frozen=True):
    """The runs of one benchmark on one kind of hardware, with its latest level and its noise."""

    benchmark: str
    hardware: str
    unit: str
    better: BetterDirection
    level: float | None
    noise: float | None
    points: list[SeriesPoint]


class BenchReport(Struct):
    """All findings about the benchmarks in one history."""

    branch: str = ""
    """The branch that was followed. Empty if the results name none, or if the user chose them."""
    incidents: list[Incident] = []
    """Newest first."""
    regressions: list[BenchmarkChange] = []
    """The benchmarks of the incidents whose cause is the commit."""
    improvements: list[BenchmarkChange] = []
    too_new: list[Incident] = []
    """One for each commit at which benchmarks look worse, in too few results to tell. Newest first."""
    unconfirmed: list[UnattributedChange] = []
    """The benchmarks of `too_new`."""
    machine_changes: list[UnattributedChange] = []
    series: list[SeriesSummary] = []
    notes: list[str] = []
    """What the history is too short to tell."""

    @property
    def has_long_series(self) -> bool:
        """Whether any series is long enough for its noise to be known, so that a lack of findings means something."""
        return any(line.noise is not None for line in self.series)


def format_value(value: float, unit: str = "") -> str:
    return f"{format_number(value, 4)} {unit}".rstrip()


def format_change(change: float) -> str:
    return f"{change:+.1%}"


def exceeds_min_change(series: BenchmarkSeries, cost: float, min_change: float) -> bool:
    """Return whether a difference in log cost is a change of at least the fraction `min_change`."""
    return abs(series.change(cost)) >= max(min_change, 1e-6)
