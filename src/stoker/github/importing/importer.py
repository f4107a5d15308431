"""Copies a repository's history into the store, newest first. A run is marked as imported only once it is stored."""

import time
from datetime import UTC, datetime

from msgspec import Struct

from stoker.github.errors import GitHubRefusedError, GitHubUnavailableError, MalformedReplyError
from stoker.github.importing.actions import RERUN_DAYS, SEARCH_CAP, ActionsApi, GitHubJob, GitHubRun
from stoker.github.importing.artifacts import ArtifactFilter, ArtifactImporter
from stoker.github.importing.jobs import executed_jobs, job_observation, may_have_timed_out, runner_use, source_id
from stoker.github.importing.progress import ImportCounts, ProgressDisplay
from stoker.github.importing.runners import UnknownMachineGroup, assign_machines, is_hosted, machine_name
from stoker.results.model import JobObservation
from stoker.store.results.imports import ImportProgress
from stoker.store.store import Store

_DAY = 86_400
_LONGEST_RUN_DAYS = 35
_MAX_CONSECUTIVE_FAILURES = 3
_CONCLUSIONS_WITHOUT_JOBS = ("skipped", "action_required", "startup_failure")


class ImportFilter(Struct, frozen=True):
    """Which runs and artifacts are imported."""

    since: float
    workflow: str = ""
    branch: str = ""
    artifacts: ArtifactFilter | None = None


