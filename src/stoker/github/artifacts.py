"""Finds the reports in a run's artifacts, and downloads no more than it must."""

import tempfile
from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from stoker.github import jobs as listing
from stoker.github.actions import Actions, Artifact, Job, Run
from stoker.github.client import RefusedError, TooLargeError
from stoker.github.progress import Counts, Watcher
from stoker.reports.archives import reports_in
from stoker.reports.duplicates import distinct
from stoker.reports.readers import read, warning
from stoker.results.model import Observation, Report
from stoker.store.results.imports import Imports
from stoker.store.store import Store

BARREN_AFTER = 10
_MOST_REMEMBERED = 1_000_000
"""Results of one run that stay in memory, to know them again in a merged report."""


class ArtifactChoice(Struct, frozen=True):
    names: tuple[str, ...]
    """Globs. With none, every artifact that may hold a report."""
    largest: int
    budget: int
    """Bytes, for one import."""

    @property
    def key(self) -> str:
        return repr((sorted(self.names), self.largest))


def _went_well(run: Run) -> bool:
    """Only then is an artifact as it usually is: a failure may leave no report, or be the one case that does."""
    return run.conclusion == "success" and run.run_attempt == 1


class ArtifactReader:
    def __init__(
        self, actions: Actions, store: Store, project: str, choice: ArtifactChoice, counts: Counts, watcher: Watcher
    ) -> None:
        self.choice = choice
        self.stopped = False
        """No more is downloaded in this import."""
        self._actions = actions
        self._store = store
        self._project = project
        self._imports = Imports(store.database, project)
        self._counts = counts
        self._watcher = watcher
        self._remembered: dict[int, list[Report]] = {}

    def wanted(self, run: Run) -> list[Artifact]:
        return [artifact for artifact in self._actions.artifacts(run) if self._wants(run, artifact)]

    def _wants(self, run: Run, artifact: Artifact) -> bool:
        names, counts = self.choice.names, self._counts.artifacts
        if self._imports.has_artifact(artifact.id):
            return False
        if names and not any(fnmatchcase(artifact.name.lower(), name.lower()) for name in names):
            return False
        if artifact.expired:
            counts.expired += 1
        elif artifact.size_in_bytes > self.choice.largest:
            counts.too_large += 1
        elif not names and _went_well(run) and self._imports.is_barren(listing.kind(artifact), BARREN_AFTER):
            counts.passed_over += 1
        else:
            return True
        return False

    def add(self, run: Run, artifacts: Sequence[Artifact], jobs: Sequence[Job], seen: dict[int, Observation]) -> None:
        """`seen` has each job's observation, by the job's id."""
        makers = {artifact.id: listing.maker(artifact, jobs) for artifact in artifacts}
        self._remembered = {}
        alone: list[Observation] = []
        # In the order of their last uploads, so that a job that gathers reports comes after those that made them.
        last = {job.id: artifact for artifact in artifacts if (job := makers[artifact.id])}
        for artifact in artifacts:
            if (job := makers[artifact.id]) is None:
                alone.append(listing.observe_alone(self._project, run, artifact, jobs))
                self._add_to(run, alone[-1], [artifact], [one.id for one in seen.values()])
                self._counts.artifacts.job_unknown += bool(alone[-1].id)
            elif last[job.id] is artifact:
                if others := [seen[one.id] for one in listing.gathered_by(job, jobs)]:
                    others += alone
                made = [one for one in artifacts if makers[one.id] is job]
                self._add_to(run, seen[job.id], made, [one.id for one in others])

    def _add_to(self, run: Run, observation: Observation, artifacts: Sequence[Artifact], others: list[int]) -> None:
        """A job's artifacts are stored together, since two may tell of the same tests. What `others` told is left."""
        held = [(artifact, reports) for artifact in artifacts if (reports := self._reports(artifact)) is not None]
        copied = self._imports.digests(others)
        borrowed = [report for other in others for report in self._remembered.get(other, ())]
        found = distinct((report for _, reports in held for report in reports if report.digest not in copied), borrowed)
        with self._store.database.transaction():
            new = self._store.results.add(observation, found) if found else []
            for artifact, reports in held:
                kind = listing.kind(artifact) if reports or _went_well(run) else ""
                self._imports.add_artifact(artifact.id, run.created_at.timestamp(), kind, len(reports))
        if sum(len(report.tests) for kept in self._remembered.values() for report in kept) < _MOST_REMEMBERED:
            self._remembered[observation.id] = new
        self._counts.reports += len(new)
        for report in new:
            if report.problem:
                self._watcher.warn(f"run {run.id}: {warning(report)}")

    def _reports(self, artifact: Artifact) -> list[Report] | None:
        """None if it was not downloaded."""
        counts = self._counts.artifacts
        if counts.bytes >= self.choice.budget:
            self._stop("--max-download is reached; the next import goes on with the artifacts that are left")
        if self.stopped:
            return None
        with tempfile.TemporaryFile(dir=self._store.home) as file:
            try:
                self._actions.download(artifact, file, self.choice.largest)
            except TooLargeError:
                counts.too_large += 1
                return None
            except RefusedError as error:
                if error.code in (401, 403):
                    self._stop(f"the token may not download artifacts ({error.message}); let it read 'Actions'")
                elif error.code in (404, 410):
                    counts.expired += 1
                else:
                    self._watcher.warn(f"artifact {artifact.name} is left out: {error.message}")
                return None
            finally:
                counts.bytes += file.tell()
            counts.read += 1
            file.seek(0)
            is_zip = file.read(2) == b"PK"  # `archive: false` uploads one file as it is
            file.seek(0)
            found = reports_in(file, artifact.name) if is_zip else [read(file, artifact.name)]
        return [report for report in found if report and not report.parts]  # one with parts tells of other jobs

    def _stop(self, why: str) -> None:
        if not self.stopped:
            self.stopped = True
            self._watcher.warn(why)
