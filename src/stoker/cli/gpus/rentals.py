"""`stoker rentals`: lists the machines that were rented from Vast.ai, and destroys those that were left behind."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from stoker.cli.terminal import output
from stoker.config import files
from stoker.config.pools import VAST_REQUEST_INTERVAL, VastPoolConfig
from stoker.errors import StokerError, suggest
from stoker.pools.vast.lock import is_orphan
from stoker.project.location import find_project
from stoker.store.history.documents import pick_fields
from stoker.store.rentals import DAY, Rental, RentalLedger, format_dollars
from stoker.store.store import Store
from stoker.wording import format_duration, format_local_time, one_line, plural

_RECENT_DAYS = 30


def _state(ledger: RentalLedger, rental: Rental) -> str:
    if rental.ended_at is not None:
        return "destroyed" if rental.instance else "unconfirmed"
    if is_orphan(ledger, rental):
        return "orphaned"
    return "running" if rental.has_job else "starting"


def _document(rental: Rental, state: str, now: float) -> dict[str, Any]:
    about = pick_fields(
        rental, "label instance pool repository run job machine hardware image price requested_at ended_at"
    )
    return about | {
        "state": state,
        "seconds": round(rental.seconds(now), 3),
        "cost": round(rental.cost(now), 6),
        "estimated": rental.estimated,
        "note": rental.note or None,
    }


def _row(rental: Rental, state: str, now: float) -> list[str]:
    when = format_local_time(rental.requested_at)
    cost = format_dollars(rental.cost(now))
    if rental.estimated:
        cost = f"at most {cost}"
    cells = [when, state, f"run {rental.run}", rental.job, rental.machine, rental.hardware]
    cells += [f"{format_dollars(rental.price)}/h", format_duration(rental.seconds(now)), cost, rental.note]
    return list(map(one_line, cells))


async def _destroy_orphans(ledger: RentalLedger, pools: dict[str, VastPoolConfig], to_stderr: bool) -> bool:
    """Destroy orphans, with each API key that a recent rental was made with. Return whether all are gone."""
    from stoker.pools.vast.cleanup import destroy_orphans
    from stoker.pools.vast.client import VastClient

    recent = ledger.since(time.time() - _RECENT_DAYS * DAY)
    keys = {
        rental.key_env: pools[rental.pool].interval if rental.pool in pools else VAST_REQUEST_INTERVAL
        for rental in recent
    }
    orphans = []
    for key_env, interval in keys.items():
        client = VastClient(key_env, interval)
        try:
            orphans += await destroy_orphans(client, ledger)
        finally:
            await client.close()
    for rental, problem in orphans:
        output.echo(f"{rental.label} {f'may still be there: {problem}' if problem else 'is gone'}", to_stderr)
    if not orphans:
        output.echo("There were no orphaned rentals.", to_stderr)
    return not any(problem for _, problem in orphans)


def _report(ledger: RentalLedger, pools: dict[str, VastPoolConfig], everything: bool, as_json: bool) -> None:
    now = time.time()
    since = 0 if everything else now - _RECENT_DAYS * DAY
    listed = [(rental, _state(ledger, rental)) for rental in ledger.since(since)]
    budget_uses = [(name, entry, ledger.budget_use(name, entry.budget_days)) for name, entry in pools.items()]
    avoided = ledger.avoided()
    if as_json:
        budgets = [
            {"pool": name, **pick_fields(entry, "budget budget_days")}
            | {"spent": round(use.spent, 6), "reserved": round(use.reserved, 6)}
            for name, entry, use in budget_uses
        ]
        machines = [pick_fields(machine, "machine reason failed_at expires_at") for machine in avoided]
        documents = [_document(rental, state, now) for rental, state in listed]
        output.print_json({"rentals": documents, "budgets": budgets, "avoided": machines})
    else:
        nothing = "Nothing was rented." if everything else f"Nothing was rented in the last {_RECENT_DAYS} days."
        output.echo(output.table([_row(rental, state, now) for rental, state in listed]) or nothing)
        for name, entry, use in budget_uses:
            spent = f"{format_dollars(use.spent)} of {format_dollars(entry.budget)} spent in {entry.budget_days:g} days"
            reserved = f", {format_dollars(use.reserved)} set aside" if use.open else ""
            output.echo(one_line(f"{name}: {spent}{reserved}"))
        for machine in avoided:
            until = format_local_time(machine.expires_at)
            output.echo(one_line(f"{machine.machine} is avoided until {until}: {machine.reason}"))
    if orphans := sum(state == "orphaned" for _, state in listed):
        output.note(f"no Stoker process manages {plural(orphans, 'rental')}; run 'stoker rentals --sweep'", "warning")


@click.command()
@click.option("--all", "everything", is_flag=True, help=f"Also those that ended over {_RECENT_DAYS} days ago.")
@click.option("--sweep", is_flag=True, help="First destroy the rentals that a dead Stoker left behind.")
@click.option("--forgive", metavar="MACHINE", multiple=True, help="Rent this machine again, though it failed.")
@click.option("--config", type=click.Path(path_type=Path, readable=False), help="A stoker.toml, for its budgets.")
@output.json_option
def rentals(everything: bool, sweep: bool, forgive: tuple[str, ...], config: Path | None, as_json: bool) -> int:
    """List the machines rented from Vast.ai, what they cost, and how each budget stands."""
    settings = files.load(find_project().tree.root, config)
    pools = {name: entry for name, entry in settings.pools.items() if isinstance(entry, VastPoolConfig)}
    with Store(files.home()) as store, closing(RentalLedger(store.home)) as ledger:
        avoided = [entry.machine for entry in ledger.avoided()]
        for machine in set(forgive).difference(avoided):
            raise StokerError(f"the machine '{machine}' is not avoided", suggest(machine, avoided))
        for machine in forgive:
            ledger.stop_avoiding(machine)
            output.echo(f"{machine} may be rented again", as_json)
        all_gone = True
        if sweep:
            import asyncio

            all_gone = asyncio.run(_destroy_orphans(ledger, pools, as_json))
        _report(ledger, pools, everything, as_json)
    return 0 if all_gone else 3