class HistoryImporter:
    """One import of one repository. It continues where an earlier import with the same filter stopped."""

    def __init__(
        self, api: ActionsApi, store: Store, project: str, import_filter: ImportFilter, display: ProgressDisplay
    ) -> None:
        self.counts = ImportCounts()
        self.complete = False
        """Nothing is left that the same import could read now."""
        self._api = api
        self._store = store
        self._project = project
        self._filter = import_filter
        self._display = display
        self._imports = ImportProgress(store.database, project)
        self._machine_pattern = self._imports.machine_pattern()
        self._may_read_annotations = True
        self._artifacts = None
        if import_filter.artifacts:
            self._artifacts = ArtifactImporter(api, store, project, import_filter.artifacts, self.counts, display)

    def import_runs(self) -> None:
        """Import the runs that are new, and record the time before which nothing can change any more."""
        workflow, branch, now = self._filter.workflow, self._filter.branch, time.time()
        artifact_key = self._artifacts.filter.key if self._artifacts else ""
        key = repr((str(self._api.session.api), workflow, branch, artifact_key))
        start = datetime.fromtimestamp(self._imports.resume_time(key, self._filter.since), UTC)
        final_before = now - (RERUN_DAYS + 1) * _DAY
        consecutive_failures = 0
        for run in self._api.runs(start, workflow, branch):
            try:
                is_done = self._import_if_new(run)
                consecutive_failures = 0
            except (GitHubUnavailableError, MalformedReplyError) as error:
                is_done = False
                consecutive_failures += 1
                self.counts.runs.failed += 1
                if consecutive_failures == _MAX_CONSECUTIVE_FAILURES:
                    raise
                self._display.warn(f"run {run.id} is left for the next import: {error.message}")
            created = run.created_at.timestamp()
            may_still_finish = created > now - (RERUN_DAYS + _LONGEST_RUN_DAYS) * _DAY  # some stay queued forever
            if not is_done and (consecutive_failures or may_still_finish):
                final_before = min(final_before, created)
            self._display.update(self.counts, self._api.expected_runs)
        for second in self._api.truncated_seconds:
            self._display.warn(f"GitHub lists only {SEARCH_CAP} of the runs of {second}; --workflow reaches the others")
        if not (self._artifacts and self._artifacts.stopped):
            self._imports.mark_imported(key, self._filter.since, final_before)
            self.complete = not self.counts.runs.failed

    def update_machines(self) -> tuple[set[str], list[UnknownMachineGroup]]:
        """Assign machines to all jobs that were ever imported. Return the machines, and the jobs that have none.

        It takes many jobs to show that their runners' names are used only once.
        """
        names, unknown = assign_machines(self._imports.placements(), self._machine_pattern)
        self._imports.set_machines(names)
        return set(names.values()) - {""}, unknown

    def _import_if_new(self, run: GitHubRun) -> bool:
        """Import and count a run. Return False if it is still going."""
        counts = self.counts.runs
        artifacts = self._artifacts if self._artifacts and not self._artifacts.stopped else None
        stored_key = self._imports.run(run.id, run.run_attempt)
        if run.status != "completed":
            counts.unfinished += 1
            return False
        is_imported = stored_key is not None and (artifacts is None or stored_key == artifacts.filter.key)
        if is_imported or (run.conclusion in _CONCLUSIONS_WITHOUT_JOBS and run.run_attempt == 1):
            counts.known += 1
        elif self._import_run(run, artifacts):
            counts.imported += 1
        else:
            counts.unfinished += 1
            return False
        return True

    def _import_run(self, run: GitHubRun, artifacts: ArtifactImporter | None) -> bool:
        """Store a run's jobs and reports. Return False if a re-run has started since it was listed."""
        try:
            # Artifacts first, so that the jobs of all of them are listed, even if a re-run starts in between.
            wanted_artifacts = artifacts.list_wanted(run) if artifacts else []
            listed_jobs = self._api.jobs(run)
        except GitHubRefusedError as error:
            if error.code not in (404, 410):
                raise
            return True  # it was deleted since it was listed
        if any(job.run_attempt > run.run_attempt for job in listed_jobs):
            return False
        executed = executed_jobs(listed_jobs)
        observations = self._store_jobs(run, executed)
        if artifacts:
            jobs = [job for job in executed if job.id in observations]
            artifacts.import_artifacts(run, wanted_artifacts, jobs, observations)
            if not artifacts.stopped:
                self._imports.set_run(run.id, run.created_at.timestamp(), run.run_attempt, artifacts.filter.key)
        return True

    def _store_jobs(self, run: GitHubRun, jobs: list[GitHubJob]) -> dict[int, JobObservation]:
        """Return the jobs' observations, by GitHub's ids.

        A job that ran on a runner of Stoker's keeps the one that it has. It has none if it is no evidence.
        """
        made = {job.id: self._find_or_make_observation(run, job) for job in jobs}
        observations = {}
        with self._store.database.transaction():
            for job in jobs:
                if source := self._imports.own_source(run.id, job.id, job.name, job.run_attempt):
                    if own := self._store.observations.find(self._project, source):
                        observations[job.id] = own
                    continue
                observation = observations[job.id] = made[job.id]
                if not observation.id:
                    self._store.observations.save(observation)
                    self.counts.jobs += 1
                self._imports.set_runner(observation.id, runner_use(run, job))
            self._imports.set_run(run.id, run.created_at.timestamp(), run.run_attempt)
        return observations

    def _find_or_make_observation(self, run: GitHubRun, job: GitHubJob) -> JobObservation:
        if stored := self._store.observations.find(self._project, source_id(job)):
            return stored
        observation = job_observation(self._project, run, job, self._has_timed_out(job))
        if not is_hosted(job):
            observation.machine = machine_name(job.runner_name or "", self._machine_pattern)
        return observation

    def _has_timed_out(self, job: GitHubJob) -> bool:
        """Finding out costs a request, which is made only where a hang may be a hardware failure."""
        if not self._may_read_annotations or is_hosted(job) or not may_have_timed_out(job):
            return False
        try:
            return self._api.has_timed_out(job)
        except GitHubRefusedError as error:
            if error.code == 403:
                self._may_read_annotations = False
                self._display.warn("the token may not read checks, so jobs that timed out are stored as cancelled")
            elif error.code not in (404, 410):
                raise
            return False
