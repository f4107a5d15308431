"""`stoker token`: manages the access tokens for the server's pages and API."""

import math
import time

import click

from stoker.cli.terminal import output
from stoker.config.files import home
from stoker.errors import StokerError, suggest
from stoker.store.history.documents import pick_fields
from stoker.store.service.tokens import AccessToken, AccessTokens, TokenScope
from stoker.store.store import Store
from stoker.wording import format_local_time


def _format_time(moment: float | None) -> str:
    return format_local_time(moment) if moment else "never"


def _row(record: AccessToken) -> list[str]:
    expired = " (expired)" if record.expires_at and record.expires_at <= time.time() else ""
    times = _format_time(record.created_at), _format_time(record.expires_at) + expired
    return [record.name, record.scope, *times, ", ".join(record.repositories) or "all"]


@click.group()
def token() -> None:
    """Create and revoke the tokens for the pages and the API of `stoker serve`."""


@token.command()
@click.argument("name")
@click.option("--write", is_flag=True, help="It may also cancel, re-run, approve, dispatch and release.")
@click.option("--days", type=click.FloatRange(0, 36_500, min_open=True), metavar="N", help="It expires after N days.")
@click.option(
    "--repo", "repositories", multiple=True, metavar="OWNER/NAME", help="Limit it to this repository. May be repeated."
)
@output.json_option
def create(name: str, write: bool, days: float | None, repositories: tuple[str, ...], as_json: bool) -> None:
    """Print a new token. Only its hash is kept.

    NAME is shown as the actor of whatever is done with it.
    """
    if math.isnan(days or 0):
        raise StokerError("the number of days must be a number")
    scope: TokenScope = "write" if write else "read"
    with Store(home()) as store:
        secret = AccessTokens(store.database).create(name, scope, days, repositories)
        known = store.observations.projects()
    limit = sorted(set(map(str.lower, repositories)))
    for repository in limit:
        if known and repository not in known:
            output.note(f"no job of {repository} has run yet; {suggest(repository, known)}", "warning")
    if as_json:
        output.print_json({"name": name, "scope": scope, "repositories": limit, "token": secret})
        return
    output.echo(secret)
    can = "read and act" if write else "only read; one made with --write can act too"
    uses = "Paste it under 'Sign in' on the pages, or send it as 'Authorization: Bearer TOKEN'."
    where = f" It is limited to {', '.join(limit)}." if limit else ""
    output.echo(f"This token can {can}.{where} It is not shown again.\n{uses}", to_stderr=True)


@token.command("list")
@output.json_option
def list_tokens(as_json: bool) -> None:
    """Show the tokens, without their secrets."""
    with Store(home()) as store:
        found = AccessTokens(store.database).all()
    if as_json:
        output.print_json(
            {"tokens": [pick_fields(record, "name scope created_at expires_at repositories") for record in found]}
        )
        return
    rows = [list(map(output.dim, ("NAME", "SCOPE", "CREATED", "EXPIRES", "REPOSITORIES"))), *map(_row, found)]
    output.echo(output.table(rows) if found else "There is no token. 'stoker token create NAME' makes one.")


@token.command()
@click.argument("name")
@output.json_option
def revoke(name: str, as_json: bool) -> None:
    """Revoke a token immediately, and sign out the browsers that used it."""
    with Store(home()) as store:
        AccessTokens(store.database).revoke(name)
    if as_json:
        output.print_json({"revoked": name})
    else:
        output.echo(f"The token '{name}' is revoked.")
