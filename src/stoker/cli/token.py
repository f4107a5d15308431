"""`stoker token`."""

import math
import time

import click

from stoker.cli import output
from stoker.config.files import home
from stoker.errors import StokerError
from stoker.store.history.documents import picked
from stoker.store.service.tokens import AccessToken, AccessTokens, TokenScope
from stoker.store.store import Store


def _day(moment: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)) if moment else "never"


def _row(one: AccessToken) -> list[str]:
    expired = " (expired)" * bool(one.expires_at and one.expires_at <= time.time())
    return [one.name, one.scope, _day(one.created_at), _day(one.expires_at) + expired]


@click.group()
def token() -> None:
    """Make and revoke the tokens for the pages and the API of `stoker serve`."""


@token.command()
@click.argument("name")
@click.option("--write", is_flag=True, help="It may also cancel, re-run, approve, dispatch and release.")
@click.option("--days", type=click.FloatRange(0, 36_500, min_open=True), metavar="N", help="It expires after N days.")
@output.json_option
def create(name: str, write: bool, days: float | None, as_json: bool) -> None:
    """Print a new token. Only its hash is kept.

    NAME is shown as the actor of whatever is done with it.
    """
    if math.isnan(days or 0):
        raise StokerError("a count of days must be a number")
    scope: TokenScope = "write" if write else "read"
    with Store(home()) as store:
        secret = AccessTokens(store.database).create(name, scope, days)
    if as_json:
        output.document({"name": name, "scope": scope, "token": secret})
        return
    output.say(secret)
    can = "read and act" if write else "only read; one made with --write can act too"
    uses = "Paste it under 'Sign in' on the pages, or send it as 'Authorization: Bearer TOKEN'."
    output.say(f"This token can {can}. It is not shown again.\n{uses}", aside=True)


@token.command("list")
@output.json_option
def list_tokens(as_json: bool) -> None:
    """Show the tokens, without their secrets."""
    with Store(home()) as store:
        found = AccessTokens(store.database).all()
    if as_json:
        output.document({"tokens": [picked(one, "name scope created_at expires_at") for one in found]})
        return
    rows = [list(map(output.faint, ("NAME", "SCOPE", "CREATED", "EXPIRES"))), *map(_row, found)]
    output.say(output.table(rows) if found else "There is no token. 'stoker token create NAME' makes one.")


@token.command()
@click.argument("name")
@output.json_option
def revoke(name: str, as_json: bool) -> None:
    """End a token at once, and sign out the browsers that used it."""
    with Store(home()) as store:
        AccessTokens(store.database).revoke(name)
    if as_json:
        output.document({"revoked": name})
    else:
        output.say(f"The token '{name}' is revoked.")
