"""Predicts what a run would do, as far as that is known before any job has run."""

from msgspec import Struct

from stoker.expressions.evaluator import ExpressionScope, NotYetKnown, Pending
from stoker.expressions.values import Value
from stoker.workflow import legs
from stoker.workflow.evaluation import EvaluationError, evaluate_if, status_functions
from stoker.workflow.job_limit import JobCountLimit
from stoker.workflow.model import JobDefinition, Workflow
from stoker.workflow.selection import JobSelection

NO_LEG_SELECTED = "no leg of its matrix is selected"


class LegSource(Struct, frozen=True):
    """Where a planned leg is defined, and the contexts that it has. Some of their values may be pending."""

    workflow: Workflow
    job: JobDefinition
    contexts: dict[str, Value]


class PlannedJob(Struct):
    """One leg that a run would start, or a whole job whose matrix cannot be expanded yet."""

    id: str
    name: str
    needs: tuple[str, ...]
    source: LegSource
    matrix: dict[str, Value] | None = None
    runs_on: list[str] | None = None
    condition: str | None = None
    """An `if` that only the run can decide."""
    waits_for: str | None = None
    """The output that its matrix or its labels depend on."""
    dynamic_matrix: bool = False
    error: str | None = None
    uses: str | None = None
    called: "Plan | None" = None


class SkippedJob(Struct):
    """A job that a run would skip."""

    id: str
    name: str
    reason: str


class Plan(Struct):
    """The jobs of one workflow that a run would start, and those that it would skip."""

    jobs: list[PlannedJob] = []
    skipped: list[SkippedJob] = []

    def all_jobs(self) -> list[PlannedJob]:
        """Return the jobs, each followed by those of the workflow that it calls."""
        jobs = []
        for job in self.jobs:
            jobs.append(job)
            if job.called:
                jobs += job.called.all_jobs()
        return jobs


def skip_reason(job: JobDefinition, unmet: dict[str, str]) -> str:
    """Explain why a job is skipped. `unmet` holds the result of each ancestor that did not succeed."""
    if unmet:
        name, result = next(iter(unmet.items()))
        verb = {"failure": "failed", "cancelled": "was cancelled"}.get(result, "is skipped")
        return f"it needs '{name}', which {verb}"
    return f"its condition is false: {' '.join(job.condition.source.split()) if job.condition else ''}"


def _planning_scope(
    workflow: Workflow, job: JobDefinition, contexts: dict[str, Value], skipped: dict[str, str]
) -> ExpressionScope:
    """Return a job's scope, in which the result of each job that it needs is pending unless that job is skipped."""
    needs: dict[str, Value] = {}
    for name in job.needs:
        if name in skipped:
            needs[name] = {"result": "skipped", "outputs": {}}
        else:
            needs[name] = {"result": Pending(f"the result of '{name}'"), "outputs": Pending(f"the outputs of '{name}'")}
    if not job.needs:
        return ExpressionScope(contexts | {"needs": needs}, status_functions(True, False, False))
    blocked = not workflow.ancestors(job).isdisjoint(skipped)
    return ExpressionScope(contexts | {"needs": needs}, status_functions(False if blocked else None, None, None))


def _plan_leg(
    workflow: Workflow, job: JobDefinition, leg: legs.Leg, selection: JobSelection, allowance: JobCountLimit
) -> PlannedJob:
    planned = PlannedJob(job.id, leg.name, job.needs, LegSource(workflow, job, leg.scope.contexts), leg.matrix)
    try:
        if job.call is None:
            planned.runs_on = legs.evaluate_labels(job, leg.scope)
        else:
            planned.uses = job.call.workflow.text
            if callee := workflow.called.get(job.id):
                allowance.count_call(job, callee)
                contexts = leg.scope.contexts | {"inputs": legs.evaluate_call_inputs(job.call, callee, leg.scope)}
                planned.called = plan(callee, contexts, selection.for_callee(job), allowance)
    except NotYetKnown as unknown:
        planned.waits_for = str(unknown)
    except EvaluationError as error:
        planned.error = error.format_with_location(workflow.file)
    return planned


def plan(
    workflow: Workflow, contexts: dict[str, Value], selection: JobSelection, allowance: JobCountLimit | None = None
) -> Plan:
    """Plan the selected jobs of a workflow. An evaluation error is recorded in its job, and not raised."""
    result, allowance = Plan(), allowance or JobCountLimit()
    skipped: dict[str, str] = {}
    for job in selection.select_jobs(workflow):
        scope = _planning_scope(workflow, job, contexts, skipped)
        name, source = legs.unexpanded_name(job), LegSource(workflow, job, scope.contexts)
        runs: bool | None = True
        try:
            runs = selection.forces(job) or evaluate_if(job.condition, scope)
            chosen = [] if runs is False else selection.select_legs(job, allowance.expand(job, scope).legs)
            entries = [_plan_leg(workflow, job, leg, selection, allowance) for leg in chosen]
        except NotYetKnown as unknown:
            entries = [PlannedJob(job.id, name, job.needs, source, waits_for=str(unknown), dynamic_matrix=True)]
        except EvaluationError as error:
            entries = [PlannedJob(job.id, name, job.needs, source, error=error.format_with_location(workflow.file))]
        for entry in entries:
            entry.condition = " ".join(job.condition.source.split()) if runs is None and job.condition else None
        result.jobs += entries
        if not entries:
            unmet = {other: "skipped" for other in skipped if other in workflow.ancestors(job)}
            reason = skip_reason(job, unmet) if runs is False else NO_LEG_SELECTED
            result.skipped.append(SkippedJob(job.id, name, reason))
            skipped[job.id] = "skipped"
    return result
