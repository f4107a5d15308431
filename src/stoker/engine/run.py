"""One run while it goes: carries out its graph's decisions, and keeps its records."""

import shutil
import time
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from stoker.config.runners import resolve
from stoker.engine import facts
from stoker.engine.approvals import Approvals
from stoker.engine.graph import Graph, secrets_reaching
from stoker.engine.job_api import JobApi
from stoker.engine.launch import JobLaunch, LaunchRecord
from stoker.engine.orphans import end_orphan
from stoker.engine.request import RunRequest, call_key
from stoker.engine.results import observe
from stoker.engine.sources import Sources
from stoker.engine.specs import environment_of, job_spec, may_repeat, swept_runner
from stoker.engine.sweep import Copy
from stoker.engine.tally import Tally
from stoker.engine.tasks import Task
from stoker.errors import MachineError, StokerError
from stoker.protocol import wire
from stoker.protocol.events import Finished
from stoker.protocol.job_api import Credentials
from stoker.protocol.spec import JobSpec
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.scheduling.concurrency_groups import MAX_QUEUE, Member
from stoker.workflow.evaluation import EvaluationError
from stoker.workflow.legs import Leg, labels_of
from stoker.workflow.model import Job, Workflow
from stoker.workflow.triggers import is_from_fork

if TYPE_CHECKING:
    from stoker.engine.engine import Engine


