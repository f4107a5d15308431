"""The loop that drives runs to their end."""

import asyncio
import logging
import shutil
import sqlite3
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from stoker.config.settings import Settings
from stoker.engine.context import title_of
from stoker.engine.groups import Memberships
from stoker.engine.observer import Observer
from stoker.engine.orphans import end_orphan
from stoker.engine.request import RunRequest
from stoker.engine.run import ActiveRun
from stoker.engine.sources import Sources
from stoker.engine.tally import Try
from stoker.errors import StokerError
from stoker.pools.registry import PoolRegistry
from stoker.store.history.records import RunRecord
from stoker.store.scheduling.owners import Owner
from stoker.store.store import Store, is_damage
from stoker.transport.cancel_notes import CancelNote
from stoker.workflow.model import Conclusion, Workflow

if TYPE_CHECKING:
    from stoker.engine.policy import Policy

POLL = 0.2
"""How often the store is asked what other processes want: a cancel, or a concurrency group."""
_OF_THE_MACHINE = (sqlite3.OperationalError, OSError)
"""Such as a full disk. No run is to blame for those."""

log = logging.getLogger(__name__)


class Engine:
    """Lives inside a running event loop.

    With a durable owner, each fact is stored in one transaction with all that follows from it, the observer's writes
    included. So the store always holds a state from which `resume` can go on.
    """

    def __init__(
        self,
        store: Store,
        settings: Settings,
        pools: PoolRegistry,
        observer: Observer,
        owner: Owner | None = None,
        policy: "Policy | None" = None,
        sources: Callable[[RunRequest], Sources] | None = None,
    ) -> None:
        self.store = store
        self.settings = settings
        self.pools = pools
        self.observer = observer
        self.owner = owner or store.new_owner()
        self.policy = policy
        self.sources = sources or (lambda one: Sources(store.home, settings, Path(one.folder), one.sha, one.event))
        self.memberships = Memberships(store.groups)
        self.tries: dict[int, list[Try]] = {}
        """Those of a sweep, by the id of their job."""
        self._runs: dict[int, ActiveRun] = {}
        self._stirred: dict[ActiveRun, None] = {}
        self._advancing = False
        self._outside_writes = 0
        self._idle = asyncio.Event()
        self._fault: BaseException | None = None
        if sys.platform == "linux":
            store.database.keep_room()
        asyncio.get_running_loop().set_exception_handler(self._on_fault)

    def submit(
        self, request: RunRequest, workflow: Workflow, secrets: dict[str, str] | None = None, held: str = ""
    ) -> RunRecord:
        """A run that is `held` waits for that, outside all concurrency groups, until it is released."""
        record = RunRecord(
            project=request.project,
            file=workflow.file,
            workflow=workflow.name,
            event=request.event.name,
            ref=request.event.ref,
            branch=request.branch,
            sha=request.sha,
            actor=str(request.event.get("sender", "login")),
            command=request.command,
            batch=self.owner.name if not self.owner.durable else "",
            owner=self.owner.name,
            origin=request.origin,
            selection=request.selection_key,
            held=bool(held),
            reason=held,
        )
        with self.changing():
            self.store.create_run(record, msgspec.json.encode(request))
            with self.containing(record.id):
                record.title = title_of(workflow, request.contexts(workflow, record))
                record.batch = record.batch or str(record.id)
                self.save(record)
                if not held:
                    self._activate(record, request, workflow, secrets or {}).begin([])
        return self.store.runs.get(record.id) if self.owner.durable else record

    def release(self, run_id: int) -> None:
        if not (record := self.store.runs.get(run_id)).held or record.status == "completed":
            raise StokerError(f"run {run_id} is not held back")
        request = self._request_of(run_id)
        workflow = request.workflow()
        with self.changing(), self.containing(run_id):
            record.held, record.reason = False, ""
            self.save(record)
            self._activate(record, request, workflow, {}).begin([])

    def approve(self, run_id: int, job_ids: Collection[int], actor: str) -> None:
        """Lets those jobs of the run use their environments."""
        with self.changing(), self.containing(run_id):
            self._runs[run_id].approve(job_ids, actor)

    def repeat(
        self, run_id: int, request: RunRequest, secrets: dict[str, str] | None = None, failed_only: bool = False
    ) -> RunRecord:
        """Another attempt. With `failed_only`, a job that passed is kept unless one that it needs runs again."""
        workflow = request.workflow()
        kept = [job for job in self.store.runs.jobs(run_id) if failed_only and job.conclusion == "success"]
        if self.store.runs.get(run_id).held:
            raise StokerError(f"run {run_id} was never approved", "push the commit again, and approve that run")
        with self.changing():
            record = self.store.runs.reopen(run_id, self.owner.name)
            if self.owner.durable:
                self.store.runs.replace_request(run_id, msgspec.json.encode(request))
            with self.containing(run_id):
                record.title = title_of(workflow, request.contexts(workflow, record))
                self.save(record)
                self._activate(record, request, workflow, secrets or {}).begin(kept)
        return record

    def resume(self) -> None:
        """Takes up the runs that the durable owner had when it stopped."""
        with self.changing():
            for job_id in self.store.journal.orphans():
                end_orphan(self, job_id, "its run was given up")
            for record in self.store.runs.unfinished():
                if record.owner == self.owner.name and not record.held:
                    with self.containing(record.id):
                        self._resume(record)

    def _resume(self, record: RunRecord) -> None:
        request = self._request_of(record.id)
        try:
            workflow = request.workflow()
        except StokerError as error:  # as a stricter release might
            self._abandon(record.id, "cancelled", f"its workflow no longer loads: {error.message}")
        else:
            self._activate(record, request, workflow, {}).resume()

    @contextmanager
    def containing(self, run_id: int) -> Iterator[None]:
        """Under a durable owner, a bug that one run meets inside ends that run alone."""
        try:
            yield
        except Exception as error:
            if not self._may_contain(error):
                raise
            self.give_up(run_id, error)

    def _may_contain(self, error: Exception) -> bool:
        return (
            self.owner.durable and not self._fault and not isinstance(error, _OF_THE_MACHINE) and not is_damage(error)
        )

    def give_up(self, run_id: int, error: Exception) -> bool:
        """Says whether the engine goes on. A restart would only replay the run, and meet the same bug."""
        if not self._may_contain(error):
            self._fail(error)
            return False
        log.error("run %d is given up", run_id, exc_info=error)
        reason = f"Stoker could not handle it: {error!a}"[:500]
        with self.changing():
            run = self._runs.pop(run_id, None)
            self._abandon(run_id, "failure", reason, run.drop(reason) if run else ())
        return True

    def _abandon(self, run_id: int, conclusion: Conclusion, reason: str, stopped: Collection[int] = ()) -> None:
        """Closes a run from the store alone, and ends its jobs, except those that are already being `stopped`."""
        runs, journal = self.store.runs, self.store.journal
        if (record := runs.get(run_id)).status == "completed":
            return
        going = {job.id for job in runs.jobs(run_id) if job.status != "completed"}
        runs.abandon_run(run_id)
        for job in (job for job in runs.jobs(run_id) if job.id in going):
            job.reason = reason
            runs.save_job(job)
            if job.id not in stopped:
                end_orphan(self, job.id, reason)
            self.observer.job_changed(job)
            if self.policy:
                self.policy.job_ended(job)
        journal.forget_facts(run_id)
        shutil.rmtree(self.owner.scratch / str(run_id), ignore_errors=True)
        self.memberships.doubt_all()
        record.batch = record.batch or str(run_id)
        self._close(record, conclusion, reason)

    def _request_of(self, run_id: int) -> RunRequest:
        return msgspec.json.decode(self.store.runs.request(run_id), type=RunRequest)

    def _activate(
        self, record: RunRecord, request: RunRequest, workflow: Workflow, secrets: dict[str, str]
    ) -> ActiveRun:
        run = self._runs[record.id] = ActiveRun(self, record, request, workflow, secrets)
        self.stir(run)
        return run

    def save(self, record: RunRecord) -> None:
        self.store.runs.save(record)
        self.observer.run_changed(record)

    def cancel(self, run_id: int, reason: str, force: bool = False) -> bool:
        """Also a run of another process. Says whether it was still going."""
        with self.changing():
            if run_id in self._runs:
                with self.containing(run_id):
                    self._runs[run_id].cancel(reason, force)
                return True
            record = self.store.runs.get(run_id)
            if record.held and record.status != "completed":
                self._close(record, "cancelled", reason)
                return True
            return self.store.runs.ask_to_cancel(run_id, reason, force)

    def _close(self, record: RunRecord, conclusion: Conclusion, reason: str) -> None:
        record.status, record.conclusion, record.reason = "completed", conclusion, reason
        record.finished_at = time.time()
        self.save(record)

    def cancel_all(self, reason: str, force: bool) -> None:
        with self.changing():
            for run in self._runs.values():
                run.cancel(reason, force)

    def pause(self) -> None:
        self.pools.pause()

    @property
    def jobs_running(self) -> int:
        return sum(run.jobs_running for run in self._runs.values())

    def stir(self, run: ActiveRun) -> None:
        """The run has decisions to act on."""
        self._stirred[run] = None

    def atomically(self) -> AbstractContextManager[None]:
        """A command keeps no lock while it prints, since its terminal may be suspended."""
        return self.store.database.transaction() if self.owner.durable else nullcontext()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.atomically():
            yield
            self.advance()

    def advance(self) -> None:
        """Acts until no run has anything left to decide. One run's leaving a group can admit another."""
        if self._advancing:
            return
        self._advancing = True
        try:
            with self.atomically():
                while self._stirred or self.memberships.review():
                    stirred, self._stirred = self._stirred, {}
                    for run in stirred:
                        if self._runs.get(run.record.id) is run:
                            with self.containing(run.record.id):
                                run.act()
                        if run.record.status == "completed":
                            self._runs.pop(run.record.id, None)
        except Exception as error:  # memory is now ahead of the store
            self._fail(error)
            raise
        finally:
            self._advancing = False
        if not self._runs:
            self._idle.set()

    def _poll(self) -> None:
        for run_id, reason, force in self.store.runs.cancel_requests(self.owner.name):
            CancelNote(self.store.home / "work", run_id, self.store.runs.get(run_id).attempt).remove()
            self.cancel(run_id, reason, force)
        for run in list(self._runs.values()):
            run.fail_overdue_approvals()
        if self.memberships:
            closed, writes = self.store.close_abandoned(), self.store.database.outside_writes()
            if closed or writes != self._outside_writes:
                self._outside_writes = writes
                self.memberships.doubt_all()
                self.advance()

    def _on_fault(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """An exception in a callback would otherwise be logged, and its run never end."""
        error = context.get("exception")
        if "socket" in context:  # too many connections are open, and asyncio takes the next one later
            return
        if not isinstance(error, ConnectionError) and (error or not self.owner.durable):  # a peer hung up
            self._fail(error or RuntimeError(context["message"]))

    def _fail(self, error: BaseException) -> None:
        self._fault = self._fault or error
        self._idle.set()

    async def _run_while(self, going: Callable[[], object]) -> None:
        while going() and not self._fault:
            self._idle.clear()
            try:
                async with asyncio.timeout(POLL):
                    await self._idle.wait()
            except TimeoutError:
                self._poll()
        if self._fault:
            raise self._fault

    async def drain(self) -> None:
        """Until every run has ended."""
        await self._run_while(lambda: self._runs)

    async def serve(self) -> None:
        """Until it is cancelled. It raises after a fault of its own, when only a restart gives a sound state."""
        while True:
            await asyncio.sleep(POLL)
            if self._fault:
                raise self._fault
            self._poll()
