"""Turns a leg that is ready to run into the spec that its worker is given."""

import os

from msgspec.structs import replace

from stoker.config import runners
from stoker.config.files import KEY_VARIABLE
from stoker.config.settings import Settings
from stoker.engine.request import RunRequest
from stoker.engine.sweep import Sweep
from stoker.engine.tasks import Task
from stoker.engine.warm_caches import warm_cache_scope
from stoker.protocol.spec import JobSpec
from stoker.store.history.records import RunRecord
from stoker.workflow.evaluation import evaluate_number, evaluate_text
from stoker.workflow.legs import evaluate_labels
from stoker.workflow.nodes import fields

TIMEOUT_MINUTES = 360
CANCEL_MINUTES = 5


def swept_runner(runner: runners.ResolvedRunner, sweep: Sweep) -> runners.ResolvedRunner:
    """Return the runner for a sweep. One with no GPU count would take every GPU, so none could be singled out."""
    count = sweep.gpus or (1 if runner.requirements.count is None else runner.requirements.count)
    return replace(runner, requirements=replace(runner.requirements, count=count))


def private_paths(settings: Settings) -> tuple[str, ...]:
    """Return what a sandbox must hide, and a supervisor cannot know of: the service keeps its variables from it."""
    of_app = (settings.github.private_key_file, settings.github.webhook_secret_file)
    keys = (*of_app, os.environ.get(KEY_VARIABLE), os.environ.get("CREDENTIALS_DIRECTORY"))
    return (*settings.sandbox.hide, *(os.path.abspath(os.path.expanduser(path)) for path in keys if path))


def job_spec(task: Task, settings: Settings, request: RunRequest, run: RunRecord) -> JobSpec:
    """Raise EvaluationError if one of the job's expressions cannot be evaluated."""
    assert task.node and task.leg
    job, instance, scope = task.node.job, task.node.instance, task.leg.scope
    sweep = request.sweep
    # Wider entries are written for trusted jobs, and their variables may hold credentials.
    runner = runners.resolve(evaluate_labels(job, scope), settings, merge_env=not request.untrusted)
    runner = replace(runner, warm_caches=warm_cache_scope(request, task.cache_mode(), settings.warm_caches))
    timeout = 60 * (evaluate_number(job.timeout_minutes, scope) or TIMEOUT_MINUTES)
    place = request.place if request.place and task.is_named() else None
    if task.copy:
        place = task.copy.place
    if sweep and task.copy:
        job, runner = sweep.rewrite(job), swept_runner(runner, sweep)
        if sweep.step:
            timeout *= sweep.repeats
    return JobSpec(
        name=task.name,
        job=job,
        runner=runner,
        gpus=place.gpus if place else (),
        file=instance.workflow.file,
        origin=instance.workflow.origin,
        workflow_env=instance.workflow.env,
        workflow_defaults=instance.workflow.defaults,
        contexts=scope.contexts,
        repository=scope.contexts["github"]["repository"],
        run_id=run.id,
        run_attempt=run.attempt,
        timeout=timeout,
        cancel_timeout=60 * (evaluate_number(job.cancel_timeout_minutes, scope) or CANCEL_MINUTES),
        options=request.options,
        actions=settings.actions,
        expects_id_token=(task.permissions() or {}).get("id-token") == "write",
        containers=settings.containers,
        health=settings.health,
        private_paths=private_paths(settings),
        machine=place.machine if place else "",
        priority=request.priority,
        untrusted=request.untrusted,
    )


def environment_of(task: Task) -> str:
    """Raise EvaluationError if one of the job's expressions cannot be evaluated."""
    assert task.node and task.leg
    environment = task.node.job.environment
    return evaluate_text(fields(environment).get("name", environment), task.leg.scope).strip()


def cache_mode_of(task: Task, request: RunRequest) -> str:
    """In a try, only the jobs that the bisected one needs may save caches, which is how some hand their build on."""
    mode = task.cache_mode()
    if request.bisection and task.is_named():
        return "read" if mode in ("", "read", "write") else "none"
    return mode
