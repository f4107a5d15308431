"""`stoker approve`."""

import click

from stoker.cli import output, served
from stoker.cli.lookup import RUN_ID
from stoker.config.files import home
from stoker.errors import StokerError, suggest
from stoker.project.location import locate
from stoker.server import control
from stoker.store.history.records import JobRecord
from stoker.store.service.served_runs import ServedRuns
from stoker.store.store import Store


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
    """Let a fork's commit run, or let a run's waiting jobs use their environments.

    Every run of a fork's commit is approved with it, and a new push needs a new approval. The approval of an
    environment holds for the jobs that are waiting now, and for no later job or attempt.
    """
    with Store(home()) as store:
        served_run = ServedRuns(store.database).get(store.runs.get(run_id).id)
        sha = commit
        if sha is None:
            sha = served_run.head if served_run else ""
        jobs = _jobs_awaiting_approval(store, run_id, environment)
        reply = control.send_request(
            store.home, control.ApproveRequest(locate().actor, run_id, sha, [job.id for job in jobs])
        )
        lines = [f"Approved '{job.name}' for the environment '{job.environment}', at {sha[:12]}." for job in jobs]
        for line in lines or [f"Approved the commit {sha}."]:
            output.say(output.one_line(line), aside=as_json)
        return served.report(store, reply, False, as_json)
