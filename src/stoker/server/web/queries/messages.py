"""What the web server and the query worker send to each other."""

from typing import Literal

from msgspec import Raw, Struct

from stoker.config.health import VerdictsConfig
from stoker.store.history.queries import PublicScope
from stoker.store.usage.rows import Grouping

ResultsView = Literal["blame", "heatmap", "trends", "charts"]


class CausesQuery(Struct, frozen=True, tag=True):
    """Asks for the likely cause of each of these failed jobs."""

    project: str
    jobs: tuple[int, ...]


class TelemetryQuery(Struct, frozen=True, tag=True):
    """Asks for the charts of a job's GPUs."""

    job: int


class ResultsQuery(Struct, frozen=True, tag=True):
    """Asks for an analysis of a project's test results or benchmarks."""

    view: ResultsView
    project: str
    days: int | None
    by_hand: bool
    branch: str
    """If it is empty, tests are analysed on all branches, and benchmarks on the default one."""
    public: PublicScope | None
    verdicts: VerdictsConfig


class DiffQuery(Struct, frozen=True, tag=True):
    """Asks what differs between two runs. Each is an id and an attempt."""

    before: tuple[int, int]
    after: tuple[int, int]
    min_change: float


class UsageQuery(Struct, frozen=True, tag=True):
    """Asks for the usage of these projects, or with None of all."""

    by: Grouping
    projects: tuple[str, ...] | None
    days: int | None
    settings: str
    """From `encode_runner_settings`."""


Query = CausesQuery | TelemetryQuery | ResultsQuery | DiffQuery | UsageQuery


class QueryResult(Struct, tag=True):
    """The result of a query that succeeded, as JSON of the type that the caller expects."""

    value: Raw


class QueryFailure(Struct, tag=True):
    """A StokerError that the worker raised."""

    message: str
    hint: str
    is_machine_error: bool
