"""`stoker outbox`."""

import click

from stoker.cli import output
from stoker.config import files
from stoker.store.service.outbox import Outbox, OutboxEntry
from stoker.store.store import Store
from stoker.wording import one_line, plural


def _document(entry: OutboxEntry) -> dict[str, object]:
    return {
        "repository": entry.repository,
        "sha": entry.sha,
        "name": entry.name,
        "run": entry.run,
        "state": "waiting" if entry.is_due else "refused",
        "problem": entry.problem or None,
    }


@click.command()
@click.option("--retry", is_flag=True, help="Have the service send again, now, those that met a problem.")
@output.json_option
def outbox(retry: bool, as_json: bool) -> None:
    """List the reports that have not reached GitHub, and why."""
    with Store(files.home()) as store:
        reports = Outbox(store.database)
        if retry:
            output.say(f"{plural(reports.retry(), 'report')} will be sent again", aside=as_json)
        unsent = list(map(_document, reports.unsent()))
    if as_json:
        output.document({"reports": unsent})
    elif unsent:
        rows = [
            [one["state"], f"run {one['run']}", one["repository"], str(one["sha"])[:8], one["name"], one["problem"]]
            for one in unsent
        ]
        output.say(output.table([[one_line(str(cell or "")) for cell in row] for row in rows]))
    else:
        output.say("No report is waiting.")
