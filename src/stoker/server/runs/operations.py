"""What users can do to the service's runs. The pages, the API, the commands and GitHub's buttons all come here."""

import logging
import os
import time
from collections.abc import Mapping, Sequence

import msgspec

from stoker.engine.engine import Engine
from stoker.engine.request import RunRequest
from stoker.engine.threads import in_thread
from stoker.errors import StokerError
from stoker.expressions.values import Value
from stoker.server.events.payloads import make_event_record
from stoker.server.repositories.repository import Repositories
from stoker.server.runs.launcher import RunLauncher
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.service.events import EventLog, EventOutcome
from stoker.store.service.served_runs import ServedRuns
from stoker.store.store import Store
from stoker.workflow.triggers import TriggerEvent

log = logging.getLogger(__name__)


class RunOperations:
    """Cancels, reruns, approves and dispatches. Call it on the service's loop. A refusal raises StokerError."""

    def __init__(self, store: Store, engine: Engine, repositories: Repositories, launcher: RunLauncher) -> None:
        self._store = store
        self._served_runs = ServedRuns(store.database)
        self._engine = engine
        self._repositories = repositories
        self._launcher = launcher

    def cancel(self, run_id: int, actor: str, force: bool = False) -> None:
        if not self._engine.cancel(self._store.runs.get(run_id).id, f"{actor} cancelled it", force):
            raise StokerError(f"run {run_id} has already ended")

    async def rerun(self, run_id: int, actor: str, failed_only: bool) -> RunRecord:
        run = self._store.runs.get(run_id)
        run.check_may_be_repeated()
        if not self._served_runs.get(run.id):
            raise StokerError(f"run {run.id} was started by a command", f"repeat it there: stoker rerun {run.id}")
        if run.status != "completed":
            raise StokerError(f"run {run.id} is still going", "wait for it, or cancel it")
        results = {run.conclusion, *(job.conclusion for job in self._store.runs.jobs(run.id))}
        if failed_only and results <= {"success", "skipped"}:
            raise StokerError(f"no job of run {run.id} failed", "repeat all of its jobs")
        repository = self._repositories.require(run.project)
        request = msgspec.json.decode(self._store.runs.request(run.id), type=RunRequest)
        request = await in_thread(repository.planner.request_for_rerun, request, actor)
        if self._store.runs.get(run.id).attempt != run.attempt:
            raise StokerError(f"run {run.id} has just been started again by another request")
        return self._engine.repeat(run.id, request, failed_only=failed_only)

    async def dispatch(
        self, name: str, file: str, ref: str, inputs: Mapping[str, Value], actor: str, since: float | None = None
    ) -> RunRecord:
        """Start a workflow of the repository `name`, on `ref` or else on the default branch.

        A workflow that cannot start is refused, and leaves no run. The repository is fetched first, unless that was
        done after the monotonic time `since`.
        """
        if not file:
            raise StokerError("no workflow is named", "give its file's name")
        repository = self._repositories.require(name)
        payload = repository.payload(workflow=file, ref=ref, inputs=dict(inputs), sender={"login": actor})
        (plan,) = await repository.plan_runs(TriggerEvent("workflow_dispatch", "", payload), since or time.monotonic())
        if isinstance(plan, EventOutcome):
            raise StokerError(f"{plan.file} cannot be dispatched: {plan.reason}")
        if plan.error:
            raise plan.error
        record = make_event_record(f"stoker:dispatch:{os.urandom(12).hex()}", "workflow_dispatch", payload)
        with self._store.database.transaction():
            EventLog(self._store.database).add(record, b"")
            (outcome,) = self._launcher.start(repository, record, [plan])
        return self._store.runs.get(outcome.run or 0)

    def _jobs_awaiting_approval(self, run_id: int) -> list[JobRecord]:
        return [job for job in self._store.runs.jobs(run_id) if job.awaits_approval]

    def commit_to_approve(self, run_id: int) -> str:
        """Return the run's commit while the run or one of its jobs waits for approval, and "" otherwise."""
        served = self._served_runs.get(run_id)
        if not served:
            return ""
        run = self._store.runs.get(run_id)
        is_held = run.held and run.status != "completed"
        return served.head if is_held or self._jobs_awaiting_approval(run_id) else ""

    def approve(self, run_id: int, sha: str, actor: str, jobs: Sequence[int] | None = None) -> list[int]:
        """Approve a fork's commit, or the environments of a run's jobs. Return the ids of the runs that continue.

        `jobs` names the waiting jobs that the approver has seen, and is empty for a fork's commit. With it, an approval
        that comes twice or late cannot reach a job that began to wait since.
        """
        run, head = self._store.runs.get(run_id), self.commit_to_approve(run_id)
        if not head:
            ended = f": it has ended, since {run.reason}" if run.conclusion == "cancelled" and run.reason else ""
            raise StokerError(f"run {run.id} waits for no approval{ended}", "'stoker runs --all' lists those that do")
        if len(sha) < 7 or not head.startswith(sha.lower()):
            raise StokerError(
                f"run {run.id} is for the commit {head}, not for '{sha[:64]}'", "review that commit first"
            )
        if run.held and not jobs:
            return self._approve_commit(run, head, actor)
        chosen = [job for job in self._jobs_awaiting_approval(run.id) if jobs is None or job.id in jobs]
        if not chosen:
            raise StokerError(f"run {run.id} now waits for another approval", f"see 'stoker show {run.id}'")
        self._engine.approve(run.id, {job.id for job in chosen}, actor)
        for job in chosen:
            log.info("%s: %s approved job %d for the environment %r", run.project, actor, job.id, job.environment)
        return [run.id]

    def _approve_commit(self, run: RunRecord, head: str, actor: str) -> list[int]:
        """Release every held run of the commit, and let its future runs start without approval."""
        released = [served.run for served in self._served_runs.held(run.project) if served.head == head]
        with self._store.database.transaction():
            self._served_runs.approve(run.project, head, actor)
            for run_id in released:
                self._engine.release(run_id)
        log.info("%s: %s approved the commit %s", run.project, actor, head)
        return released
