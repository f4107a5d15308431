"""The rows of a usage report, whose fields are the keys of its JSON, and how jobs add up to one. No I/O."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

Grouping = Literal["project", "workflow", "job", "runner"]
_Seconds = Annotated[float | None, Meta(description="In seconds. Null if no wait is known.")]


class UsageRow(Struct, kw_only=True):
    """What one project, workflow, job or runner used."""

    name: str
    project: str | None = None
    workflow: str | None = None
    jobs: int
    hours: Annotated[float, Meta(description="For how long the jobs ran, with or without GPUs.")]
    gpu_hours: Annotated[float, Meta(description="For how long they held GPUs, times the number of those.")]
    measured_gpu_hours: Annotated[float, Meta(description="The part of `gpu_hours` in jobs with utilisation samples.")]
    used_gpu_hours: Annotated[float | None, Meta(description="The part of that in which the GPUs worked.")]
    idle_share: Annotated[float | None, Meta(description="From 0 to 1. Null if nothing was measured.")]
    wait_p50: _Seconds
    wait_p95: _Seconds
    cost: Annotated[float | None, Meta(description="In dollars. Null if nothing was rented or has a price.")]
    flaky_jobs: int
    flaky_hours: float
    flaky_gpu_hours: float
    bad_machine_jobs: int
    bad_machine_hours: float
    bad_machine_gpu_hours: float
    packable_gpu_hours: Annotated[float, Meta(description="The part of `gpu_hours` that `pack = true` would save.")]


class PackingGain(Struct):
    """A job that had GPUs to itself, and could have shared them."""

    name: str
    project: str
    workflow: str
    runner: str
    gpu_hours: float
    packable_gpu_hours: float


class UsageReport(Struct):
    """Where GPU time and waiting went. The rows with the most GPU hours come first."""

    by: Grouping
    rows: list[UsageRow]
    total: UsageRow
    notes: Annotated[list[str], Meta(description="What the figures leave out or assume.")]
    packing: Annotated[list[PackingGain], Meta(description="The jobs that would gain from `pack = true`, most first.")]


class TimeSum(Struct):
    """A number of jobs, and the time that they took."""

    jobs: int = 0
    seconds: float = 0
    gpu_seconds: float = 0

    def add(self, jobs: int, seconds: float, gpu_seconds: float) -> None:
        self.jobs += jobs
        self.seconds += seconds
        self.gpu_seconds += gpu_seconds


class UsageSum:
    """The sums behind a row."""

    def __init__(self) -> None:
        self.times = {kind: TimeSum() for kind in ("all", "flaky", "machine")}
        self.measured_gpu_seconds = self.used_gpu_seconds = self.packable_gpu_seconds = 0.0
        self.waits: list[float] = []
        self.cost: float | None = None

    @property
    def hours_held_and_packable(self) -> tuple[float, float]:
        return self.times["all"].gpu_seconds / 3600, self.packable_gpu_seconds / 3600

    def charge(self, dollars: float) -> None:
        self.cost = (self.cost or 0) + dollars

    def merge(self, other: "UsageSum") -> None:
        for kind, time in other.times.items():
            self.times[kind].add(time.jobs, time.seconds, time.gpu_seconds)
        self.measured_gpu_seconds += other.measured_gpu_seconds
        self.used_gpu_seconds += other.used_gpu_seconds
        self.packable_gpu_seconds += other.packable_gpu_seconds
        self.waits += other.waits
        if other.cost is not None:
            self.charge(other.cost)

    def to_row(self, name: str, project: str | None = None, workflow: str | None = None) -> UsageRow:
        whole, flaky, machine = self.times.values()
        measured, waits = self.measured_gpu_seconds, sorted(self.waits)
        return UsageRow(
            name=name,
            project=project,
            workflow=workflow,
            jobs=whole.jobs,
            hours=whole.seconds / 3600,
            gpu_hours=whole.gpu_seconds / 3600,
            measured_gpu_hours=measured / 3600,
            used_gpu_hours=self.used_gpu_seconds / 3600 if measured else None,
            idle_share=max(0, 1 - self.used_gpu_seconds / measured) if measured else None,
            wait_p50=_percentile(waits, 0.5),
            wait_p95=_percentile(waits, 0.95),
            cost=self.cost,
            flaky_jobs=flaky.jobs,
            flaky_hours=flaky.seconds / 3600,
            flaky_gpu_hours=flaky.gpu_seconds / 3600,
            bad_machine_jobs=machine.jobs,
            bad_machine_hours=machine.seconds / 3600,
            bad_machine_gpu_hours=machine.gpu_seconds / 3600,
            packable_gpu_hours=self.packable_gpu_seconds / 3600,
        )


def _percentile(ascending: Sequence[float], share: float) -> float | None:
    """Interpolate between the two nearest values, so that the 50th percentile is the median."""
    if not ascending:
        return None
    index, fraction = divmod((len(ascending) - 1) * share, 1)
    lower, upper = ascending[int(index)], ascending[min(int(index) + 1, len(ascending) - 1)]
    return lower + (upper - lower) * fraction
