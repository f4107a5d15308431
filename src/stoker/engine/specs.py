"""Turns a leg that is ready to run into the spec and the secrets that its worker is given."""

from msgspec.structs import replace

from stoker.config import runners
from stoker.config.settings import Settings
from stoker.engine.request import RunRequest
from stoker.engine.sweep import Sweep
from stoker.engine.tasks import Task
from stoker.errors import StokerError
from stoker.expressions.evaluator import ExpressionScope
from stoker.protocol.spec import JobSpec
from stoker.store.history.records import RunRecord
from stoker.workflow.evaluation import EvaluationError, evaluate_number, evaluate_text, evaluate_text_mapping
from stoker.workflow.legs import evaluate_labels
from stoker.workflow.model import WorkflowCall
from stoker.workflow.nodes import fields, text

TIMEOUT_MINUTES = 360
CANCEL_MINUTES = 5


def swept_runner(runner: runners.ResolvedRunner, sweep: Sweep) -> runners.ResolvedRunner:
    """Return the runner for a sweep. One with no GPU count would take every GPU, so none could be singled out."""
    count = sweep.gpus or (1 if runner.requirements.count is None else runner.requirements.count)
    return replace(runner, requirements=replace(runner.requirements, count=count))


def job_spec(task: Task, settings: Settings, request: RunRequest, run: RunRecord) -> JobSpec:
    """Raise EvaluationError if one of the job's expressions cannot be evaluated."""
    assert task.node and task.leg
    job, instance, scope = task.node.job, task.node.instance, task.leg.scope
    sweep = request.sweep
    runner = runners.resolve(evaluate_labels(job, scope), settings)
    timeout = 60 * (evaluate_number(job.timeout_minutes, scope) or TIMEOUT_MINUTES)
    gpus = task.copy.place.gpus if task.copy else ()
    if sweep and task.copy:
        job, runner = sweep.rewrite(job), swept_runner(runner, sweep)
        if sweep.step:
            timeout *= sweep.repeats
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
        repository=scope.contexts["github"]["repository"],
        run_id=run.id,
        run_attempt=run.attempt,
        timeout=timeout,
        cancel_timeout=60 * (evaluate_number(job.cancel_timeout_minutes, scope) or CANCEL_MINUTES),
        options=request.options,
        actions=settings.actions,
        containers=settings.containers,
        health=settings.health,
        machine=task.copy.place.machine if task.copy else "",
        priority=request.priority,
        untrusted=request.untrusted,
    )


def environment_of(task: Task) -> str:
    """Raise EvaluationError if one of the job's expressions cannot be evaluated."""
    assert task.node and task.leg
    environment = task.node.job.environment
    return evaluate_text(fields(environment).get("name", environment), task.leg.scope).strip()


def _secrets_for_callee(call: WorkflowCall, secrets: dict[str, str], scope: ExpressionScope) -> dict[str, str]:
    if text(call.secrets) == "inherit":
        return secrets
    github = scope.contexts["github"] | {"token": secrets.get("GITHUB_TOKEN", "")}
    passed = evaluate_text_mapping(call.secrets, scope.with_contexts(secrets=secrets, github=github))
    always = {name: value for name, value in secrets.items() if name in ("GITHUB_TOKEN", "ACTIONS_STEP_DEBUG")}
    return always | {name.upper(): value for name, value in passed.items()}


def pass_secrets(task: Task, run_secrets: dict[str, str]) -> list[dict[str, str]]:
    """Return the secrets of each workflow, from the run's own down to the one that holds the task.

    Raise StokerError if a caller's `secrets:` cannot be evaluated.
    """
    by_workflow = [run_secrets]
    for caller in reversed(list(task.callers())):
        if caller.node and caller.leg and caller.node.job.call:
            try:
                by_workflow.append(_secrets_for_callee(caller.node.job.call, by_workflow[-1], caller.leg.scope))
            except EvaluationError as error:
                raise StokerError(error.format_with_location(caller.node.instance.workflow.file)) from None
    return by_workflow
