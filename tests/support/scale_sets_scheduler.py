"""How the stand-in for GitHub moves jobs from its queue, through a scale set, to a runner."""

import math
import threading
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field

from support.box import until
from support.scale_sets_jobs import Job

_HELD_STATES = ("assigned", "offered", "running")
_SILENCE_UNTIL_OFFLINE = 1


@dataclass(eq=False)
class Session:
    """The one listener of a scale set."""

    owner: str
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    token: str | None = field(default_factory=lambda: uuid.uuid4().hex)
    seen_at: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class ScaleSet:
    """A label, with its queue of messages. The queue outlives a session."""

    id: int
    name: str
    target: str
    group_id: int = 1
    updates_disabled: bool = True
    session: Session | None = None
    capacity: int = 0
    unsent: list = field(default_factory=list)
    """The jobs and the entries that the next message will have."""
    unacknowledged: dict | None = None


@dataclass(eq=False)
class Runner:
    """A registration. Its times are monotonic."""

    id: int
    name: str
    scale_set: ScaleSet
    url: str
    config: str = ""
    job: Job | None = None
    version: str = ""
    registered_at: float = field(default_factory=time.monotonic)
    connected_at: float | None = None
    seen_at: float = -math.inf
    removed_by: str = ""
    """Who has removed it: "client", or "github" after its job."""

    @property
    def is_busy(self):
        return bool(self.job and not self.job.result)

    @property
    def status(self):
        return "online" if time.monotonic() - self.seen_at < _SILENCE_UNTIL_OFFLINE else "offline"


