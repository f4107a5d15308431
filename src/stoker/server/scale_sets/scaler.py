"""Keeps as many runners for one label as GitHub has jobs for it."""

import logging
import math
import time
from collections import deque

import msgspec

from stoker.engine.launch_record import LaunchRecord
from stoker.github.scale_sets.messages import JobAssigned, JobCompleted, JobStarted, QueueMessage, Statistics
from stoker.protocol.events import Finished
from stoker.protocol.github_runner import RunnerDownload
from stoker.protocol.spec import GitHubRunnerSpec
from stoker.server.scale_sets.runner import Runner, RunnerContext
from stoker.server.scale_sets.runner_state import RunnerState
from stoker.server.scale_sets.start_failures import StartFailures

_SURPLUS_SECONDS = 1.0
"""How long a runner must be surplus before it is retired. A job that GitHub withdraws may come straight back."""

log = logging.getLogger(__name__)


class Scaler:
    """It goes by GitHub's count of assigned jobs, and never by single messages, which may be lost or repeated."""

    def __init__(self, context: RunnerContext, spec: GitHubRunnerSpec, owner_name: str) -> None:
        """`owner_name` is that of the set's organisation or repository."""
        self.runners: list[Runner] = []
        self.failures = StartFailures()
        self._context = context
        self._spec = spec
        self._owner_name = owner_name
        self._surplus_since = math.inf
        self._withdrawn: deque[str] = deque(maxlen=1000)
        """The ids of the jobs that GitHub took back before they had a runner."""
        self._returned_jobs = 0
        """How many of them have come back, and have no runner yet."""

    def resume(self) -> None:
        """Find the runners of an earlier service again."""
        context, engine = self._context, self._context.engine
        for body in context.table.runners(context.key):
            state = msgspec.json.decode(body, type=RunnerState)
            runner = Runner(context, state, engine.store.runs.find_job(state.job_id))
            self.runners.append(runner)
            if state.outcome:
                continue
            record = engine.journal.launch(state.job_id)
            if record and runner.job and runner.job.status != "completed":
                with runner.containing_bugs(runner.job.run):
                    runner.launch(self._spec, record)
            else:  # as in a store that was restored from a backup
                state.is_recorded = True
                runner.end(Finished("cancelled"))

    def handle_message(self, message: QueueMessage) -> None:
        for job in message.jobs:
            if isinstance(job, JobStarted | JobCompleted):
                runner = next((one for one in self.runners if one.state.is_named_in(job)), None)
                was_cancelled = isinstance(job, JobCompleted) and job.result.lower() == "canceled"
                if runner and (runner.state.has_job or not was_cancelled):
                    runner.handle_message(job)
                elif was_cancelled:
                    self._withdrawn.append(job.job_id)
            elif isinstance(job, JobAssigned) and job.job_id in self._withdrawn:
                self._withdrawn.remove(job.job_id)
                self._returned_jobs += 1

    @property
    def _spare(self) -> list[Runner]:
        return [runner for runner in self.runners if runner.state.is_spare and not runner.is_being_retired]

    def shortfall(self, statistics: Statistics) -> int:
        """Return how many more runners are needed. It is negative if some are surplus.

        GitHub may not know yet that a runner has its job. Or it may count one as running whose machine is lost.
        """
        busy = sum(runner.state.counts_as_busy for runner in self.runners)
        wanted = statistics.assigned_jobs - max(busy, statistics.running_jobs)
        if (limit := self._spec.scale_set.max_runners) is not None:
            wanted = min(wanted, limit - busy)
        return max(0, wanted) - len(self._spare)

    def start_runners(
        self, count: int, capacity: int, set_id: int, downloads: tuple[RunnerDownload, ...]
    ) -> list[Runner]:
        """Queue that many for their GPUs, or fewer after a failure.

        GitHub may assign more jobs than the capacity. More waiting runners than that would only hold up other labels.
        With no capacity there is one, whose record says what it waits for.
        """
        for runner in self.runners:
            self.note_success(runner)
        spare = len(self._spare)
        count = min(count, max(capacity, 1) - spare)
        return [self._start(set_id, downloads) for _ in range(self.failures.allowed_starts(count, spare))]

    def _start(self, set_id: int, downloads: tuple[RunnerDownload, ...]) -> Runner:
        context, entry = self._context, self._spec.scale_set
        # A job that has come back has had its wait. Behind newer jobs, a large one might never get its GPUs.
        priority = entry.priority + 1 if self._returned_jobs else entry.priority
        self._returned_jobs = max(0, self._returned_jobs - 1)
        record = LaunchRecord.new()
        record.avoid_machines = self.failures.machines_to_avoid
        with context.engine.journal.transaction():
            job = context.records.new_job(context.key.label, self._owner_name)
            runner = Runner(context, RunnerState(job.id, entry, set_id, priority, downloads), job)
            with runner.containing_bugs(job.run):
                runner.launch(self._spec, record)
        self.runners.append(runner)
        return runner

    def note_success(self, runner: Runner) -> None:
        if runner.state.has_job:
            self.failures.clear(runner.created_at)

    def retire_surplus(self, count: int) -> None:
        """The newest go first, and above all those that are not registered, since they are furthest from a job."""
        now = time.monotonic()
        self._surplus_since = min(self._surplus_since, now) if count > 0 else math.inf
        if now - self._surplus_since >= _SURPLUS_SECONDS:
            self._returned_jobs = 0
            for runner in sorted(self._spare, key=lambda one: (bool(one.state.name), -one.state.job_id))[:count]:
                runner.retire()

    def retire_all(self) -> None:
        for runner in self._spare:
            runner.retire()

    def retire_unfit(self, set_id: int) -> bool:
        """Retire the runners that cannot expect a job any more. Return whether one of them has waited in vain.

        `set_id` is 0 while it is not known.
        """
        has_waited_in_vain = False
        for runner in self._spare:
            if runner.has_faulty_gpu or set_id not in (0, runner.state.set_id):
                runner.retire()
            elif runner.is_overdue:
                log.info("%s: GitHub gave the runner %s no job", self._context.key.label, runner.state.name)
                runner.retire()
                self.failures.add(runner.created_at, machine="")  # or the next would take the same GPUs at once
                has_waited_in_vain = True
        return has_waited_in_vain
