"""Destroys instances: one that has done its job, and those that a dead Stoker process left behind."""

import asyncio
import logging
import time
from contextlib import suppress

from stoker.pools.vast.client import InstanceInfo, RefusedError, VastClient, VastError
from stoker.pools.vast.lock import InstanceLock, is_orphan
from stoker.store.rentals import Rental, RentalLedger

_ROUNDS = 6

log = logging.getLogger(__name__)


def _instances_of(rental: Rental, instances: list[InstanceInfo]) -> list[InstanceInfo]:
    return [instance for instance in instances if rental.matches(instance.id, instance.label)]


async def end_rental(client: VastClient, ledger: RentalLedger, rental: Rental, was_seen: bool) -> None:
    """Destroy a rental's instance, and return once Vast.ai no longer lists it. Raise VastError if it stays listed.

    `was_seen` says that the instance existed a moment ago, so the time of its end need not be estimated.
    """
    targets = [rental.instance] if rental.instance else []
    problem = "Vast.ai still lists it"
    for number in range(_ROUNDS):
        for target in targets:
            try:
                await client.destroy(target)
                was_seen = True
            except VastError as error:
                if not (isinstance(error, RefusedError) and error.code == 404):
                    problem = str(error)
        await asyncio.sleep(client.interval * number)
        listed = _instances_of(rental, await client.instances())
        if not listed:
            now = time.time()
            # A request that was never seen to arrive may still do so.
            latest = min(now, rental.latest_end) if rental.instance else rental.latest_end
            rental.ended_at = now if was_seen else latest
            rental.estimated = not was_seen
            ledger.save(rental)
            log.info("the rental %s of %s has ended", rental.label, rental.machine)
            return
        targets, was_seen = [instance.id for instance in listed], True
        rental.instance = rental.instance or targets[0]
        rental.price = listed[0].dph_total or rental.price
        rental.ended_at = None
        ledger.save(rental)
    raise VastError(problem)


async def destroy_orphans(client: VastClient, ledger: RentalLedger) -> list[tuple[Rental, str]]:
    """Destroy the instances that are in the ledger and that no process manages. Return each with its error, if any.

    A rental that was made with another API key is left to its deadline, since its absence from the list proves nothing.
    """
    instances = await client.instances()
    labels = [rental.label for rental in ledger.open_rentals()]
    labels += [instance.label for instance in instances if instance.label]
    results = []
    for label in dict.fromkeys(labels):
        with InstanceLock(ledger, label) as lock:
            rental = ledger.get(label)
            if not rental or not lock.acquire_if_orphaned(rental):
                continue
            rental = ledger.get(label)  # its last holder may have changed it meanwhile
            if not rental:
                continue
            is_listed = bool(_instances_of(rental, instances))
            if rental.ended_at is not None and not _instances_of(rental, await client.instances()):
                continue
            if rental.account != client.account and not is_listed and time.time() < rental.latest_end:
                continue
            rental.note = rental.note or "it was left behind, and was cleaned up later"
            try:
                await end_rental(client, ledger, rental, was_seen=False)
                results.append((rental, ""))
            except VastError as error:
                results.append((rental, str(error)))
    return results


async def try_to_destroy_orphans(client: VastClient, ledger: RentalLedger) -> None:
    """Clean up, but ask Vast.ai only if the ledger has an orphan, or a request whose instance may still appear."""
    doubtful = (rental for rental in ledger.since(time.time()) if rental.ended_at is None or not rental.instance)
    if any(is_orphan(ledger, rental) for rental in doubtful):
        with suppress(VastError):
            await destroy_orphans(client, ledger)
