"""`stoker dispatch` and `stoker approve`, and the report on runs that a command has asked the server to start."""

import time

import click

from stoker.cli import option_values
from stoker.cli.options import RUN_ID, repeatable_option
from stoker.cli.runs import failure_causes
from stoker.cli.terminal import output, summary
from stoker.config.files import home
from stoker.errors import StokerError, suggest
from stoker.project.location import find_project
from stoker.server import control
from stoker.server.control import ControlReply
from stoker.store.history import documents
from stoker.store.history.records import JobRecord
from stoker.store.service.served_runs import ServedRuns
from stoker.store.store import Store
from stoker.wording import one_line

_POLL_INTERVAL = 0.2


def _wait(store: Store, run_ids: list[int]) -> None:
    """Wait for the runs to end.

    Each job that needs approval is named once, since it could keep the user waiting for days.
    """
    named: set[int] = set()
    while unfinished := [run_id for run_id in run_ids if store.runs.get(run_id).status != "completed"]:
        for job in (job for run_id in unfinished for job in store.runs.jobs(run_id)):
            if job.awaits_approval and job.id not in named:
                named.add(job.id)
                output.note(one_line(f"'{job.name}' waits for {job.reason}: stoker approve {job.run}"))
        time.sleep(_POLL_INTERVAL)


def report(store: Store, reply: ControlReply, wait: bool, as_json: bool) -> int:
    """Print the runs' links and, with `wait`, their results. Return the exit status.

    Interrupting the wait does not cancel the runs.
    """
    for run in map(store.runs.get, reply.runs):
        name = one_line(run.title or run.workflow)
        output.echo(f"Run {run.id}, {name}: {reply.url}/runs/{run.id}", to_stderr=as_json)
    if wait:
        _wait(store, reply.runs)
    runs = [store.runs.get(run_id) for run_id in reply.runs]
    awaited = runs if wait else []
    causes = {}
    has_machine_fault = False
    for run in awaited:
        jobs = store.runs.jobs(run.id)
        causes.update(failure_causes.causes(store, run, jobs))
        has_machine_fault |= any(job.machine_fault for job in jobs)
        output.echo("\n" + summary.closing_summary(store, run, jobs, causes), to_stderr=as_json)
    if as_json:
        output.print_json({"runs": [documents.run_document(store, run, causes) for run in runs]})
    if has_machine_fault:
        return 3
    return 1 if any(run.conclusion in ("failure", "cancelled") for run in awaited) else 0


@click.command()
@click.argument("file", metavar="WORKFLOW")
@click.option("--repo", metavar="OWNER/NAME", help="[default: this checkout's, or the server's only one]")
@click.option("--ref", default="", metavar="NAME", help="A branch or a tag.  [default: the default branch]")
@repeatable_option("--input", "inputs", "NAME=VALUE", "An input of workflow_dispatch.")
@click.option("--wait", is_flag=True, help="Wait for the run, and exit with its status.")
@output.json_option
def dispatch(file: str, repo: str | None, ref: str, inputs: tuple[str, ...], wait: bool, as_json: bool) -> int:
    """Start a workflow on the server of this machine.

    WORKFLOW is its file or its name. It runs what has been pushed, not your working tree.
    """
    project = find_project()
    given = dict(option_values.parse_pairs("--input", inputs))
    reply = control.send_request(
        home(), control.DispatchRequest(project.actor, repo or project.tree.repository, file, ref, given)
    )
    with Store(home()) as store:
        return report(store, reply, wait, as_json)


def _jobs_awaiting_approval(store: Store, run_id: int, environment: str | None) -> list[JobRecord]:
    """Return the run's jobs that wait for approval to use `environment`, or any environment if that is None."""
    jobs = [job for job in store.runs.jobs(run_id) if job.awaits_approval]
    if environment is None:
        return jobs
    if chosen := [job for job in jobs if job.environment.lower() == environment.strip().lower()]:
        return chosen
    hint = suggest(environment, {job.environment for job in jobs})
    raise StokerError(f"no job of run {run_id} waits to use the environment '{environment}'", hint)


@click.command()
@click.argument("run_id", metavar="RUN", type=RUN_ID)
@click.option("--commit", metavar="SHA", help="The commit that you have reviewed. A run of any other is refused.")
@click.option("--environment", metavar="NAME", help="Only the jobs that wait to use this environment.")
@output.json_option
def approve(run_id: int, commit: str | None, environment: str | None, as_json: bool) -> int:
    """Approve a fork's commit, or let a run's waiting jobs use their environments.

    Approving a commit approves all of its runs, and a new push needs a new approval. Approving an environment applies
    only to the jobs that are waiting now, not to later jobs or attempts.
    """
    with Store(home()) as store:
        served_run = ServedRuns(store.database).get(store.runs.get(run_id).id)
        sha = commit
        if sha is None:
            sha = served_run.head if served_run else ""
        jobs = _jobs_awaiting_approval(store, run_id, environment)
        reply = control.send_request(
            store.home, control.ApproveRequest(find_project().actor, run_id, sha, [job.id for job in jobs])
        )
        lines = [f"Approved '{job.name}' for the environment '{job.environment}', at {sha[:12]}." for job in jobs]
        for line in lines or [f"Approved the commit {sha}."]:
            output.echo(one_line(line), to_stderr=as_json)
        return report(store, reply, False, as_json)
