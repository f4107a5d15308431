"""`stoker plan`: shows what a run would do, without running it."""

from collections.abc import Iterator
from typing import Any

import click

from stoker.cli.terminal import output
from stoker.cli.terminal.output import dim, styled
from stoker.cli.workflows.flags import RunFlags, RunSetup, print_check_warnings, run_options
from stoker.cli.workflows.outlook import Outlook, Outlooks
from stoker.expressions.evaluator import Pending
from stoker.project.events import NO_COMMIT
from stoker.project.triggering import TriggerDecision
from stoker.wording import one_line, strip_escapes
from stoker.workflow.plan import Plan, PlannedJob
from stoker.workflow.secret_usage import workflow_secret_names


def _job_document(job: PlannedJob, outlooks: Outlooks) -> dict[str, Any]:
    outlook = outlooks.of(job)
    about: dict[str, Any] = {"id": job.id, "name": job.name, "matrix": job.matrix, "runs_on": job.runs_on}
    about |= {"needs": job.needs, "dynamic_matrix": job.dynamic_matrix, "obstacles": outlook.obstacles}
    if job.runs_on and outlook.runner:
        need = outlook.runner.requirements
        about["runner"] = {
            "reading": outlook.runner.describe(),
            "gpus": "all" if need.count is None else need.count,
            **{key: getattr(need, key) or None for key in ("vendor", "arch", "model")},
            "pool": outlook.pool,
            "obstacle": outlook.mismatch,
        }
    optional = {"if": job.condition, "waits_for": job.waits_for, "error": job.error, "uses": job.uses}
    about |= {key: value for key, value in optional.items() if value}
    return about | (_plan_document(job.called, outlooks) if job.called else {})


def _plan_document(plan: Plan, outlooks: Outlooks) -> dict[str, Any]:
    jobs, left_out = [], []
    for job in plan.jobs:
        if reason := outlooks.of(job).left_out:
            leg = {"matrix": job.matrix, "runs_on": job.runs_on, "left_out": True}
            left_out.append({"id": job.id, "name": job.name, "reason": reason} | leg)
        else:
            jobs.append(_job_document(job, outlooks))
    return {"jobs": jobs, "skipped": [*plan.skipped, *left_out]}


def _unset_secrets(decision: TriggerDecision, setup: RunSetup) -> list[str]:
    return [] if decision.why_not else sorted(workflow_secret_names(decision.loaded.workflow) - setup.secrets.keys())


def _unset_inputs(decision: TriggerDecision) -> list[str]:
    return [name for name, value in decision.inputs.items() if isinstance(value, Pending)]


def _workflow_document(decision: TriggerDecision, plan: Plan, setup: RunSetup, outlooks: Outlooks) -> dict[str, Any]:
    workflow = decision.loaded.workflow
    about = {"file": workflow.file, "name": workflow.name, "event": decision.event.name, "ref": decision.event.ref}
    known = {name: value for name, value in decision.inputs.items() if name not in _unset_inputs(decision)}
    trigger: dict[str, Any] = {"triggered": decision.why_not is None, "reason": decision.why_not, "inputs": known}
    trigger["unset_inputs"] = _unset_inputs(decision)
    return about | trigger | _plan_document(plan, outlooks) | {"unset_secrets": _unset_secrets(decision, setup)}


def _describe_placement(job: PlannedJob, outlook: Outlook) -> str:
    if outlook.left_out:
        return dim(f"skipped: {outlook.left_out}")
    if job.error:
        return styled(f"fails: {job.error}", "red")
    if job.uses:
        return dim(f"calls {job.uses}" + ("" if job.called else ", whose jobs are not known yet"))
    if job.runs_on is None or outlook.runner is None:
        return dim(f"its {'matrix' if job.dynamic_matrix else 'runner'} waits for {job.waits_for}")
    runner, pool = outlook.runner, outlook.pool
    description = runner.describe() if pool == "local" else f"{runner.describe()} on {pool}"
    return f"{one_line(', '.join(job.runs_on))} {dim(f'-> {description}')}"


def _rows(plan: Plan, outlooks: Outlooks, indent: str) -> Iterator[list[str]]:
    """Yield the table rows of a plan.

    Jobs follow those that they need, and called jobs are indented under their caller.
    """
    for index, job in enumerate(plan.jobs):
        if not index or plan.jobs[index - 1].id != job.id:
            legs = sum(other.id == job.id for other in plan.jobs)
            facts = []
            if legs > 1:
                facts.append(f"{legs} legs")
            if job.needs:
                facts.append(f"needs {', '.join(job.needs)}")
            if job.condition:
                facts.append(f"if {job.condition}")
            if facts or job.name != job.id:
                yield [f"{indent}{styled(job.id, bold=True)}  {dim('; '.join(facts))}"]
                inner = indent + "  "
            else:
                inner = indent
        placement = _describe_placement(job, outlooks.of(job)) + outlooks.of(job).marker()
        yield [inner + styled(one_line(job.name), bold=inner == indent), placement]
        if job.called:
            yield from _rows(job.called, outlooks, inner + "    ")
    for skipped in plan.skipped:
        yield [indent + dim(f"{skipped.id} is skipped: {skipped.reason}")]


def _print_workflow(decision: TriggerDecision, plan: Plan, setup: RunSetup, outlooks: Outlooks) -> None:
    workflow, event = decision.loaded.workflow, decision.event
    title = styled(one_line(workflow.name), bold=True)
    if workflow.name != workflow.file:
        title += dim(f" ({workflow.file})")
    if decision.why_not:
        output.echo(f"{title} does not run: {strip_escapes(decision.why_not)}")
        return
    output.echo(f"{title} runs for {event.name} on {strip_escapes(event.ref)}")
    output.echo(output.table(list(_rows(plan, outlooks, "  "))))
    for line in outlooks.obstacle_lines(plan):
        output.echo(line)
    for what, names in (
        ("Unset secrets:", _unset_secrets(decision, setup)),
        ("A run needs the inputs:", _unset_inputs(decision)),
    ):
        if names:
            output.echo(f"  {styled(what, 'yellow')} {one_line(', '.join(names))}")


@click.command()
@run_options
def plan(**options: Any) -> int:
    """Show what would run, where, and what would stop it."""
    setup = RunSetup(RunFlags(**options))
    evaluator = setup.evaluator(setup.project.tree.head or NO_COMMIT, only_planning=True)
    result = setup.evaluate(evaluator)
    plans = [(decision, Plan() if decision.why_not else evaluator.plan(decision)) for decision in result.workflows]
    print_check_warnings(result, setup.selection)
    for decision in result.triggered():
        for reason in dict.fromkeys(decision.loaded.unfetched.values()):
            output.note(reason, "warning")
    outlooks = Outlooks(setup)
    if setup.flags.as_json:
        workflows = [_workflow_document(decision, planned, setup, outlooks) for decision, planned in plans]
        workflows += (
            {"file": file, "triggered": False, "jobs": [], "error": str(why)} for file, why in result.broken.items()
        )
        output.print_json({"workflows": workflows})
    else:
        for decision, planned in sorted(plans, key=lambda pair: pair[0].why_not is None):
            _print_workflow(decision, planned, setup, outlooks)
    return 2 if result.broken or any(job.error for _, planned in plans for job in planned.all_jobs()) else 0
