"""Launches the jobs of one run: puts each through the policy, completes its spec, and hands it to the fleet."""

import shutil
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.engine import retries
from stoker.engine.approvals import Approvals
from stoker.engine.interfaces import EngineConfig, EngineLoop
from stoker.engine.job_api.handler import JobApi
from stoker.engine.launch import JobLaunch
from stoker.engine.launch_record import LaunchRecord
from stoker.engine.left_out import other_system_error
from stoker.engine.packing import JobPacking
from stoker.engine.policy import JobPolicyInput
from stoker.engine.request import RunRequest
from stoker.engine.secrets import pass_secrets
from stoker.engine.sources import SourceProvider
from stoker.engine.specs import cache_mode_of, environment_of, job_spec
from stoker.engine.sweep_tries import TryCounter
from stoker.engine.tasks import Task
from stoker.protocol.events import Released
from stoker.protocol.spec import JobSpec
from stoker.store.history.records import JobRecord, RunRecord

if TYPE_CHECKING:
    from stoker.store.history.job_lengths import JobLengths

OnRelease = Callable[[JobLaunch, Released, retries.RetryConditions], None]


class JobLauncher:
    def __init__(
        self,
        config: EngineConfig,
        loop: EngineLoop,
        run: RunRecord,
        request: RunRequest,
        approvals: Approvals,
        save_job: Callable[[JobRecord], None],
    ) -> None:
        self._config = config
        self._loop = loop
        self._run = run
        self._request = request
        self._approvals = approvals
        self._save_job = save_job
        self._store = config.store
        self._scratch = config.owner.scratch / str(run.id)

    @cached_property
    def _sources(self) -> SourceProvider:
        return self._config.open_sources(self._request)

    def _get_sources(self) -> SourceProvider:
        return self._sources

    def admit(self, task: Task, job: JobRecord, record: LaunchRecord) -> JobPolicyInput | None:
        """Put the job through the policy. Return None if it has to wait for approval."""
        policy = self._config.policy
        spec = job_spec(task, self._config.settings, self._request, self._run)
        job.labels = tuple(spec.runner.labels)
        job.environment = environment_of(task)
        context = JobPolicyInput(self._run, job, self._request, spec, task.permissions(), partial(pass_secrets, task))
        if not record.state.started:  # a running job goes on, whatever has been removed from the configuration since
            self._get_sources()  # raises if the repository is no longer served
            if error := other_system_error(spec.runner):
                raise error
            spec = policy.admit(context)
            if job.environment and policy.needs_approval(context) and not job.approved_by and not record.pool:
                self._approvals.ask(task, job)
                self._save_job(job)
                return None
        return replace(context, spec=policy.configure(spec))

    def hand_to_pool(
        self, task: Task, record: LaunchRecord, context: JobPolicyInput, on_release: OnRelease
    ) -> JobLaunch:
        config, request, job = self._config, self._request, context.job
        pools = request.pools_for(context.spec.runner)
        if not record.pool:
            record.pool = pools[0]
            job.reason = job.public_reason = ""
            job.approval_deadline = job.expected_start = None
            self._save_job(job)
        packing = JobPacking(self._store, self._run, job, context.spec, partial(self._is_safe_to_repeat, context))
        spec = replace(
            packing.plan(record),
            expected_seconds=self._expected_seconds(job, context.spec),
            avoid=record.avoid,
            rather_not=record.rather_not,
            avoid_machines=record.avoid_machines,
        )
        api = JobApi(
            self._store,
            self._scratch,
            self._get_sources,
            config.settings,
            request,
            self._run,
            job,
            cache_mode_of(task, request),
            partial(config.policy.credentials, context),
            partial(config.policy.renew_token, context),
        )

        def conditions() -> retries.RetryConditions:
            has_passed = record.outcome is not None and record.outcome.conclusion == "success"
            may_matter = job.shared_gpus or not has_passed
            return retries.RetryConditions(
                is_cancelled=bool(task.stop_reason),
                is_sweep_copy=task.copy is not None,
                is_safe_to_repeat=may_matter and self._is_safe_to_repeat(context),  # which is slow to work out
                has_benchmarks=job.shared_gpus and packing.has_benchmarks(),
                has_doubtful_failures=job.shared_gpus and packing.has_doubtful_failures(record),
            )

        def record_release(launch: JobLaunch, released: Released) -> None:
            packing.record(record)
            on_release(launch, released, conditions())

        return JobLaunch(
            config,
            self._loop,
            spec,
            pools,
            job,
            record,
            api,
            on_release=record_release,
            may_retry=lambda: retries.may_retry(record, conditions()),
            try_counter=TryCounter(request.sweep, task.node.job) if request.sweep and task.node and task.copy else None,
        )

    @cached_property
    def _lengths(self) -> "JobLengths":
        from stoker.store.history.job_lengths import JobLengths

        return JobLengths(self._store.database, self._run, self._request.options.skip_steps)

    def _expected_seconds(self, job: JobRecord, spec: JobSpec) -> tuple[tuple[str, float], ...]:
        return () if spec.runner.requirements.count == 0 else self._lengths.expected_seconds(job, spec.timeout)

    def _is_safe_to_repeat(self, context: JobPolicyInput) -> bool:
        """A job that deploys or holds a secret may have changed something outside before it was lost."""
        configured = context.spec.runner.entry.retry_lost
        if configured is not None:
            return configured
        return context.spec.job.environment is None and not self._config.policy.may_have_side_effects(context)

    def remove_scratch(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
