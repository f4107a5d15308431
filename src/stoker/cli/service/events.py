"""`stoker events`: lists the events that the server has received."""

import os
import time

import click

from stoker.cli.options import RUN_ID
from stoker.cli.terminal import output
from stoker.cli.terminal.output import dim
from stoker.config.files import home
from stoker.store.history.documents import event_document
from stoker.store.service.events import EventLog, EventRecord
from stoker.store.service.repositories import FetchProblem, fetch_problems
from stoker.store.store import Store
from stoker.wording import one_line


def _local_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def _problem_line(problem: FetchProblem) -> str:
    return one_line(f"{problem.repository} cannot be fetched, since {_local_time(problem.since)}: {problem.message}")


def _event_lines(event: EventRecord) -> list[str]:
    when = _local_time(event.received_at)
    lines = [f"{dim(when)}  {one_line(f'{event.repository} {event.name} {event.action} {event.subject}')}"]
    if event.handled_at is None:
        lines.append(f"  waits: {one_line(event.problem)}" if event.problem else "  waits for its turn")
    for outcome in event.outcomes:
        what = f"run {outcome.run}" if outcome.run else f"no run: {outcome.reason}"
        lines.append(f"  {one_line(f'{os.path.basename(outcome.file)}: {what}' if outcome.file else what)}")
    return lines


@click.command()
@click.option("--repo", metavar="OWNER/NAME", help="Only those of this repository.")
@click.option("--limit", type=RUN_ID, default=20, metavar="N", show_default=True, help="How many events to list.")
@output.json_option
def events(repo: str | None, limit: int, as_json: bool) -> None:
    """List the server's events, newest first, each with its runs or why it has none.

    Repositories that the server cannot fetch come first, with the cause.
    """
    with Store(home()) as store:
        found = EventLog(store.database).latest(repo, limit)
        problems = fetch_problems(store.database, repo or "")
    if as_json:
        output.print_json({"events": [event_document(event) for event in found], "fetch_problems": problems})
    else:
        for problem in problems:
            output.echo(_problem_line(problem))
        output.echo("\n".join(line for event in found for line in _event_lines(event)) or "There is no event yet.")
