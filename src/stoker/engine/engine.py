"""The loop that drives runs to their end."""

import asyncio
import logging
import shutil
import sqlite3
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from stoker.engine.concurrency import GroupMemberships
from stoker.engine.context import title_of
from stoker.engine.interfaces import EngineConfig
from stoker.engine.orphans import end_orphan
from stoker.engine.request import RunRequest
from stoker.engine.run import ActiveRun
from stoker.engine.sweep_tries import SweepTry
from stoker.errors import StokerError
from stoker.expressions.values import to_text
from stoker.store.history.records import RunRecord
from stoker.store.store import is_corruption_error
from stoker.transport.cancel_notes import CancelNote
from stoker.workflow.model import Conclusion, Workflow

POLL = 0.2
"""How often the store is checked for what other processes want: a cancel, or a concurrency group."""
MAX_COMMIT_MESSAGE = 4000
_MACHINE_ERRORS = (sqlite3.OperationalError, OSError)
"""Such as a full disk. No single run is to blame for these."""

log = logging.getLogger(__name__)


def new_run_record(request: RunRequest, workflow: Workflow, owner: str) -> RunRecord:
    """Return the record of a run's first attempt, which is not stored yet."""
    return RunRecord(
        project=request.project,
        file=workflow.file,
        workflow=workflow.name,
        pull_title=to_text(request.event.get("pull_request", "title")),
        commit_message=(to_text(request.event.get("head_commit", "message")) or request.commit_message)[
            :MAX_COMMIT_MESSAGE
        ],
        author=request.author,
        event=request.event.name,
        ref=request.event.ref,
        branch=request.branch,
        sha=request.sha,
        actor=to_text(request.event.get("sender", "login")),
        command=request.command,
        owner=owner,
        origin=request.origin,
        selection=request.selection_key,
        bisection=request.bisection,
    )


