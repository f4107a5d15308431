"""One run in progress: carries out the decisions of its graph, and keeps its records."""

import time
from collections.abc import Collection
from functools import partial

from stoker.config.runners import resolve
from stoker.engine import facts, retries
from stoker.engine.approvals import Approvals
from stoker.engine.concurrency import GroupMemberships
from stoker.engine.graph import Graph
from stoker.engine.interfaces import EngineConfig, EngineLoop
from stoker.engine.launch import JobLaunch
from stoker.engine.launch_record import LaunchRecord
from stoker.engine.launcher import JobLauncher
from stoker.engine.left_out import why_left_out
from stoker.engine.orphans import end_orphan
from stoker.engine.outcomes import OutcomeRecorder
from stoker.engine.request import RunRequest, call_key
from stoker.engine.reuse import copy_job, reusable_jobs
from stoker.engine.specs import swept_runner
from stoker.engine.sweep import SweepCopy
from stoker.engine.sweep_tries import SweepTry
from stoker.engine.tasks import Task
from stoker.errors import MachineError, StokerError
from stoker.protocol import wire
from stoker.protocol.events import Finished, Released, Waiting
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.scheduling.concurrency_groups import MAX_GROUP_QUEUE, GroupMember
from stoker.workflow.evaluation import EvaluationError
from stoker.workflow.legs import Leg, evaluate_labels
from stoker.workflow.model import JobDefinition, Workflow


