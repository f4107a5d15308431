"""`stoker outbox`: lists and retries the reports for GitHub, and the alerts, that have not arrived."""

import click

from stoker.cli.terminal import output
from stoker.config import files
from stoker.store.service.alerts import AlertEntry, AlertOutbox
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


def _alert_document(entry: AlertEntry) -> dict[str, object]:
    return {
        "url_env": entry.webhook,
        "event": entry.event,
        "message": entry.message,
        "state": entry.state,
        "problem": entry.problem or None,
    }


def _print_table(rows: list[list[object]]) -> None:
    if rows:
        output.echo(output.table([[one_line(str(cell or "")) for cell in row] for row in rows]))


@click.command()
@click.option("--retry", is_flag=True, help="Make the service resend the failed reports and alerts now.")
@output.json_option
def outbox(retry: bool, as_json: bool) -> None:
    """List the reports for GitHub and the alerts that have not arrived, and why."""
    with Store(files.home()) as store:
        report_outbox, alert_outbox = Outbox(store.database), AlertOutbox(store.database)
        if retry:
            retried = plural(report_outbox.retry(), "report")
            if count := alert_outbox.retry():
                retried += f" and {plural(count, 'alert')}"
            output.echo(f"{retried} will be sent again", to_stderr=as_json)
        reports, alerts = list(map(_document, report_outbox.unsent())), alert_outbox.unsent()
    if as_json:
        output.print_json({"reports": reports, "alerts": list(map(_alert_document, alerts))})
        return
    _print_table(
        [
            [
                report["state"],
                f"run {report['run']}",
                report["repository"],
                str(report["sha"])[:8],
                report["name"],
                report["problem"],
            ]
            for report in reports
        ]
    )
    _print_table([[alert.state, f"alert for ${alert.webhook}", alert.problem, alert.message] for alert in alerts])
    if not reports and not alerts:
        output.echo("No report is waiting.")