class ActiveRun:
    def __init__(
        self, engine: "Engine", record: RunRecord, request: RunRequest, workflow: Workflow, secrets: dict[str, str]
    ) -> None:
        self.record = record
        self._engine = engine
        self._store = engine.store
        self._request = request
        self._workflow = workflow
        from_fork = is_from_fork(request.event)
        self._secrets = {name: value for name, value in secrets.items() if name == "GITHUB_TOKEN" or not from_fork}
        self._scratch = engine.owner.scratch / str(record.id)
        self._jobs: dict[Task, JobRecord] = {}
        self._attempts: dict[Task, JobLaunch] = {}
        self._approvals = Approvals()
        self._sources: Sources | None = None
        self._orphans: set[int] = set()
        """Jobs that could not be resumed, whose launch stays stored until they have been ended."""

    def _get_sources(self) -> Sources:
        self._sources = self._sources or self._engine.sources(self._request)
        return self._sources

    @property
    def jobs_running(self) -> int:
        """On this machine, a job counts as soon as it has a process."""
        return sum(
            one.record.status == "in_progress" or (one.spec.pool == "local" and bool(one.docket.agent))
            for one in self._attempts.values()
        )

    def begin(self, kept: list[JobRecord]) -> None:
        """`kept` holds the jobs of an earlier attempt that need not run again."""
        if kept:
            self._journal(facts.Kept([job.id for job in kept]))
        self._plan(kept)

    def _plan(self, kept: list[JobRecord]) -> None:
        request = self._request
        self._kept = {job.key: job for job in kept}
        self._graph = Graph(
            self._workflow,
            request.contexts(self._workflow, self.record),
            self._secrets,
            request.selection,
            {job.key: Finished("success", job.outputs) for job in kept},
            lambda call, caller: request.unfetched.get(call_key(call.workflow, caller), "it was not fetched"),
            self._copies if request.sweep else None,
        )

    def resume(self) -> None:
        """All that followed from the stored facts was done, so only what is under way is left to take up."""
        told = list(map(facts.decode, self._store.journal.facts(self.record.id)))
        jobs = self._store.runs.jobs(self.record.id, replaced=True)
        self._plan([job for fact in told if isinstance(fact, facts.Kept) for job in jobs if job.id in fact.jobs])
        tasks, decisions = {"": self._graph.root}, self._graph.decisions
        for fact in (None, *told):
            if fact and not isinstance(fact, facts.Kept):
                facts.tell(self._graph, tasks[fact.task], fact)
            tasks |= ((decision.task.key, decision.task) for decision in decisions)
            decisions.clear()
        for member in self._store.groups.of_run(self.record.id):
            self._engine.memberships.take_up(self, tasks[member.task], member)
        self._jobs = {tasks[job.key]: job for job in jobs if job.current and job.status != "completed"}
        for task, job in list(self._jobs.items()):
            if launch := self._store.journal.launch(job.id):
                progress = msgspec.json.decode(launch, type=LaunchRecord)
                if not progress.docket.has_begun:  # no pool has it: today's configuration holds
                    self._store.journal.forget_launch(job.id)
                    progress.pool = ""
                if task.stop_reason and not progress.pool:
                    self._finish(task, Finished("cancelled"))
                else:
                    self._launch(task, progress)
            elif job.awaits_approval:
                self._launch(task, LaunchRecord.new())

    def _copies(self, job: Job, leg: Leg) -> list[Copy]:
        assert self._request.sweep
        runner = swept_runner(resolve(labels_of(job, leg.scope), self._engine.settings), self._request.sweep)
        pool = self._engine.pools.get(self._request.pool or runner.entry.pool)
        return self._request.sweep.copies(pool.places(runner))

    def _journal(self, fact: facts.Fact | facts.Kept) -> None:
        if self._engine.owner.durable:
            self._store.journal.add_fact(self.record.id, msgspec.json.encode(fact))

    def _tell(self, task: Task, fact: facts.Fact) -> None:
        if facts.tell(self._graph, task, fact):
            self._journal(fact)
            self._engine.stir(self)

    def _finish(self, task: Task, outcome: Finished) -> None:
        self._tell(task, facts.Ended(task.key, outcome))

    def cancel(self, reason: str, force: bool) -> None:
        """A cancel is also how an approval is refused, so it ends a waiting job whatever its `if` says."""
        waiting = [] if self._graph.root.stop_reason else list(self._approvals.waiting)
        self._tell(self._graph.root, facts.Cancelled("", reason, force))
        for task in waiting:
            self._tell(task, facts.Cancelled(task.key, reason))

    def approve(self, job_ids: Collection[int], actor: str) -> None:
        for task in self._approvals.grant(job_ids, actor):
            self._launch(task, LaunchRecord.new())

    def fail_overdue_approvals(self) -> None:
        if overdue := self._approvals.take_overdue():
            with self._engine.changing(), self._engine.containing(self.record.id):
                for task, reason in overdue.items():
                    self._finish(task, Finished("failure", reason=reason))

    def drop(self, reason: str) -> set[int]:
        """Lets go of all that it has in memory, which a fault may have left in any state. Returns the jobs it stops."""
        self._engine.memberships.leave_all(self)
        for attempt in self._attempts.values():
            attempt.drop(reason)
        return {attempt.record.id for attempt in self._attempts.values()}

    def act(self) -> None:
        """Carries out what the graph has decided."""
        while self._graph.decisions:
            if self.record.status == "queued" and self._graph.root.state == "running":
                self.record.status, self.record.reason = "in_progress", ""
                self._engine.save(self.record)
            decision = self._graph.decisions.popleft()
            task = decision.task
            match decision.kind:
                case "queue":
                    if task.state == "held":
                        self._job(task).reason = "its turn under 'max-parallel'"
                    self._save_job(self._job(task))
                case "join" if task.state == "grouping" and not self._engine.memberships.join(self, task):
                    full = (
                        f"{MAX_QUEUE} others already wait in the concurrency group '{task.groups[task.admitted].name}'"
                    )
                    self._tell(task, facts.Cancelled(task.key, full))
                case "launch" if task.stop_reason:
                    self._finish(task, Finished("cancelled"))
                case "launch":
                    self._launch(task, LaunchRecord.new())
                case "stop" if task in self._attempts:
                    self._attempts[task].send(wire.Cancel(task.stop_reason, task.stopped_by_force))
                case "stop" if task in self._approvals.waiting:
                    del self._approvals.waiting[task]
                    self._finish(task, Finished("cancelled"))
                case "end":
                    self._end(task)

    def stands(self, task: Task, place: int, member: Member, holder: Member) -> None:
        """Where the task now stands in one of its concurrency groups."""
        with self._engine.containing(self.record.id):
            self._stands(task, place, member, holder)

    def _stands(self, task: Task, place: int, member: Member, holder: Member) -> None:
        name = task.groups[place].name
        if member.evicted_by:
            newcomer = "a later job" if member.evicted_by == self.record.id else f"run {member.evicted_by}"
            self._tell(task, facts.Superseded(task.key, f"{newcomer} superseded it in the concurrency group '{name}'"))
        elif place == task.admitted and member.id == holder.id:
            self._tell(task, facts.Admitted(task.key))
        elif place == task.admitted:
            self._say_waiting(task, f"the concurrency group '{name}', which run {holder.run} holds")

    def _say_waiting(self, task: Task, reason: str) -> None:
        if task is self._graph.root and self.record.reason != reason:
            self.record.reason = reason
            self._engine.save(self.record)
        elif (job := self._jobs.get(task)) and job.reason != reason:
            job.reason = reason
            self._save_job(job)

    def _save_job(self, job: JobRecord) -> None:
        self._store.runs.save_job(job)
        self._engine.observer.job_changed(job)

    def _job(self, task: Task) -> JobRecord:
        if task not in self._jobs:
            run, matrix = self.record, task.leg.matrix if task.leg else None
            self._jobs[task] = JobRecord(
                run=run.id, attempt=run.attempt, key=task.key, path=task.path, name=task.name, matrix=matrix
            )
            self._jobs[task].copy = task.copy.label if task.copy else ""
        return self._jobs[task]

    def _launch(self, task: Task, progress: LaunchRecord) -> None:
        assert task.node
        try:
            self._start(task, progress)
            return
        except EvaluationError as error:
            outcome = Finished("failure", reason=error.located(task.node.instance.workflow.file))
        except StokerError as error:
            outcome = Finished("failure", reason=str(error), machine_fault=isinstance(error, MachineError))
        if progress.docket.has_begun:  # a pool was given it before a restart
            self._orphans.add(self._job(task).id)
            end_orphan(self._engine, self._job(task).id, outcome.reason)
        self._finish(task, outcome)

    def _start(self, task: Task, progress: LaunchRecord) -> None:
        engine, request, job = self._engine, self._request, self._job(task)
        spec = job_spec(task, engine.settings, request)
        job.labels = tuple(spec.runner.labels)
        job.environment = environment_of(task)
        if policy := engine.policy:
            needs_approval = False
            if not progress.docket.started:  # a running job goes on, whatever has left the configuration since
                self._get_sources()  # raises unless the repository is still served
                spec = policy.vet(spec)
                needs_approval = bool(job.environment) and policy.needs_approval(request, job.environment)
            if needs_approval and not job.approved_by and not progress.pool:
                self._approvals.ask(task, job)
                self._save_job(job)
                return
            spec = policy.equip(spec, task.permissions())
        if not progress.pool:
            job.approval_deadline = None
            job.reason, progress.pool = "", request.pool or spec.runner.entry.pool
            progress.pool_entry = engine.settings.pools.get(progress.pool)
            if engine.owner.durable:
                self._save_job(job)
        spec = replace(spec, pool=progress.pool, avoid=progress.avoid, avoid_machines=progress.avoid_machines)
        credentials = partial(self._credentials, task, spec, job.environment)
        api = JobApi(
            self._store,
            self._scratch,
            self._get_sources,
            engine.settings.actions,
            request,
            self.record,
            job,
            task.cache_mode(),
            credentials,
        )
        tally = Tally(request.sweep) if request.sweep and task.copy else None
        released, will_repeat = partial(self._released, task), partial(self._will_repeat, task)
        attempt = self._attempts[task] = JobLaunch(engine, spec, job, progress, api, released, will_repeat, tally)
        if task.stop_reason:
            attempt.send(wire.Cancel(task.stop_reason, task.stopped_by_force))

    async def _credentials(self, task: Task, spec: JobSpec, environment: str) -> Credentials:
        if not self._engine.policy:
            return Credentials()
        from stoker.engine.policy import Grant

        reaching = partial(secrets_reaching, task)
        grant = Grant(self.record, self._job(task), self._request, spec, environment, task.permissions(), reaching)
        return await self._engine.policy.credentials(grant)

    def _will_repeat(self, task: Task, attempt: JobLaunch) -> bool:
        """After the machine's fault. A sweep's copy is there to try its own GPUs, and no others."""
        progress = attempt.progress
        if progress.is_repeat or task.stop_reason or (task.copy and (progress.hardware_fault or progress.outcome)):
            return False
        # What an agent did after it was last heard is unknown.
        may_have_acted = progress.began_a_step or (bool(progress.docket.agent) and progress.outcome is None)
        return not may_have_acted or may_repeat(attempt.spec, task.permissions())

    def _released(self, task: Task, attempt: JobLaunch) -> None:
        with self._engine.changing():
            del self._attempts[task]
            if attempt.tally:
                self._engine.tries[attempt.record.id] = attempt.tally.tries
            fault = None if task.stop_reason else attempt.machine_failure()
            if fault and self._will_repeat(task, attempt):
                attempt.record.current = False
                self._close(self._jobs.pop(task), fault)
                self._job(task).approved_by = attempt.record.approved_by
                self._save_job(self._job(task))
                self._launch(task, attempt.next_try())
            elif not fault and not task.stop_reason and attempt.was_called_back:
                self._launch(task, attempt.same_try())
            else:
                outcome = fault or attempt.progress.outcome or Finished("cancelled")
                self._finish(task, replace(outcome, throttled=attempt.progress.usage.throttled))

    def _close(self, job: JobRecord, outcome: Finished) -> None:
        job.status, job.finished_at = "completed", job.finished_at or time.time()
        job.conclusion, job.reason, job.outputs = outcome.conclusion, outcome.reason, outcome.outputs
        job.timed_out, job.machine_fault = outcome.timed_out, outcome.machine_fault
        job.internal_error = outcome.internal_error
        if job.started_at and not job.internal_error:
            tries = [one.failed for one in self._engine.tries.get(job.id, ())]
            observe(self._store, self.record, self._request, job, outcome, tries)
        self._save_job(job)
        if self._engine.owner.durable and job.id not in self._orphans:
            self._store.journal.forget_launch(job.id)
        if self._engine.policy:
            self._engine.policy.job_ended(job)

    def _end(self, task: Task) -> None:
        self._engine.memberships.leave(task)
        outcome = task.outcome
        if task is self._graph.root:
            self.record.status, self.record.finished_at = "completed", time.time()
            self.record.conclusion, self.record.reason = outcome.conclusion, outcome.reason
            if self._engine.owner.durable:
                self._store.journal.forget_facts(self.record.id)
                shutil.rmtree(self._scratch, ignore_errors=True)
            self._engine.save(self.record)
        elif task.kept:
            self._kept[task.key].current = True
            self._store.runs.save_job(self._kept[task.key])
        elif not (task.inner and task.inner.tasks()) or (outcome.conclusion == "failure" and outcome.reason):
            # A call has a record only where the jobs inside it do not tell its story.
            job = self._job(task)
            job.forgiven = task.forgiven
            job.selector = () if outcome.conclusion == "success" else task.selector()
            self._close(job, outcome)