class Engine:
    """Drives any number of runs, inside a running event loop.

    Each fact goes to the journal in one transaction with all that follows from it, the observer's writes included.
    So a journal that is kept always holds a state from which `resume` can go on.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.fleet = config.fleet
        self.owner = config.owner
        self.sweep_tries: dict[int, list[SweepTry]] = {}
        """The tries of a sweep, by the id of their job."""
        self.config = config
        self._store = config.store
        self._journal = config.journal
        self._memberships = GroupMemberships(config.store.concurrency_groups)
        self._runs: dict[int, ActiveRun] = {}
        self._dirty_runs: dict[int, None] = {}
        self._advancing = False
        self._outside_writes = 0
        self._idle = asyncio.Event()
        self._fatal_error: BaseException | None = None
        if sys.platform == "linux":
            config.store.database.reserve_log_space()
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)

    def submit(self, request: RunRequest, workflow: Workflow, held: str = "") -> RunRecord:
        """Create a run and start it.

        If `held` gives a reason, the run waits outside all concurrency groups until `release` is called.
        """
        record = new_run_record(request, workflow, self.owner.name)
        record.held, record.reason = bool(held), held
        with self.changing():
            self._store.create_run(record, msgspec.json.encode(request))
            with self.containing_bugs(record.id):
                record.title = title_of(workflow, request.contexts(workflow, record))
                record.batch = self.owner.batch_for(record.id)
                self.save(record)
                if not held:
                    self._activate(record, request, workflow).begin([])
        return record if record.id in self._runs else self._store.runs.get(record.id)

    def release(self, run_id: int) -> None:
        """Start a run that was held."""
        record = self._store.runs.get(run_id)
        if not record.held or record.status == "completed":
            raise StokerError(f"run {run_id} is not held back")
        request = self._load_request(run_id)
        workflow = request.workflow()
        with self.changing(), self.containing_bugs(run_id):
            record.held, record.reason = False, ""
            self.save(record)
            self._activate(record, request, workflow).begin([])

    def approve(self, run_id: int, job_ids: Collection[int], actor: str) -> None:
        """Let these jobs of the run use their environments."""
        with self.changing(), self.containing_bugs(run_id):
            self._runs[run_id].approve(job_ids, actor)

    def repeat(self, run_id: int, request: RunRequest, failed_only: bool = False) -> RunRecord:
        """Start another attempt. With `failed_only`, a job that passed is kept unless one that it needs runs again."""
        workflow = request.workflow()
        kept = [job for job in self._store.runs.jobs(run_id) if failed_only and job.conclusion == "success"]
        if self._store.runs.get(run_id).held:
            raise StokerError(f"run {run_id} was never approved", "push the commit again, and approve that run")
        with self.changing():
            actor = to_text(request.github.get("triggering_actor"))
            record = self._store.runs.start_next_attempt(run_id, self.owner.name, actor)
            self._journal.save_request(run_id, request)
            with self.containing_bugs(run_id):
                record.title = title_of(workflow, request.contexts(workflow, record))
                self.save(record)
                self._activate(record, request, workflow).begin(kept)
        return record

    def resume(self) -> None:
        """Resume the runs that this engine's owner had when it stopped."""
        with self.changing():
            for job_id in self._journal.orphaned_jobs():
                end_orphan(self._journal, self.fleet, job_id, "its run was given up")
            for record in self._store.runs.unfinished():
                if record.owner == self.owner.name and not record.held and not record.on_github_runners:
                    with self.containing_bugs(record.id):
                        self._resume_run(record)

    def cancel(self, run_id: int, reason: str, force: bool = False) -> bool:
        """Cancel a run, even one that another process drives. Return False if it had already ended."""
        with self.changing():
            if run_id in self._runs:
                with self.containing_bugs(run_id):
                    self._runs[run_id].cancel(reason, force)
                return True
            record = self._store.runs.get(run_id)
            if record.held and record.status != "completed":
                self._close(record, "cancelled", reason)
                return True
            return self._store.runs.request_cancel(run_id, reason, force)

    def cancel_all(self, reason: str, force: bool) -> None:
        with self.changing():
            for run in self._runs.values():
                run.cancel(reason, force)

    def pause(self) -> None:
        """Start no more jobs."""
        self.fleet.pause()

    @property
    def jobs_running(self) -> int:
        return sum(run.jobs_running for run in self._runs.values())

    def is_running(self, run_id: int) -> bool:
        return run_id in self._runs

    async def drain(self, submitter: "asyncio.Task[Any]") -> None:
        """Run until the task that submits runs has ended, and every run has."""
        submitter.add_done_callback(lambda _: self._idle.set())
        await self._run_while(lambda: self._runs or not submitter.done())

    async def serve(self) -> None:
        """Run until cancelled. Raise after a fatal error, when only a restart can give a consistent state."""
        while True:
            await asyncio.sleep(POLL)
            if self._fatal_error:
                raise self._fatal_error
            self._poll()

    # The next four methods implement EngineLoop, which documents them.

    def mark_dirty(self, run_id: int) -> None:
        self._dirty_runs[run_id] = None

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self._journal.transaction():
            yield
            self._advance()

    @contextmanager
    def containing_bugs(self, run_id: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._can_contain(error):
                raise
            self.give_up(run_id, error)

    def give_up(self, run_id: int, bug: Exception) -> bool:
        # Stopping the service would not help: a restart replays the run, and raises the same exception.
        if not self._can_contain(bug):
            self._stop_with(bug)
            return False
        log.error("run %d is given up", run_id, exc_info=bug)
        reason = f"Stoker could not handle it: {bug!a}"[:500]
        with self.changing():
            run = self._runs.pop(run_id, None)
            self._abandon(run_id, "failure", reason, run.drop(reason) if run else ())
        return True

    def _can_contain(self, error: Exception) -> bool:
        if self._fatal_error or isinstance(error, _MACHINE_ERRORS) or is_corruption_error(error):
            return False
        return self.config.policy.survives(error)

    def _resume_run(self, record: RunRecord) -> None:
        request = self._load_request(record.id)
        try:
            workflow = request.workflow()
        except StokerError as error:  # a newer release may be stricter
            self._abandon(record.id, "cancelled", f"its workflow no longer loads: {error.message}")
        else:
            self._activate(record, request, workflow).resume()

    def _abandon(self, run_id: int, conclusion: Conclusion, reason: str, stopping: Collection[int] = ()) -> None:
        """Close a run using only the store, and end its jobs, except those that are already `stopping`."""
        runs = self._store.runs
        record = runs.get(run_id)
        if record.status == "completed":
            return
        unfinished = {job.id for job in runs.jobs(run_id) if job.status != "completed"}
        runs.mark_run_cancelled(run_id)
        for job in runs.jobs(run_id):
            if job.id not in unfinished:
                continue
            job.reason = reason
            runs.save_job(job)
            if job.id not in stopping:
                end_orphan(self._journal, self.fleet, job.id, reason)
            self.config.observer.job_changed(job)
            self.config.policy.job_ended(job)
        self._journal.forget_facts(run_id)
        shutil.rmtree(self.owner.scratch / str(run_id), ignore_errors=True)
        self._memberships.invalidate()
        record.batch = self.owner.batch_for(run_id)
        self._close(record, conclusion, reason)

    def _load_request(self, run_id: int) -> RunRequest:
        return msgspec.json.decode(self._store.runs.request(run_id), type=RunRequest)

    def _activate(self, record: RunRecord, request: RunRequest, workflow: Workflow) -> ActiveRun:
        run = ActiveRun(self.config, self, self._memberships, self.sweep_tries, record, request, workflow)
        self._runs[record.id] = run
        self.mark_dirty(record.id)
        return run

    def save(self, record: RunRecord) -> None:
        self._store.runs.save(record)
        self.config.observer.run_changed(record)

    def _close(self, record: RunRecord, conclusion: Conclusion, reason: str) -> None:
        record.status, record.conclusion, record.reason = "completed", conclusion, reason
        record.finished_at = time.time()
        self.save(record)

    def _advance(self) -> None:
        """Act until no run has anything left to decide. A run that leaves a concurrency group can admit another."""
        if self._advancing:
            return
        self._advancing = True
        try:
            with self._journal.transaction():
                while self._dirty_runs or self._memberships.notify_changed():
                    dirty, self._dirty_runs = self._dirty_runs, {}
                    for run_id in dirty:
                        self._advance_run(run_id)
        except Exception as error:  # memory is now ahead of the store
            self._stop_with(error)
            raise
        finally:
            self._advancing = False
        if not self._runs:
            self._idle.set()

    def _advance_run(self, run_id: int) -> None:
        if run := self._runs.get(run_id):
            with self.containing_bugs(run_id):
                run.apply_decisions()
            if run.record.status == "completed" and self._runs.get(run_id) is run:
                del self._runs[run_id]

    def _poll(self) -> None:
        for run_id, reason, force in self._store.runs.cancel_requests(self.owner.name):
            CancelNote(self._store.work_folder, run_id, self._store.runs.get(run_id).attempt).remove()
            self.cancel(run_id, reason, force)
        for run in list(self._runs.values()):
            run.fail_overdue_approvals()
        if self._memberships:
            closed_some = self._store.cancel_abandoned_runs()
            outside_writes = self._store.database.data_version()
            if closed_some or outside_writes != self._outside_writes:
                self._outside_writes = outside_writes
                self._memberships.invalidate()
                self._advance()

    def _on_loop_error(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Stop on an exception in a callback. asyncio would only log it, and its run would never end."""
        error = context.get("exception")
        if "socket" in context:  # too many connections are open, and asyncio accepts the next one later
            return
        if isinstance(error, ConnectionError):  # a peer hung up
            return
        if error is None:  # a complaint of asyncio's own, which leaves no run half changed
            error = RuntimeError(context["message"])
            if self.config.policy.survives(error):
                return
        self._stop_with(error)

    def _stop_with(self, error: BaseException) -> None:
        self._fatal_error = self._fatal_error or error
        self._idle.set()

    async def _run_while(self, condition: Callable[[], object]) -> None:
        while condition() and not self._fatal_error:
            self._idle.clear()
            try:
                async with asyncio.timeout(POLL):
                    await self._idle.wait()
            except TimeoutError:
                self._poll()
        if self._fatal_error:
            raise self._fatal_error
