"""`stoker outbox`: lists and retries the reports that have not reached GitHub."""

import click

from stoker.cli.terminal import output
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
@click.option("--retry", is_flag=True, help="Make the service resend the failed reports now.")
@output.json_option
def outbox(retry: bool, as_json: bool) -> None:
    """List the reports that have not reached GitHub, and why."""
    with Store(files.home()) as store:
        reports = Outbox(store.database)
        if retry:
            output.echo(f"{plural(reports.retry(), 'report')} will be sent again", to_stderr=as_json)
        unsent = list(map(_document, reports.unsent()))
    if as_json:
        output.print_json({"reports": unsent})
    elif unsent:
        rows = [
            [
                report["state"],
                f"run {report['run']}",
                report["repository"],
                str(report["sha"])[:8],
                report["name"],
                report["problem"],
            ]
            for report in unsent
        ]
        output.echo(output.table([[one_line(str(cell or "")) for cell in row] for row in rows]))
    else:
        output.echo("No report is waiting.")
