"""Decides whether a job may share its GPUs, and keeps the measurements on which that rests."""

import hashlib
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from stoker.config.pools import SshPoolConfig
from stoker.config.settings import RunnerConfig
from stoker.engine.launch_record import LaunchRecord
from stoker.gpu.leasing.footprint import Footprint
from stoker.protocol.spec import JobSpec
from stoker.store.history.footprints import FootprintRecord, FootprintStore, leg_of
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store


def _digest_of_steps(spec: JobSpec) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(spec.job.steps)).hexdigest()


def _with_configured_needs(footprint: Footprint, entry: RunnerConfig) -> Footprint:
    """A runner's `cpus` and `memory_gib` are what each of its jobs may count on, whatever was measured."""
    memory = int(entry.memory_gib * 2**30) if entry.memory_gib else footprint.memory
    return replace(footprint, cores=entry.cpus or footprint.cores, memory=memory)


class JobPacking:
    """The part that one execution of a job has in packing."""

    def __init__(
        self, store: Store, run: RunRecord, job: JobRecord, spec: JobSpec, is_safe_to_repeat: Callable[[], bool]
    ) -> None:
        self._store = store
        self._footprints = FootprintStore(store.database)
        self._run = run
        self._job = job
        self._spec = spec
        self._is_safe_to_repeat = is_safe_to_repeat
        self._was_free_to_share = False

    @property
    def _leg(self) -> str:
        return leg_of(self._run, self._job, self._spec.options.skip_steps)

    @property
    def _is_experiment(self) -> bool:
        return bool(self._run.bisection or self._job.copy)

    def has_benchmarks(self) -> bool:
        return self._store.observations.has_benchmarks(self._run.project, self._run.file, self._job.leg_name)

    def _failures_of(self, job_id: int) -> set[str | int]:
        """Return the names of a job's failed steps, and the numbers of its tests that failed at least once."""
        failures: set[str | int] = {step.name for step in self._store.runs.steps(job_id) if step.outcome == "failure"}
        if observed := self._store.observations.find(self._run.project, source_for_job(job_id)):
            for tests in self._store.results.tests([observed]).values():
                failures.update(test for test, (_, failed) in tests.tallies.items() if failed)
        return failures

    def has_doubtful_failures(self, launch: LaunchRecord) -> bool:
        """Return whether a step or a test has failed that may have done so only because the GPUs were shared.

        What also failed when the job last passed alone is taken to fail anyway, unless a neighbour overran.
        """
        failures, alone = self._failures_of(self._job.id), self._footprints.last_pass_alone(self._leg)
        if failures and alone and not (launch.measured and launch.measured.neighbour_overran):
            failures -= self._failures_of(alone.job)
        return bool(failures)

    def _why_never_shared(self) -> str:
        if self._spec.runner.entry.exclusive:
            return "its runner is exclusive"
        if self._is_experiment:
            return "it is part of a sweep or a bisection"
        if self._spec.untrusted:
            return "its code comes from a fork"
        if self.has_benchmarks():
            return "it has produced benchmarks"
        if not self._is_safe_to_repeat():
            return "it would not be safe to run it a second time"
        return ""

    def plan(self, launch: LaunchRecord) -> JobSpec:
        """Return the job's spec, with its footprint if it may share its GPUs, and otherwise with the reason why not."""
        spec = self._spec
        if not spec.runner.entry.pack or spec.runner.requirements.count == 0:
            return spec
        if reason := self._why_never_shared():
            return replace(spec, why_alone=reason)
        spec = replace(spec, catches_peaks=True)
        if launch.is_retry or launch.must_run_alone:
            return replace(spec, why_alone="this is a retry")
        if spec.options.shell_on_failure or spec.options.share:
            return replace(spec, why_alone="the run has --shell-on-failure or --share")
        if footprint := self._footprints.find(self._leg, _digest_of_steps(spec)):
            self._was_free_to_share = True
            return replace(spec, footprint=_with_configured_needs(footprint, spec.runner.entry))
        return replace(spec, why_alone="it has not yet passed with its GPU memory measured")

    def _would_gain(self, launch: LaunchRecord) -> bool:
        """Return whether `stoker usage` should count this launch as one that packing would have made cheaper."""
        pool_can_pack = launch.pool_entry is None or isinstance(launch.pool_entry, SshPoolConfig)
        is_repeat = launch.is_retry or launch.must_run_alone
        return pool_can_pack and not (is_repeat or self._was_free_to_share or self._why_never_shared())

    def record(self, launch: LaunchRecord) -> None:
        """Store what a released launch measured. A fork's job and an experiment say nothing of the usual job."""
        measured = launch.measured
        if not measured or not measured.footprint or self._spec.untrusted or self._is_experiment:
            return
        self._footprints.add(
            FootprintRecord(
                job=self._job.id,
                leg=self._leg,
                steps=_digest_of_steps(self._spec),
                passed=launch.outcome is not None and launch.outcome.conclusion == "success",
                was_shared=measured.was_shared,
                copies=measured.copies if measured.copies > 1 and self._would_gain(launch) else 1,
                footprint=measured.footprint,
            )
        )
