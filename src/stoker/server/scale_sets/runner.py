"""The life of one of GitHub's runners, from its place in the queue to the removal of its registration."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from stoker.engine import retries
from stoker.engine.interfaces import EngineConfig
from stoker.engine.launch import JobLaunch
from stoker.engine.launch_record import LaunchRecord
from stoker.errors import StokerError, describe_bug
from stoker.github.errors import GitHubUnavailableError
from stoker.github.scale_sets.client import ScaleSetClient
from stoker.github.scale_sets.messages import JobCompleted, JobStarted
from stoker.protocol import events, wire
from stoker.protocol.github_runner import GitHubJob
from stoker.protocol.spec import GitHubRunnerSpec
from stoker.retry import backoff
from stoker.server.scale_sets.records import RunnerRecords
from stoker.server.scale_sets.registration import Registration
from stoker.server.scale_sets.runner_state import RunnerState
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.service.scale_sets import ScaleSetKey, ScaleSetStore
from stoker.store.store import is_corruption_error

_RESULT_SECONDS = 10
"""How long GitHub's result is awaited once the runner has ended. After that the runner's own word counts."""
_RESULT_SECONDS_WITHOUT_JOB = 2
"""A runner may have had a job that never reached its hook, such as one whose actions could not be fetched."""
_START_UP_SECONDS = 60
"""How long a registered runner has to connect to GitHub, before its idle time begins to count."""
_REMOVAL_TRIES = 300
_LONGEST_REMOVAL_PAUSE = 300
"""These make about a day, after which GitHub removes an offline runner by itself."""
_NOT_NEEDED = wire.Cancel("the runner is not needed")

log = logging.getLogger(__name__)


class RunnerContext(NamedTuple):
    """What the runners of one set share."""

    key: ScaleSetKey
    engine: EngineConfig
    records: RunnerRecords
    table: ScaleSetStore
    client: ScaleSetClient
    on_change: Callable[[], None]


def _partial_job(message: JobStarted | JobCompleted) -> GitHubJob:
    file = message.workflow_ref.partition("@")[0].split("/", 2)[-1]
    return GitHubJob(
        repository=message.repository, run_id=message.run_id, name=message.name, file=file, event=message.event
    )


class Runner:
    """The lease belongs to the runner, and not to a job: GitHub gives it whichever job of the set it likes.

    For its `JobLaunch` this is the observer, and what contains a bug.
    """

    def __init__(self, context: RunnerContext, state: RunnerState, job: JobRecord | None) -> None:
        """`job` is None if nothing is left of the runner but its registration."""
        self.state = state
        self.job = job
        self.created_at = time.monotonic()
        self.is_being_retired = False
        self._context = context
        self._registration = Registration(context.client, context.key.label, state, self._save)
        self._launch: JobLaunch | None = None
        self._idle_since: float | None = None
        self._changed = asyncio.Event()

    def _save(self) -> None:
        context, state = self._context, self.state
        context.table.save_runner(context.key, state.job_id, msgspec.json.encode(state))
        if state.github_id and self._idle_since is None:
            self._idle_since = time.monotonic() + _START_UP_SECONDS
        self._changed.set()
        context.on_change()

    @property
    def _reports(self) -> Path:
        return self._context.engine.owner.scratch / f"reports-{self.state.job_id}"

    @property
    def is_overdue(self) -> bool:
        """Whether the runner has waited for a job for as long as it may."""
        return self._idle_since is not None and time.monotonic() - self._idle_since >= self.state.entry.idle_seconds

    @property
    def has_faulty_gpu(self) -> bool:
        return bool(self._launch and self._launch.record.hardware_fault)

    @property
    def machine(self) -> str:
        return self._launch.state.machine or self._launch.job.machine if self._launch else ""

    def launch(self, spec: GitHubRunnerSpec, record: LaunchRecord) -> None:
        """Queue the runner for its GPUs, or find it again if `record` is that of an earlier service."""
        assert self.job
        state = self.state
        spec = replace(spec, scale_set=state.entry, priority=state.priority, downloads=state.downloads)
        spec = replace(spec, avoid_machines=record.avoid_machines)
        if state.github_id:
            self._idle_since = time.monotonic()
        self._launch = JobLaunch(
            self._context.engine._replace(observer=self),
            self,
            spec,
            spec.runner.entry.pools,
            self.job,
            record,
            self._registration,
            on_release=lambda launch, released: self._on_release(spec, launch, released),
            may_retry=lambda: state.has_job and state.entry.rerun_lost,
            try_counter=None,
        )
        self._save()
        if cancel := _NOT_NEEDED if state.is_retired else state.cancel:
            self._send(cancel)

    def _send(self, cancel: wire.Cancel) -> None:
        if self._launch and not self.state.outcome:
            self._launch.send(cancel)

    # What the set asks for, and what GitHub reports.

    def retire(self) -> None:
        """Have a runner without a job give its GPUs back."""
        self.is_being_retired = True
        self._changed.set()

    def cancel(self, reason: str, force: bool) -> None:
        """Stop the runner's job. A runner without one must be deregistered first."""
        if not self.state.has_job:
            self.retire()
        elif self.state.cancel != (cancel := wire.Cancel(reason, force)) and not self.state.outcome:
            self.state.cancel = cancel
            self._save()
            self._send(cancel)

    def handle_message(self, message: JobStarted | JobCompleted) -> None:
        """A message may come twice, and before or after the runner's own report of the same."""
        if not self.job or self.state.is_recorded:
            return
        with self._context.engine.journal.transaction(), self.containing_bugs(self.job.run):
            self._context.records.attach(self.job, _partial_job(message), message.queued_at)
            self.state.has_job = True
            if isinstance(message, JobCompleted):
                self.state.result = message.result or "unknown"
            self._save()

    # For the launch.

    def run_changed(self, run: RunRecord) -> None:
        """Do nothing, because a launch changes no run."""

    def job_changed(self, job: JobRecord) -> None:
        """Do nothing, because GitHub shows its own jobs, and the pages read the store."""

    def job_annotated(self, job: JobRecord) -> None:
        """Do nothing, because a launch annotates no job that has ended."""

    def job_event(self, job: JobRecord, event: events.JobEvent, reply: Callable[[wire.ToWorker], None]) -> None:
        state = self.state
        match event:
            case events.RunnerListening():
                self._idle_since = event.at
            case events.GitHubJobReceived():
                self._context.records.attach(job, event.job)
                self._registration.close()
                state.has_job, state.refusal = True, event.refusal
                self._save()
            case events.RunnerFailed():
                state.has_failed = True
                self._save()
            case events.ReportChunk():
                self._reports.touch()
                with self._reports.open("r+b") as file:
                    file.seek(event.offset)
                    file.write(event.data)

    @contextmanager
    def containing_bugs(self, run_id: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_corruption_error(error):
                raise
            self.give_up(run_id, error)

    def give_up(self, run_id: int, bug: Exception) -> bool:
        log.error("the runner of job %d is given up", self.state.job_id, exc_info=bug)
        outcome = events.Finished("failure", reason=describe_bug(bug), internal_error=True)
        if self._launch and not self.state.outcome:
            self._launch.drop(outcome.reason)
        self.end(outcome)
        return True

    def end(self, outcome: events.Finished) -> None:
        self.state.outcome = outcome
        self._save()

    def _on_release(self, spec: GitHubRunnerSpec, launch: JobLaunch, released: events.Released) -> None:
        state = self.state
        self._context.engine.journal.forget_launch(state.job_id)
        conditions = retries.RetryConditions(is_cancelled=state.is_retired or state.cancel is not None)
        match retries.decide(launch.record, released, conditions):
            case retries.Requeue():
                self.launch(spec, launch.record_for_requeue())
            case retries.Finish(outcome) | retries.Retry(outcome):  # only GitHub can run the job again
                state.environment = launch.record.environment
                self.end(outcome)

    # The runner's own task.

    async def _wait_for_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    async def wait_until_ended(self) -> None:
        """Return once the GPUs are free. Until then, retire the runner whenever that is asked for."""
        failures = 0
        while not self.state.outcome:
            if not (self.is_being_retired and self.state.is_spare):
                await self._wait_for_change()
                continue
            try:
                await self._retire()
            except StokerError as error:  # to signal it now could end a job that has just arrived
                failures += 1
                log.warning("cannot deregister the idle runner %s yet: %s", self.state.name, error)
                with suppress(TimeoutError):
                    async with asyncio.timeout(backoff(failures, longest_pause=30)):
                        await self._wait_for_change()

    async def _retire(self) -> None:
        if await self._registration.retire():
            self._send(_NOT_NEEDED)
        else:
            self.state.has_job = True
            self._save()

    async def record(self, hears_from_github: bool) -> None:
        """Store how the runner's job ended, or else that it failed to start."""
        state, records = self.state, self._context.records
        if not self.job:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESULT_SECONDS if state.has_job else _RESULT_SECONDS_WITHOUT_JOB):
                while hears_from_github and state.expects_result:
                    await self._wait_for_change()
        outcome = state.final_outcome()
        if state.has_job or outcome.conclusion == "failure":
            reports = self._reports if self._reports.exists() else None
            await records.finish(self.job, outcome, state.environment, reports, refused=bool(state.refusal))
        else:
            records.discard(self.job)
        state.is_recorded, state.environment = True, None
        self._save()
        self._reports.unlink(missing_ok=True)

    async def deregister(self) -> None:
        """Remove what GitHub still has. It refuses while it thinks that a lost runner is at work."""
        for tries in range(1, _REMOVAL_TRIES):
            try:
                if self.state.is_retired or await self._registration.remove():
                    return
            except GitHubUnavailableError as error:
                log.info("cannot deregister the runner %s yet: %s", self.state.name, error)
            except StokerError as error:
                log.warning("cannot deregister the runner %s: %s", self.state.name, error)
                return
            await asyncio.sleep(backoff(tries, _LONGEST_REMOVAL_PAUSE))
