"""Records how the jobs of one run ended, with all that the verdicts need to know of them."""

import time
from collections.abc import Sequence

from stoker.config.settings import Settings
from stoker.engine.launch import JobLaunch
from stoker.engine.passing_jobs import check_passing_jobs
from stoker.engine.request import RunRequest
from stoker.engine.results import CommitFacts, observe
from stoker.engine.sweep_tries import SweepTry
from stoker.protocol.events import Finished
from stoker.results.environment import Environment
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store


def complete_job(job: JobRecord, outcome: Finished) -> None:
    """Complete the job's record, which the caller saves."""
    job.status, job.finished_at = "completed", job.finished_at or time.time()
    job.conclusion, job.reason, job.outputs = outcome.conclusion, outcome.reason, outcome.outputs
    job.timed_out, job.machine_fault = outcome.timed_out, outcome.machine_fault
    job.internal_error, job.skip_cause = outcome.internal_error, outcome.skip_cause


def record_results(
    store: Store,
    settings: Settings,
    run: RunRecord,
    commit: CommitFacts,
    job: JobRecord,
    outcome: Finished,
    tries: Sequence[bool],
    environment: Environment | None,
) -> None:
    """Store a completed job's observation, and what its log says if it failed. `observe` explains the arguments."""
    if not job.started_at or job.internal_error:
        return
    if job.shared_gpus and job.conclusion != "success":  # its neighbours may be the cause
        store.observations.remove(run.project, source_for_job(job.id))
        return
    observe(store, run, commit, job, outcome, tries, environment)
    if job.failed:
        from stoker.store.results.failure_recording import record_failure

        record_failure(store, run.project, job, settings.log_rules)


class OutcomeRecorder:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        run: RunRecord,
        request: RunRequest,
        sweep_tries: dict[int, list[SweepTry]],
    ) -> None:
        """If the run is a sweep, the tries of each job are added to `sweep_tries`, under the job's id."""
        self._store = store
        self._settings = settings
        self._run = run
        self._commit = CommitFacts(request.commit_time, str(request.event.get("repository", "default_branch")))
        self._sweep_tries = sweep_tries
        self._environments: dict[int, Environment | None] = {}

    def note_release(self, launch: JobLaunch) -> None:
        """Keep what only the launch knows, until its job's outcome is decided."""
        self._environments[launch.job.id] = launch.record.environment
        if launch.try_counter:
            self._sweep_tries[launch.job.id] = launch.try_counter.tries

    def record(self, job: JobRecord, outcome: Finished) -> None:
        """Complete the job's record, which the caller saves, and store its results. A second call does nothing."""
        if job.status == "completed":
            return
        complete_job(job, outcome)
        environment = self._environments.pop(job.id, None)
        failures = [sweep_try.failed for sweep_try in self._sweep_tries.get(job.id, ())]
        record_results(self._store, self._settings, self._run, self._commit, job, outcome, failures, environment)

    def check_ended_run(self) -> list[JobRecord]:
        """Warn of the tests that have turned up in no other job of the run. Return the jobs that lost them."""
        jobs = self._store.runs.jobs(self._run.id)
        return check_passing_jobs(self._store, self._run, self._commit.default_branch, jobs) if jobs[1:] else []
