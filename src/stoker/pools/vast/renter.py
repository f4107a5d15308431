"""Rents offers, one at a time and within the pool's limits. A rental is in the ledger before it is requested."""

import asyncio
import logging
import os
import time
from contextlib import ExitStack

from stoker.config.pools import VastPoolConfig
from stoker.errors import MachineError
from stoker.pools.base.session import AgentSession
from stoker.pools.pool import WAITING_WHILE_PAUSED
from stoker.pools.vast import offers
from stoker.pools.vast.budget import RentalTerms, rental_terms
from stoker.pools.vast.cleanup import try_to_destroy_orphans
from stoker.pools.vast.client import BusyError, Offer, RefusedError, VastClient
from stoker.pools.vast.image import RentalImage
from stoker.pools.vast.instance import RentedInstance, create_credentials
from stoker.pools.vast.lock import InstanceLock
from stoker.protocol.events import Waiting
from stoker.store.rentals import Rental, RentalLedger

_MAX_REQUESTS = 10

log = logging.getLogger(__name__)


class Renter:
    """Finds an offer that the budget allows, records it in the ledger, and requests it."""

    def __init__(
        self, pool: str, entry: VastPoolConfig, client: VastClient, ledger: RentalLedger, grace: float
    ) -> None:
        """`grace` becomes the `Rental.grace` of each rental."""
        self._pool = pool
        self._entry = entry
        self._client = client
        self._ledger = ledger
        self._grace = grace
        self._turn = asyncio.Lock()

    async def rent(self, session: AgentSession, image: RentalImage) -> RentedInstance | None:
        """Rent an instance, or return None if the launch ends first. The caller must end it and release its lock."""
        if self._turn.locked():
            session.report_waiting(Waiting("its turn to rent"))
        if not await session.unless_ended(self._turn.acquire()):
            return None
        try:
            return await self._rent(session, image)
        finally:
            self._turn.release()

    async def _rent(self, session: AgentSession, image: RentalImage) -> RentedInstance | None:
        gone_offers: set[int] = set()
        problem = ""
        for failures in range(_MAX_REQUESTS):
            offer = await session.unless_ended(self._wait_for_offer(session, image, gone_offers))
            if not offer:
                return None
            with ExitStack() as unless_rented:
                instance = self._reserve(session, image, offer, unless_rented)
                if not instance:
                    continue
                try:
                    await instance.request(offer)
                except (BusyError, RefusedError) as error:
                    self._ledger.delete(instance.rental)
                    problem = error.message
                    if isinstance(error, BusyError):
                        await session.wait_until_ended(self._client.interval * failures)
                    elif error.is_offer_gone:
                        gone_offers.add(offer.id)
                    else:
                        raise
                else:
                    log.info("%s: requested %s as the rental %s", session, offer.machine, instance.rental.label)
                    unless_rented.pop_all()
                    return instance
        raise MachineError(f"nothing was rented in {_MAX_REQUESTS} tries: {problem or 'others took the budget'}")

    def _terms(self, session: AgentSession, price: float) -> RentalTerms | Waiting:
        use = self._ledger.budget_use(self._pool, self._entry.budget_days)
        return rental_terms(price, session.spec, self._entry, use, self._pool)

    async def _wait_for_offer(self, session: AgentSession, image: RentalImage, gone_offers: set[int]) -> Offer:
        """Return an offer that the budget allows. Vast.ai rations searches, so a job makes none while it waits."""
        price = 1e-9
        while True:
            await try_to_destroy_orphans(self._client, self._ledger)
            terms = WAITING_WHILE_PAUSED if session.is_paused else self._terms(session, price)
            if isinstance(terms, Waiting):
                session.report_waiting(terms)
                await asyncio.sleep(self._client.interval)
                continue
            avoided = {entry.machine for entry in self._ledger.avoided()}
            avoided.update(session.spec.avoid_machines, session.spec.barred_machines)
            taken = gone_offers | {rental.offer for rental in self._ledger.open_rentals()}
            offer = await offers.find_cheapest(self._client, session.spec, self._entry, image, avoided, taken)
            price = offer.dph_total
            if isinstance(self._terms(session, price), RentalTerms):
                await self._client.wait_for_rate_limit("create")
                return offer

    def _reserve(
        self, session: AgentSession, image: RentalImage, offer: Offer, stack: ExitStack
    ) -> RentedInstance | None:
        """Record a new rental, whose lock `stack` releases. Return None if another process has taken the budget."""
        spec, entry, label = session.spec, self._entry, f"stoker-{os.urandom(12).hex()}"
        lock = stack.enter_context(InstanceLock(self._ledger, label))
        lock.acquire()
        create_credentials(lock.folder, label)
        with self._ledger.transaction():
            terms = self._terms(session, offer.dph_total)
            if isinstance(terms, Waiting):
                return None
            now = time.time()
            rental = Rental(
                label=label,
                launch=session.key,
                pool=self._pool,
                repository=spec.repository,
                run=spec.run_id,
                job=spec.name,
                key_env=entry.key_env,
                account=self._client.account,
                offer=offer.id,
                machine=offer.machine,
                hardware=offer.hardware,
                image=image.name,
                is_vm=image.is_vm,
                price=offer.dph_total,
                ceiling=terms.price_ceiling,
                requested_at=now,
                boot_by=now + entry.boot_timeout,
                deadline=now + terms.lifetime,
                timeout=terms.job_timeout,
                grace=self._grace,
            )
            self._ledger.save(rental)
        return RentedInstance(rental, lock, self._client, self._ledger, entry)
