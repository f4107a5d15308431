"""Imports the reports in a run's artifacts, and downloads no more than it must."""

import tempfile
from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from stoker.github.errors import GitHubRefusedError, ReplyTooLargeError
from stoker.github.importing.actions import ActionsApi, GitHubArtifact, GitHubJob, GitHubRun
from stoker.github.importing.jobs import artifact_observation, find_uploader, jobs_collected_by, name_pattern
from stoker.github.importing.progress import ImportCounts, ProgressDisplay
from stoker.reports.archives import read_reports
from stoker.reports.duplicates import remove_duplicates
from stoker.reports.readers import format_warning, read
from stoker.results.model import JobObservation, ParsedReport
from stoker.store.results.imports import ImportProgress
from stoker.store.store import Store

SKIP_AFTER_EMPTY = 10
"""An artifact name is skipped once so many artifacts of that name have held no report."""
_MAX_REMEMBERED_TESTS = 1_000_000
"""How many test results of one run stay in memory, so that they can be recognised in a merged report."""


class ArtifactFilter(Struct, frozen=True):
    """Which artifacts an import downloads."""

    names: tuple[str, ...]
    """Globs. With none, every artifact that may hold a report is downloaded."""
    max_artifact_bytes: int
    max_total_bytes: int

    @property
    def key(self) -> str:
        """Stored with each imported run, so that an import with another filter looks at its artifacts again."""
        return repr((sorted(self.names), self.max_artifact_bytes))


def _passed_first_time(run: GitHubRun) -> bool:
    """Only such a run's artifacts are typical: a failure may leave no report, or be the only case that leaves one."""
    return run.conclusion == "success" and run.run_attempt == 1


class ArtifactImporter:
    """Downloads artifacts, and stores their reports with the jobs that uploaded them."""

    def __init__(
        self,
        api: ActionsApi,
        store: Store,
        project: str,
        artifact_filter: ArtifactFilter,
        counts: ImportCounts,
        display: ProgressDisplay,
    ) -> None:
        self.filter = artifact_filter
        self.stopped = False
        """Nothing more is downloaded in this import."""
        self._api = api
        self._store = store
        self._project = project
        self._imports = ImportProgress(store.database, project)
        self._counts = counts
        self._display = display
        self._remembered: dict[int, list[ParsedReport]] = {}
        """The current run's new reports, by the id of their observation."""

    def list_wanted(self, run: GitHubRun) -> list[GitHubArtifact]:
        return [artifact for artifact in self._api.artifacts(run) if self._is_wanted(run, artifact)]

    def _is_wanted(self, run: GitHubRun, artifact: GitHubArtifact) -> bool:
        """Decide whether to download an artifact, and count the reason if not."""
        names, counts = self.filter.names, self._counts.artifacts
        if self._imports.has_artifact(artifact.id):
            return False
        if names and not any(fnmatchcase(artifact.name.lower(), name.lower()) for name in names):
            return False
        if artifact.expired:
            counts.expired += 1
        elif artifact.size_in_bytes > self.filter.max_artifact_bytes:
            counts.too_large += 1
        elif (
            not names
            and _passed_first_time(run)
            and self._imports.never_holds_reports(name_pattern(artifact), SKIP_AFTER_EMPTY)
        ):
            counts.passed_over += 1
        else:
            return True
        return False

    def import_artifacts(
        self,
        run: GitHubRun,
        artifacts: Sequence[GitHubArtifact],
        jobs: Sequence[GitHubJob],
        observations: dict[int, JobObservation],
    ) -> None:
        """Import a run's artifacts. `observations` has each job's observation, by the job's id."""
        uploaders = {artifact.id: find_uploader(artifact, jobs) for artifact in artifacts}
        self._remembered = {}
        without_job: list[JobObservation] = []
        # Jobs are handled at their last upload, so that one that collects reports comes after those that made them.
        last_uploads = {job.id: artifact for artifact in artifacts if (job := uploaders[artifact.id])}
        for artifact in artifacts:
            job = uploaders[artifact.id]
            if job is None:
                observation = artifact_observation(self._project, run, artifact, jobs)
                without_job.append(observation)
                self._store_reports(run, observation, [artifact], list(observations.values()))
                if observation.id:
                    self._counts.artifacts.job_unknown += 1
            elif last_uploads[job.id] is artifact:
                possible_sources = [observations[other.id] for other in jobs_collected_by(job, jobs)]
                if possible_sources:
                    possible_sources += without_job
                uploaded = [other for other in artifacts if uploaders[other.id] is job]
                self._store_reports(run, observations[job.id], uploaded, possible_sources)

    def _store_reports(
        self,
        run: GitHubRun,
        observation: JobObservation,
        artifacts: Sequence[GitHubArtifact],
        possible_sources: list[JobObservation],
    ) -> None:
        """Store the reports of one job's artifacts together, since two of them may cover the same tests.

        Reports that were copied or merged from one of the `possible_sources` are left out.
        """
        downloaded = []
        for artifact in artifacts:
            if (reports := self._download_reports(artifact)) is not None:
                downloaded.append((artifact, reports))
        source_ids = [source.id for source in possible_sources]
        known_digests = self._imports.digests(source_ids)
        known_reports = [report for source_id in source_ids for report in self._remembered.get(source_id, ())]
        not_copied = (report for _, reports in downloaded for report in reports if report.digest not in known_digests)
        found = remove_duplicates(not_copied, known_reports)
        with self._store.database.transaction():
            new = self._store.results.add(observation, found) if found else []
            for artifact, reports in downloaded:
                pattern = name_pattern(artifact) if reports or _passed_first_time(run) else ""
                self._imports.add_artifact(artifact.id, run.created_at.timestamp(), pattern, len(reports))
        if sum(len(report.tests) for kept in self._remembered.values() for report in kept) < _MAX_REMEMBERED_TESTS:
            self._remembered[observation.id] = new
        self._counts.reports += len(new)
        for report in new:
            if report.problem:
                self._display.warn(f"run {run.id}: {format_warning(report)}")

    def _download_reports(self, artifact: GitHubArtifact) -> list[ParsedReport] | None:
        """Return the artifact's reports, or None if it was not downloaded."""
        counts = self._counts.artifacts
        if counts.bytes >= self.filter.max_total_bytes:
            self._stop("--max-download is reached; the next import goes on with the artifacts that are left")
        if self.stopped:
            return None
        with tempfile.TemporaryFile(dir=self._store.home) as file:
            try:
                self._api.download(artifact, file, self.filter.max_artifact_bytes)
            except ReplyTooLargeError:
                counts.too_large += 1
                return None
            except GitHubRefusedError as error:
                if error.code in (401, 403):
                    self._stop(f"the token may not download artifacts ({error.message}); let it read 'Actions'")
                elif error.code in (404, 410):
                    counts.expired += 1
                else:
                    self._display.warn(f"artifact {artifact.name} is left out: {error.message}")
                return None
            finally:
                counts.bytes += file.tell()
            counts.read += 1
            file.seek(0)
            is_zip = file.read(2) == b"PK"  # `archive: false` uploads one file as it is
            file.seek(0)
            found = read_reports(file, artifact.name) if is_zip else [read(file, artifact.name)]
        return [report for report in found if report and not report.parts]  # a report with parts is about other jobs

    def _stop(self, reason: str) -> None:
        if not self.stopped:
            self.stopped = True
            self._display.warn(reason)
