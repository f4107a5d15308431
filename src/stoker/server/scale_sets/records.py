"""Keeps the runs, jobs and results of GitHub's own runners, so that they appear wherever Stoker's own jobs do.

A runner's job record begins in a holding run, since nobody knows yet which job GitHub will give it. It moves to the run
that stands for GitHub's run as soon as that is known.
"""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import msgspec

from stoker.config.scale_sets import name_of_runner
from stoker.config.settings import Settings
from stoker.engine.engine import MAX_COMMIT_MESSAGE
from stoker.engine.outcomes import complete_job, record_results
from stoker.engine.passing_jobs import check_passing_jobs
from stoker.engine.results import CommitFacts, observation, save_reports
from stoker.errors import StokerError
from stoker.protocol.events import Annotation, Finished
from stoker.protocol.github_runner import GitHubJob
from stoker.results.environment import Environment
from stoker.server.scale_sets.follow_ups import queue_follow_ups
from stoker.store.history.github_runs import GitHubRunStore
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.imports import ImportProgress
from stoker.store.scheduling.owners import SERVICE_OWNER
from stoker.store.service.repositories import RepositoryState
from stoker.store.store import Store


def _describe_run(run: RunRecord, found: GitHubJob) -> None:
    """Copy what a job says of its run."""
    run.file, run.event, run.number = found.file or run.file, found.event or run.event, found.run_number
    run.workflow = found.workflow or run.file.rpartition("/")[2] or "GitHub Actions"
    run.ref, run.branch, run.sha, run.origin = found.ref, found.branch, found.sha, found.origin
    run.actor, run.author = found.actor, found.author
    run.pull_request, run.pull_title = found.pull_request, found.pull_title
    run.commit_message = found.commit_message[:MAX_COMMIT_MESSAGE]