class Scheduler:
    """The jobs, scale sets and runners of `ScaleSetGitHub`, and the faults that it plays."""

    def __init__(self):
        self.jobs = []
        self.sets = {}
        """By label."""
        self.all_runners = {}
        """By id, including those that have been removed."""
        self.capacities = {}
        """For each label, the capacity that each poll has named."""
        self.groups = {"Default": 1, "gpus": 3}
        self.registration_tokens, self.admin_tokens = {}, {}
        self.admin_token_lifetime = 1200
        self.poll_seconds = 1
        """How long a scale set's poll is held. GitHub takes about 50 seconds."""
        self.pickup_seconds = 15
        """After this long, a job that a runner was offered and has not acquired is free for another."""
        self.lost_after_seconds = math.inf
        """After this long without a request from its runner, a running job fails."""
        self.session_seconds = math.inf
        """After this long without a poll, a session no longer blocks a new one."""
        self.needs_acquiring = False
        """Whether a job comes as JobAvailable first."""
        self.takes_newest = False
        """Whether a runner gets the newest job instead of the oldest."""
        self.lost_acknowledgements = 0
        """So many of the next messages come twice."""
        self.oldest_version = "0"
        """An older runner is told that it is too old."""
        self.is_closed = False
        self._changed = threading.Condition(self.lock)

    @property
    def runners(self):
        """The registered runners, by id."""
        with self.lock:
            return {runner.id: runner for runner in self.all_runners.values() if not runner.removed_by}

    @property
    def sessions(self):
        """The open sessions, by label."""
        with self.lock:
            return {label: scale_set.session for label, scale_set in self.sets.items() if scale_set.session}

    def queue(self, label, workflow, **details):
        """Queue the one job of a workflow. `details` are fields of `Job`."""
        with self.changing():
            details = {"repository": self.name, "run_id": next(self.ids)} | details
            self.jobs.append(job := Job(next(self.ids), label, workflow, **details))
        return job

    def wait(self, *jobs):
        until(lambda: all(job.result for job in jobs), "the jobs to end on GitHub")

    def rerun(self, job):
        """Queue the next attempt of a job."""
        with self.changing():
            self.jobs.append(again := job.next_attempt(next(self.ids)))
        return again

    def cancel(self, job):
        """A running job's runner is told. Any other job ends at once, without a runner."""
        with self.changing():
            if job.state == "running":
                job.must_cancel = True
            elif not job.result:
                self._take_back(job)
                self.complete(job, "canceled")

    def release_job(self, job):
        """Let runners have a job that was queued with `is_held`."""
        with self.changing():
            job.is_held = False

    def reassign(self, job):
        """As when no runner came in time: report an assigned job as cancelled, and assign it again."""
        with self.changing():
            assert job.state == "assigned", job.state
            self._tell(job, "JobCompleted", result="canceled")
            job.state, job.scale_set, job.request_id = "queued", None, next(self.ids)

    def lose(self, job):
        """Fail a running job, as when its runner has not been heard of for ten minutes."""
        with self.changing():
            assert job.state == "running", job.state
            self.complete(job, "failed")

    def add_set(self, label, target=None, **fields):
        with self.changing():
            self.sets[label] = ScaleSet(next(self.ids), label, target or self.owner, **fields)
            return self.sets[label]

    def delete_set(self, label):
        """Make a set vanish, with its session and its idle runners. Its waiting jobs go back to the queue."""
        with self.changing():
            scale_set = self.sets.pop(label)
            for job in self._jobs_of(scale_set, "available", "assigned", "offered"):
                self._take_back(job)
                job.state, job.scale_set = "queued", None
            for runner in self.runners.values():
                if runner.scale_set is scale_set and not runner.is_busy:
                    runner.removed_by = "github"

    def open_session(self, label, owner="another listener"):
        """Open a session. Called by a test, it causes a conflict until `end_session`."""
        with self.changing():
            scale_set = self.sets.get(label) or self.add_set(label)
            scale_set.session = Session(owner)
            for job in self._jobs_of(scale_set, "available"):  # the new listener is asked again
                job.state, job.scale_set = "queued", None
            return scale_set.session

    def end_session(self, label):
        with self.changing():
            self.sets[label].session = None

    def expire_queue_tokens(self):
        with self.changing():
            for session in self.sessions.values():
                session.token = None

    def expire_admin_tokens(self):
        self.admin_tokens.clear()

    # The rest is for the stand-in's own routes.

    @contextmanager
    def changing(self):
        with self._changed:
            yield
            self._advance()
            self._changed.notify_all()

    def hold(self, request, find_reply, seconds):
        """Hold a poll until `find_reply` has one. Return None if the time is up, or the client has gone."""
        deadline = time.monotonic() + seconds
        with self._changed:
            while not (self.is_closed or request.is_abandoned):
                self._advance()
                if (reply := find_reply()) or time.monotonic() >= deadline:
                    return reply
                self._changed.wait(min(0.25, deadline - time.monotonic()))
        return None

    def statistics(self, scale_set):
        runners = [runner for runner in self.runners.values() if runner.scale_set is scale_set]
        return {
            "totalAvailableJobs": len(self._jobs_of(scale_set, "available")),
            "totalAcquiredJobs": 0,
            "totalAssignedJobs": len(self._jobs_of(scale_set, *_HELD_STATES)),
            "totalRunningJobs": len(self._jobs_of(scale_set, "running")),
            "totalRegisteredRunners": len(runners),
            "totalBusyRunners": sum(runner.is_busy for runner in runners),
            "totalIdleRunners": sum(not runner.is_busy and runner.status == "online" for runner in runners),
        }

    def assign(self, job):
        job.enter("assigned")
        self._tell(job, "JobAssigned")

    def offer_job(self, runner):
        waiting = [job for job in self._jobs_of(runner.scale_set, "assigned") if not job.is_held]
        if runner.job or not waiting:
            return None
        job = runner.job = waiting[-1 if self.takes_newest else 0]
        job.runner = runner
        job.enter("offered")
        return job

    def start(self, job):
        job.enter("running")
        job.times_run += 1
        self._tell(job, "JobStarted")

    def complete(self, job, result):
        job.enter("completed")
        if job.runner:
            job.runner.removed_by = "github"
        if job.scale_set:
            self._tell(job, "JobCompleted", result=result)
        job.result = result

    def _jobs_of(self, scale_set, *states):
        return [job for job in self.jobs if job.scale_set is scale_set and job.state in states]

    def _tell(self, job, kind, **more):
        job.scale_set.unsent.append((job, job.queue_entry(kind) | more))
        self._changed.notify_all()

    def _take_back(self, job):
        if job.state == "offered":
            job.runner.job, job.runner, job.state = None, None, "assigned"

    def _advance(self):
        now = time.monotonic()
        for job in self.jobs:
            if job.state == "offered" and now - job.times["offered"] > self.pickup_seconds:
                self._take_back(job)
            elif job.state == "running" and now - job.runner.seen_at > self.lost_after_seconds:
                self.complete(job, "failed")
        for label, scale_set in self.sets.items():
            room = scale_set.capacity - len(self._jobs_of(scale_set, "available", *_HELD_STATES))
            for job in [job for job in self._jobs_of(None, "queued") if job.label == label][: max(room, 0)]:
                job.scale_set = scale_set
                if self.needs_acquiring:
                    job.enter("available")
                    self._tell(job, "JobAvailable")
                else:
                    self.assign(job)