class ActiveRun:
    def __init__(
        self,
        config: EngineConfig,
        loop: EngineLoop,
        memberships: GroupMemberships,
        sweep_tries: dict[int, list[SweepTry]],
        record: RunRecord,
        request: RunRequest,
        workflow: Workflow,
    ) -> None:
        """If the run is a sweep, the tries of each job are added to `sweep_tries`, under the job's id."""
        self.record = record
        self._config = config
        self._loop = loop
        self._memberships = memberships
        self._outcomes = OutcomeRecorder(config.store, config.settings, record, request, sweep_tries)
        self._store = config.store
        self._journal = config.journal
        self._request = request
        self._workflow = workflow
        self._jobs: dict[Task, JobRecord] = {}
        self._launches: dict[Task, JobLaunch] = {}
        self._approvals = Approvals()
        self._launcher = JobLauncher(config, loop, record, request, self._approvals, self._save_job)
        self._orphans: set[int] = set()
        """Jobs that could not be resumed. Their launches stay in the journal until they have been ended."""

    @property
    def jobs_running(self) -> int:
        """A job on this machine counts as soon as it has a process."""
        return sum(
            launch.job.status == "in_progress" or (launch.record.pool == "local" and bool(launch.state.agent))
            for launch in self._launches.values()
        )

    def begin(self, kept: list[JobRecord]) -> None:
        """`kept` holds the jobs of an earlier attempt that need not run again."""
        kept = [*reusable_jobs(self._store, self._request, self._workflow), *kept]
        if kept:
            self._journal.add_fact(self.record.id, facts.JobsReused([job.id for job in kept]))
        self._build_graph(kept)

    def _build_graph(self, kept: list[JobRecord]) -> None:
        request = self._request
        self._kept = {job.key: job for job in kept}
        self._graph = Graph(
            self._workflow,
            request.contexts(self._workflow, self.record),
            self._config.policy.known_secrets(request),
            request.selection,
            self._kept_result if kept else None,
            lambda call, caller: request.unfetched.get(call_key(call.workflow, caller), "it was not fetched"),
            self._sweep_copies if request.sweep else None,
        )

    def _kept_result(self, task: Task) -> Finished | None:
        """A key holds a leg's position, which in another run may be that of another combination."""
        assert task.leg
        job = self._kept.get(task.key)
        is_same_leg = job and (job.run == self.record.id or job.matrix == task.leg.matrix)
        return Finished("success", job.outputs) if job and is_same_leg else None

    def resume(self) -> None:
        """Replay the journal, and reconnect to the jobs that were under way."""
        jobs = self._store.runs.jobs(self.record.id, replaced=True)
        tasks = self._replay()
        for member in self._store.concurrency_groups.members_of_run(self.record.id):
            self._memberships.track(self, tasks[member.task], member)
        self._jobs = {tasks[job.key]: job for job in jobs if job.current and job.status != "completed"}
        for task, job in list(self._jobs.items()):
            if launch := self._journal.launch(job.id):
                if not launch.state.has_begun:  # no pool has acted on it, so today's configuration applies
                    self._journal.forget_launch(job.id)
                    launch.pool = ""
                if task.stop_reason and not launch.pool:
                    self._finish(task, Finished("cancelled"))
                else:
                    self._launch(task, launch)
            elif job.awaits_approval:
                self._launch(task, LaunchRecord.new())

    def _replay(self) -> dict[str, Task]:
        """Rebuild the graph from the journal's facts, and return its tasks by key.

        The decisions that follow from those facts were carried out before the restart, so they are discarded.
        """
        recorded = self._journal.facts(self.record.id)
        kept_ids = [job_id for fact in recorded if isinstance(fact, facts.JobsReused) for job_id in fact.jobs]
        self._build_graph(list(filter(None, map(self._store.runs.find_job, kept_ids))))
        tasks = {"": self._graph.root}

        def discard_decisions() -> None:
            for decision in self._graph.decisions:
                tasks[decision.task.key] = decision.task
            self._graph.decisions.clear()

        discard_decisions()
        for fact in recorded:
            if not isinstance(fact, facts.JobsReused):
                facts.apply(self._graph, tasks[fact.task], fact)
                discard_decisions()
        return tasks

    def _sweep_copies(self, job: JobDefinition, leg: Leg) -> list[SweepCopy]:
        assert self._request.sweep
        runner = swept_runner(resolve(evaluate_labels(job, leg.scope), self._config.settings), self._request.sweep)
        find_targets = self._config.fleet.sweep_search(self._request.pools_for(runner), runner)
        return self._request.sweep.copies(find_targets())

    def _add_fact(self, task: Task, fact: facts.Fact) -> None:
        if facts.apply(self._graph, task, fact):
            self._journal.add_fact(self.record.id, fact)
            self._loop.mark_dirty(self.record.id)
            if task is self._graph.root and task.stop_reason and task.state == "running":
                self.record.reason = task.stop_reason  # steps under `always()` may go on for a long time
                self._store.runs.save(self.record)

    def _finish(self, task: Task, outcome: Finished) -> None:
        self._add_fact(task, facts.TaskEnded(task.key, outcome))

    def cancel(self, reason: str, force: bool) -> None:
        """A cancel is also how an approval is refused, so it ends a waiting job whatever its `if` says."""
        waiting = [] if self._graph.root.stop_reason else list(self._approvals.waiting)
        self._add_fact(self._graph.root, facts.TaskCancelled("", reason, force))
        for task in waiting:
            self._add_fact(task, facts.TaskCancelled(task.key, reason))

    def approve(self, job_ids: Collection[int], actor: str) -> None:
        for task in self._approvals.grant(job_ids, actor):
            self._launch(task, LaunchRecord.new())

    def fail_overdue_approvals(self) -> None:
        if overdue := self._approvals.take_overdue():
            with self._loop.changing(), self._loop.containing_bugs(self.record.id):
                for task, reason in overdue.items():
                    self._finish(task, Finished("failure", reason=reason))

    def drop(self, reason: str) -> set[int]:
        """Let go of all state in memory, which a bug may have left inconsistent. Return the jobs that this stops."""
        self._memberships.leave_all(self)
        for launch in self._launches.values():
            launch.drop(reason)
        return {launch.job.id for launch in self._launches.values()}

    def apply_decisions(self) -> None:
        """Carry out what the graph has decided."""
        while self._graph.decisions:
            if self.record.status == "queued" and self._graph.root.state == "running":
                self.record.status, self.record.reason = "in_progress", ""
                self._save_run()
            decision = self._graph.decisions.popleft()
            task = decision.task
            match decision.kind:
                case "queue" if self._leave_out(task):
                    pass
                case "queue":
                    if task.state == "held":
                        self._job(task).set_wait_reason(Waiting("its turn under 'max-parallel'"))
                    self._save_job(self._job(task))
                case "join" if task.state == "grouping":
                    self._join_group(task)
                case "launch" if task.left_out:
                    pass
                case "launch" if task.stop_reason:
                    self._finish(task, Finished("cancelled"))
                case "launch":
                    self._launch(task, LaunchRecord.new())
                case "stop" if task in self._launches:
                    self._launches[task].send(wire.Cancel(task.stop_reason, task.stopped_by_force))
                case "stop" if task in self._approvals.waiting:
                    del self._approvals.waiting[task]
                    self._finish(task, Finished("cancelled"))
                case "end":
                    self._end(task)

    def _leave_out(self, task: Task) -> bool:
        """End a leg whose runner entry has `skip = true`, before it can evict another from a concurrency group.

        This is a fact, and no rule of the graph, since the configuration may differ when the journal is replayed.
        """
        assert task.node and task.leg
        settings = self._config.settings
        if task.state == "done" or not any(entry.skip for entry in settings.runners.values()):
            return False
        try:
            runner = resolve(evaluate_labels(task.node.job, task.leg.scope), settings)
        except EvaluationError:  # its launch reports this
            return False
        if reason := why_left_out(runner, settings):
            self._job(task).labels = tuple(runner.labels)
            self._finish(task, Finished("skipped", reason=reason, skip_cause="selection"))
        return reason is not None

    def _join_group(self, task: Task) -> None:
        if not self._memberships.join(self, task):
            name = task.groups[task.admitted].name
            reason = f"{MAX_GROUP_QUEUE} others already wait in the concurrency group '{name}'"
            self._add_fact(task, facts.TaskCancelled(task.key, reason))

    def on_group_changed(self, task: Task, group_index: int, member: GroupMember, holder: GroupMember) -> None:
        with self._loop.containing_bugs(self.record.id):
            name = task.groups[group_index].name
            if member.evicted_by:
                newcomer = "a later job" if member.evicted_by == self.record.id else f"run {member.evicted_by}"
                reason = f"{newcomer} superseded it in the concurrency group '{name}'"
                self._add_fact(task, facts.TaskSuperseded(task.key, reason))
            elif group_index == task.admitted and member.id == holder.id:
                self._add_fact(task, facts.ConcurrencyGroupAcquired(task.key))
            elif group_index == task.admitted:
                self._set_wait_reason(task, f"the concurrency group '{name}', which run {holder.run} holds")

    def _set_wait_reason(self, task: Task, reason: str) -> None:
        job = self._jobs.get(task)
        if task is self._graph.root and self.record.reason != reason:
            self.record.reason = reason
            self._save_run()
        elif job and job.reason != reason:
            job.set_wait_reason(Waiting(reason))
            self._save_job(job)

    def _save_run(self) -> None:
        self._store.runs.save(self.record)
        self._config.observer.run_changed(self.record)

    def _save_job(self, job: JobRecord) -> None:
        self._store.runs.save_job(job)
        self._config.observer.job_changed(job)

    def _job(self, task: Task) -> JobRecord:
        """Return the task's record, which is created on first use."""
        if task not in self._jobs:
            self._jobs[task] = JobRecord(
                run=self.record.id,
                attempt=self.record.attempt,
                key=task.key,
                path=task.path,
                name=task.name,
                matrix=task.leg.matrix if task.leg else None,
                copy=task.copy.label if task.copy else "",
            )
        return self._jobs[task]

    def _launch(self, task: Task, record: LaunchRecord) -> None:
        """Hand the job to its pool, or fail it with the reason why that is impossible."""
        assert task.node
        if not record.state.has_begun and self._leave_out(task):  # it was queued under an older configuration
            return
        try:
            if context := self._launcher.admit(task, self._job(task), record):
                launch = self._launcher.hand_to_pool(task, record, context, partial(self._on_release, task))
                self._launches[task] = launch
                if task.stop_reason:
                    launch.send(wire.Cancel(task.stop_reason, task.stopped_by_force))
            return
        except EvaluationError as error:
            outcome = Finished("failure", reason=error.format_with_location(task.node.instance.workflow.file))
        except StokerError as error:
            outcome = Finished("failure", reason=str(error), machine_fault=isinstance(error, MachineError))
        if record.state.has_begun:  # a pool was given it before a restart
            self._orphans.add(self._job(task).id)
            end_orphan(self._journal, self._config.fleet, self._job(task).id, outcome.reason)
        self._finish(task, outcome)

    def _on_release(
        self, task: Task, launch: JobLaunch, released: Released, conditions: retries.RetryConditions
    ) -> None:
        with self._loop.changing():
            del self._launches[task]
            self._outcomes.note_release(launch)
            step = retries.decide(launch.record, released, conditions)
            if isinstance(step, retries.Finish) and self._deserves_retry(task, launch, step.outcome, conditions):
                step = retries.Retry(step.outcome)
            match step:
                case retries.Finish(outcome):
                    self._finish(task, outcome)
                case retries.Requeue():
                    self._launch(task, launch.record_for_requeue())
                case retries.Retry(failure):
                    self._replace_job(task, failure)
                    self._launch(task, launch.record_for_retry())
                case retries.RunAlone(outcome):
                    self._replace_job(task, outcome)
                    self._launch(task, launch.record_for_running_alone())

    def _replace_job(self, task: Task, outcome: Finished) -> None:
        """Close the task's record with this outcome, and give the task a new one."""
        job = self._jobs.pop(task)
        job.current = False
        self._close_job(job, outcome)
        self._job(task).approved_by = job.approved_by
        self._save_job(self._job(task))

    def _deserves_retry(
        self, task: Task, launch: JobLaunch, outcome: Finished, conditions: retries.RetryConditions
    ) -> bool:
        """Return whether `[verdicts] retry` applies. It never does to a try, whose failures are the evidence."""
        is_wanted = self._config.settings.verdicts.retry and not self.record.bisection
        if not is_wanted or not retries.failed_by_itself(launch.record, conditions):
            return False
        from stoker.store.results.causes import is_worth_retrying

        launch.job.selector = task.selector()
        self._outcomes.record(launch.job, outcome)
        return is_worth_retrying(self._store, self.record.project, launch.job.id)

    def _close_job(self, job: JobRecord, outcome: Finished) -> None:
        self._outcomes.record(job, outcome)
        self._save_job(job)
        if job.id not in self._orphans:
            self._journal.forget_launch(job.id)
        self._config.policy.job_ended(job)

    def _end(self, task: Task) -> None:
        self._memberships.leave(task)
        outcome = task.outcome
        if task is self._graph.root:
            self.record.status, self.record.finished_at = "completed", time.time()
            self.record.conclusion, self.record.reason = outcome.conclusion, outcome.reason
            self._journal.forget_facts(self.record.id)
            self._launcher.remove_scratch()
            for job in self._outcomes.check_ended_run():
                self._config.observer.job_annotated(job)
            self._save_run()
        elif task.kept and self._kept[task.key].run != self.record.id:
            copy_job(self._store, self._kept[task.key], self._job(task))
            self._config.observer.job_changed(self._job(task))
        elif task.kept:
            self._kept[task.key].current = True
            self._store.runs.save_job(self._kept[task.key])
        elif not (task.inner and task.inner.tasks()) or (outcome.conclusion == "failure" and outcome.reason):
            # A call to a workflow gets a record only if the records of the jobs inside do not explain its outcome.
            job = self._job(task)
            job.forgiven = task.forgiven
            job.selector = () if outcome.conclusion == "success" else task.selector()
            self._close_job(job, outcome)