class RunnerRecords:
    """Each method but `finish` may be called inside a transaction. All change the job's record in place."""

    def __init__(self, store: Store, settings: Settings, on_run_changed: Callable[[RunRecord], None]) -> None:
        self._store = store
        self._settings = settings
        self._on_run_changed = on_run_changed
        self._github_runs = GitHubRunStore(store)

    def new_job(self, label: str, owner_name: str) -> JobRecord:
        """Store a queued job for a runner that has no job yet. `owner_name` is an organisation or a repository."""
        project, name = owner_name.lower(), name_of_runner(label)
        with self._store.database.transaction():
            run = self._github_runs.find_holding_run(project, label) or self._create_holding_run(project, label)
            job = JobRecord(run=run.id, attempt=1, key="", path="", name=name, labels=(label,))
            self._store.runs.save_job(job)
            job.key = f"runner {job.id}"
            self._store.runs.save_job(job)
            self._update(run)
        return job

    def discard(self, job: JobRecord) -> None:
        """Delete the record of a runner that never got a job, and did not fail."""
        with self._store.database.transaction():
            if self._store.runs.find_job(job.id):
                self._github_runs.delete_job(job)
                self._update(self.run_of(job))

    def attach(self, job: JobRecord, found: GitHubJob, queued_at: float = 0) -> None:
        """Record which job the runner got. `found` is complete if it has a commit, and is then never overruled."""
        if not (found.repository and found.run_id):  # the runner could not read them, and has refused the job
            return
        with self._store.database.transaction():
            left = self.run_of(job)
            run = left if left.sha and not found.sha else self._run_for(found)
            if found.sha or run.id != left.id:
                job.attempt = found.run_attempt if found.sha else self._likely_attempt(run, found.name)
                job.key = job.name = found.name or job.name
                job.path, job.matrix, job.github_job = found.key, found.matrix, found.check_run_id
            if queued_at:  # a runner that was idle has started before its job was queued
                job.queued_at = min(queued_at, job.started_at or time.time())
            if run.id != left.id:
                self._store.logs.move(job, run.id)
                job.run = run.id
            self._store.runs.save_job(job)
            if run.id != left.id:
                self._update(left)
            self._update(run)

    async def finish(
        self,
        job: JobRecord,
        outcome: Finished,
        environment: Environment | None,
        reports: Path | None,
        refused: bool = False,
    ) -> None:
        """Complete the job and store its results. A second call does only what the first has left undone.

        A job that was `refused` is shown, but is no evidence for any verdict.
        """
        if self._has_ended(job):
            return
        problem = "" if refused or not reports else await self._save_reports(job, reports)
        with self._store.database.transaction():
            if self._has_ended(job):
                return
            run = self.run_of(job)
            complete_job(job, outcome)
            job.selector = () if job.conclusion == "success" else job.matrix_values
            self._store.runs.save_job(job)
            if problem:
                self._store.runs.add_annotation(job.id, Annotation(0, "warning", problem))
            if run.sha and not refused:
                record_results(self._store, self._settings, run, self._commit_facts(run), job, outcome, (), environment)
                legs = [leg for leg in self._store.runs.jobs(run.id) if leg.path == job.path and leg.id != job.id]
                check_passing_jobs(self._store, run, self._commit_facts(run).default_branch, legs)
            if not run.is_holding:
                ImportProgress(self._store.database, run.project).add_own_job(run, job)
            if not (run.is_holding or refused):
                queue_follow_ups(self._store, self._settings, run, job)
            self._update(run)

    def run_of(self, job: JobRecord) -> RunRecord:
        return self._store.runs.get(job.run)

    def cancel_requests(self) -> list[tuple[int, str, bool]]:
        """Return the id of each run that is to be cancelled, the reason, and whether to use force."""
        requests = self._store.runs.cancel_requests(SERVICE_OWNER, on_github_runners=True)
        for run_id, reason, _ in requests:
            if not (run := self._store.runs.get(run_id)).is_cancelling:
                run.reason = reason
                self._store.runs.save(run)
        return requests

    def _has_ended(self, job: JobRecord) -> bool:
        stored = self._store.runs.find_job(job.id)
        return stored is None or stored.status == "completed"

    def _update(self, run: RunRecord) -> None:
        if self._github_runs.update(run):
            self._on_run_changed(run)

    def _create_run(self, run: RunRecord, request: object) -> RunRecord:
        run.owner, run.origin, run.on_github_runners = SERVICE_OWNER, "served", True
        self._store.create_run(run, msgspec.json.encode(request))
        run.batch = str(run.id)
        return run

    def _create_holding_run(self, project: str, label: str) -> RunRecord:
        """Its request holds only the priority, by which the fleet's page sorts the queue."""
        run = RunRecord(project=project, file="", workflow=label, event="", ref="", branch="", sha="", actor="")
        run.title = f"Runners for '{label}' that have no job"
        scale_set = self._settings.scale_sets.get(label)
        return self._create_run(run, {"priority": scale_set.priority if scale_set else 0})

    def _run_for(self, found: GitHubJob) -> RunRecord:
        """Return the run that stands for the job's run on GitHub, with what the job adds to it."""
        project = found.repository.lower()
        run = self._github_runs.find(project, found.run_id)
        if run is None:
            run = RunRecord(project=project, file="", workflow="", event="", ref="", branch="", sha="", actor="")
            run.github_run = found.run_id
            server = self._settings.github.server_url.rstrip("/")
            run.url = f"{server}/{quote(found.repository)}/actions/runs/{found.run_id}"
            self._create_run(run, found)
        if not run.sha:
            _describe_run(run, found)
            self._store.runs.replace_request(run.id, msgspec.json.encode(found))
            if run.file or run.sha:
                self._store.runs.list_workflow(run)
            if found.default_branch:
                RepositoryState(self._store.database, project).set_default_branch(found.default_branch)
        return run

    def _likely_attempt(self, run: RunRecord, name: str) -> int:
        """A scale set's message names no attempt. If the job has already ended in the latest one, another has begun."""
        same = (job for job in self._store.runs.jobs(run.id) if job.name == name and job.attempt == run.attempt)
        return run.attempt + any(job.status == "completed" for job in same)

    def _commit_facts(self, run: RunRecord) -> CommitFacts:
        known = self._github_runs.known(run.id)
        return CommitFacts(known.commit_time, known.default_branch)

    async def _save_reports(self, job: JobRecord, reports: Path) -> str:
        """Return why they could not be stored, or an empty string. A report that is stored already is left out."""
        run = self.run_of(job)
        if not (run.sha and job.started_at):
            return ""
        observed = observation(self._store, run, self._commit_facts(run).time, job)
        is_patient = bool(self._store.database.on_wait)
        try:
            await asyncio.to_thread(save_reports, self._store.home, observed, reports, is_patient)
        except StokerError as error:
            return error.message
        return ""
