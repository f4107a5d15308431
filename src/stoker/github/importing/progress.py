"""What an import has done so far. The field names are keys of `stoker import --json`."""

from typing import Protocol

from msgspec import Struct, field


class RunCounts(Struct):
    """The listed runs, by what became of them."""

    imported: int = 0
    known: int = 0
    unfinished: int = 0
    failed: int = 0

    @property
    def total(self) -> int:
        return self.imported + self.known + self.unfinished + self.failed


class ArtifactCounts(Struct):
    """The listed artifacts, by what became of them."""

    read: int = 0
    bytes: int = 0
    job_unknown: int = 0
    """Of those read, the ones that hold reports but whose job could not be determined."""
    expired: int = 0
    too_large: int = 0
    passed_over: int = 0
    """Skipped because others of the same name never held a report."""


class ImportCounts(Struct):
    """The totals of one import."""

    runs: RunCounts = field(default_factory=RunCounts)
    jobs: int = 0
    reports: int = 0
    artifacts: ArtifactCounts = field(default_factory=ArtifactCounts)


class ProgressDisplay(Protocol):
    """Shows an import's progress and warnings to the user."""

    def update(self, counts: ImportCounts, expected_runs: int) -> None: ...

    def warn(self, message: str) -> None: ...
