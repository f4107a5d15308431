"""`stoker rentals`."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from stoker.cli import output
from stoker.config import files
from stoker.config.vast import INTERVAL, VastEntry
from stoker.errors import StokerError, suggest
from stoker.pools.vast.hold import is_orphan
from stoker.pools.vast.ledger import DAY, Ledger, Rental, dollars
from stoker.project.location import locate
from stoker.store.history.documents import picked
from stoker.wording import duration, one_line, plural

_RECENT_DAYS = 30


def _state(ledger: Ledger, rental: Rental) -> str:
    if rental.ended_at is not None:
        return "destroyed" if rental.instance else "unconfirmed"
    if is_orphan(ledger, rental):
        return "orphaned"
    return "running" if rental.has_job else "starting"


def _document(rental: Rental, state: str, now: float) -> dict[str, Any]:
    about = picked(rental, "label instance pool repository run job machine hardware image price requested_at ended_at")
    return about | {
        "state": state,
        "seconds": round(rental.seconds(now), 3),
        "cost": round(rental.cost(now), 6),
        "estimated": rental.estimated,
        "note": rental.note or None,
    }


def _row(rental: Rental, state: str, now: float) -> list[str]:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(rental.requested_at))
    cost = "at most " * rental.estimated + dollars(rental.cost(now))
    cells = [when, state, f"run {rental.run}", rental.job, rental.machine, rental.hardware]
    cells += [f"{dollars(rental.price)}/h", duration(rental.seconds(now)), cost, rental.note]
    return list(map(one_line, cells))


async def _sweep(ledger: Ledger, pools: dict[str, VastEntry], aside: bool) -> bool:
    """With each key that a recent rental was made with. Says whether all orphans are gone."""
    from stoker.pools.vast.client import Client
    from stoker.pools.vast.disposal import sweep

    recent = ledger.since(time.time() - _RECENT_DAYS * DAY)
    keys = {one.key_env: pools[one.pool].interval if one.pool in pools else INTERVAL for one in recent}
    swept = []
    for key_env, interval in keys.items():
        client = Client(key_env, interval)
        try:
            swept += await sweep(client, ledger)
        finally:
            await client.close()
    for rental, problem in swept:
        output.say(f"{rental.label} {f'may still be there: {problem}' if problem else 'is gone'}", aside)
    if not swept:
        output.say("Nothing was swept up.", aside)
    return not any(problem for _, problem in swept)


def _report(ledger: Ledger, pools: dict[str, VastEntry], everything: bool, as_json: bool) -> None:
    now = time.time()
    listed = [(one, _state(ledger, one), now) for one in ledger.since(0 if everything else now - _RECENT_DAYS * DAY)]
    accounts = [(name, entry, ledger.account(name, entry.budget_days)) for name, entry in pools.items()]
    avoided = ledger.avoided()
    if as_json:
        budgets = [
            {"pool": name, **picked(entry, "budget budget_days")}
            | {"spent": round(account.spent, 6), "reserved": round(account.reserved, 6)}
            for name, entry, account in accounts
        ]
        machines = [picked(one, "machine reason failed_at expires_at") for one in avoided]
        output.document({"rentals": [_document(*one) for one in listed], "budgets": budgets, "avoided": machines})
    else:
        nothing = "Nothing was rented" + f" in the last {_RECENT_DAYS} days" * (not everything) + "."
        output.say(output.table([_row(*one) for one in listed]) or nothing)
        for name, entry, account in accounts:
            spent = f"{dollars(account.spent)} of {dollars(entry.budget)} spent in {entry.budget_days:g} days"
            output.say(one_line(f"{name}: {spent}" + f", {dollars(account.reserved)} set aside" * bool(account.open)))
        for one in avoided:
            until = time.strftime("%Y-%m-%d %H:%M", time.localtime(one.expires_at))
            output.say(one_line(f"{one.machine} is avoided until {until}: {one.reason}"))
    if orphans := sum(state == "orphaned" for _, state, _ in listed):
        output.note(f"nobody looks after {plural(orphans, 'rental')}; run 'stoker rentals --sweep'", "warning")


@click.command()
@click.option("--all", "everything", is_flag=True, help=f"Also those that ended over {_RECENT_DAYS} days ago.")
@click.option("--sweep", is_flag=True, help="First destroy the rentals that a dead Stoker left behind.")
@click.option("--forgive", metavar="MACHINE", multiple=True, help="Rent this machine again, though it failed.")
@click.option("--config", type=click.Path(path_type=Path, readable=False), help="A stoker.toml, for its budgets.")
@output.json_option
def rentals(everything: bool, sweep: bool, forgive: tuple[str, ...], config: Path | None, as_json: bool) -> int:
    """List the machines rented from Vast.ai, what they cost, and how each budget stands."""
    settings = files.load(locate().tree.root, config)
    pools = {name: entry for name, entry in settings.pools.items() if isinstance(entry, VastEntry)}
    with closing(Ledger(files.home())) as ledger:
        avoided = [one.machine for one in ledger.avoided()]
        for machine in set(forgive).difference(avoided):
            raise StokerError(f"the machine '{machine}' is not avoided", suggest(machine, avoided))
        for machine in forgive:
            ledger.forgive(machine)
            output.say(f"{machine} may be rented again", as_json)
        all_gone = True
        if sweep:
            import asyncio

            all_gone = asyncio.run(_sweep(ledger, pools, as_json))
        _report(ledger, pools, everything, as_json)
    return 0 if all_gone else 3
