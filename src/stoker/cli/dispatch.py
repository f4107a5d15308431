"""`stoker dispatch`."""

import click

from stoker.cli import output, served, values
from stoker.cli.options import many
from stoker.config.files import home
from stoker.project.location import locate
from stoker.server import control
from stoker.store.store import Store


@click.command()
@click.argument("file", metavar="WORKFLOW")
@click.option("--repo", metavar="OWNER/NAME", help="[default: this checkout's, or the server's only one]")
@click.option("--ref", default="", metavar="NAME", help="A branch or a tag.  [default: the default branch]")
@many("--input", "inputs", "NAME=VALUE", "An input of workflow_dispatch.")
@click.option("--wait", is_flag=True, help="Wait for the run, and exit with its status.")
@output.json_option
def dispatch(file: str, repo: str | None, ref: str, inputs: tuple[str, ...], wait: bool, as_json: bool) -> int:
    """Start a workflow on the server of this machine.

    WORKFLOW is its file or its name. It runs what has been pushed, not your working tree.
    """
    project = locate()
    given = dict(values.pairs("--input", inputs))
    reply = control.send_request(
        home(), control.DispatchRequest(project.actor, repo or project.tree.repository, file, ref, given)
    )
    with Store(home()) as store:
        return served.report(store, reply, wait, as_json)
