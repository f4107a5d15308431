"""A leg that is ready, as what a worker is given."""

from collections.abc import Mapping

from msgspec.structs import replace

from stoker.config import runners
from stoker.config.settings import Settings
from stoker.engine.request import RunRequest
from stoker.engine.sweep import Sweep
from stoker.engine.tasks import Task
from stoker.protocol.spec import JobSpec
from stoker.workflow.evaluation import number_of, text_of
from stoker.workflow.legs import labels_of
from stoker.workflow.nodes import fields
from stoker.workflow.usage import secrets_in

TIMEOUT_MINUTES = 360
CANCEL_MINUTES = 5


def swept_runner(runner: runners.Runner, sweep: Sweep) -> runners.Runner:
    """A runner that names no count would take every GPU at once, and then none could be told from another."""
    count = sweep.gpus or (1 if runner.need.count is None else runner.need.count)
    return replace(runner, need=replace(runner.need, count=count))


def job_spec(task: Task, settings: Settings, request: RunRequest) -> JobSpec:
    """Raises EvaluationError."""
    assert task.node and task.leg
    job, instance, scope = task.node.job, task.node.instance, task.leg.scope
    sweep = request.sweep
    masks = (value for caller in task.callers() if caller.inner for value in caller.inner.secrets.values())
    runner = runners.resolve(labels_of(job, scope), settings)
    timeout = 60 * (number_of(job.timeout_minutes, scope) or TIMEOUT_MINUTES)
    gpus = task.copy.place.gpus if task.copy else ()
    if sweep and task.copy:
        job, runner, timeout = (
            sweep.rewrite(job),
            swept_runner(runner, sweep),
            timeout * (sweep.repeats if sweep.step else 1),
        )
    return JobSpec(
        name=task.name,
        job=job,
        runner=runner,
        gpus=gpus,
        file=instance.workflow.file,
        origin=instance.workflow.origin,
        workflow_env=instance.workflow.env,
        workflow_defaults=instance.workflow.defaults,
        contexts=scope.contexts,
        secrets=instance.secrets,
        masks=tuple(dict.fromkeys(masks)),
        timeout=timeout,
        cancel_timeout=60 * (number_of(job.cancel_timeout_minutes, scope) or CANCEL_MINUTES),
        options=request.options,
        actions=settings.actions,
        containers=settings.containers,
        health=settings.health,
        machine=task.copy.place.machine if task.copy else "",
        priority=request.priority,
        untrusted=request.untrusted,
    )


def environment_of(task: Task) -> str:
    """Raises EvaluationError."""
    assert task.node and task.leg
    environment = task.node.job.environment
    return text_of(fields(environment).get("name", environment), task.leg.scope).strip()


def allow_writing(permissions: Mapping[str, str]) -> bool:
    """Whether a token with these permissions can change anything. Stoker issues no `id-token`."""
    return any(level == "write" for name, level in permissions.items() if name != "id-token")


def may_repeat(spec: JobSpec, permissions: dict[str, str] | None) -> bool:
    """Whether a job that was lost midway can start over. One that deploys or holds a secret may have acted outside."""
    if (configured := spec.runner.entry.retry_lost) is not None:
        return configured
    if spec.options.served:
        return spec.job.environment is None and not spec.stored_secrets
    if "GITHUB_TOKEN" in spec.secrets and allow_writing(permissions or {}):  # actions take the token unasked
        return False
    named = secrets_in((spec.job, spec.workflow_env))
    return spec.job.environment is None and not any(name in named or "*" in named for name in spec.secrets)
