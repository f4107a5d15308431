"""Takes offers, one at a time and within the pool's limits. A rental is in the ledger before it is asked for."""

import asyncio
import os
import time
from contextlib import ExitStack

from stoker.config.vast import VastEntry
from stoker.errors import MachineError
from stoker.pools.agent_session import AgentSession
from stoker.pools.vast import budget, offers
from stoker.pools.vast.client import BusyError, Client, Offer, RefusedError
from stoker.pools.vast.disposal import try_to_sweep
from stoker.pools.vast.hold import Hold
from stoker.pools.vast.image import Image
from stoker.pools.vast.ledger import Ledger, Rental
from stoker.pools.vast.tenancy import Tenancy

_REQUESTS = 10


class Renting:
    def __init__(self, pool: str, entry: VastEntry, client: Client, ledger: Ledger) -> None:
        self._pool = pool
        self._entry = entry
        self._client = client
        self._ledger = ledger
        self._turn = asyncio.Lock()

    async def rent(self, passage: AgentSession, image: Image) -> Tenancy | None:
        """Nothing if the job is called off first. The caller is to end the rental, and to let go of its hold."""
        if self._turn.locked():
            passage.waiting("its turn to rent")
        if not await passage.unless_over(self._turn.acquire()):
            return None
        try:
            return await self._rent(passage, image)
        finally:
            self._turn.release()

    async def _rent(self, passage: AgentSession, image: Image) -> Tenancy | None:
        taken: set[int] = set()
        problem = ""
        for failures in range(_REQUESTS):
            if not (offer := await passage.unless_over(self._await_offer(passage, image, taken))):
                return None
            with ExitStack() as unless_rented:
                if not (tenancy := self._reserve(passage, image, offer, unless_rented)):
                    continue
                try:
                    await tenancy.request(offer)
                except (BusyError, RefusedError) as error:
                    self._ledger.strike(tenancy.rental)
                    problem = error.message
                    if isinstance(error, BusyError):
                        await passage.rest(self._client.interval * failures)
                    elif error.code in (404, 410) or "no_such_ask" in error.message:
                        taken.add(offer.id)
                    else:
                        raise
                else:
                    unless_rented.pop_all()
                    return tenancy
        raise MachineError(f"nothing was rented in {_REQUESTS} tries: {problem or 'others took the budget'}")

    def _terms(self, passage: AgentSession, price: float) -> budget.Terms | str:
        account = self._ledger.account(self._pool, self._entry.budget_days)
        return budget.terms(price, passage.spec, self._entry, account, self._pool)

    async def _await_offer(self, passage: AgentSession, image: Image, taken: set[int]) -> Offer:
        """Searches are rationed, so a job that waits makes none."""
        price = 1e-9
        while True:
            await try_to_sweep(self._client, self._ledger)
            if passage.is_held or isinstance(reason := self._terms(passage, price), str):
                passage.waiting("the service to start again" if passage.is_held else str(reason))
                await asyncio.sleep(self._client.interval)
                continue
            avoided = {one.machine for one in self._ledger.avoided()}.union(passage.spec.avoid_machines)
            ours = taken | {one.offer for one in self._ledger.open()}
            offer = await offers.cheapest(self._client, passage.spec, self._entry, image, avoided, ours)
            if not isinstance(self._terms(passage, price := offer.dph_total), str):
                await self._client.await_turn("create")
                return offer

    def _reserve(self, passage: AgentSession, image: Image, offer: Offer, held: ExitStack) -> Tenancy | None:
        """Nothing if another process has just taken what was left."""
        spec, entry, label = passage.spec, self._entry, f"stoker-{os.urandom(12).hex()}"
        hold = held.enter_context(Hold(self._ledger, label))
        hold.take()
        with self._ledger.transaction():
            if isinstance(terms := self._terms(passage, offer.dph_total), str):
                return None
            rental = Rental(
                label=label,
                launch=passage.key,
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
                ceiling=terms.ceiling,
                requested_at=(now := time.time()),
                boot_by=now + entry.boot_timeout,
                deadline=now + terms.seconds,
                timeout=terms.timeout,
                grace=entry.patience * spec.options.served,
            )
            tenancy = Tenancy(rental, hold, self._client, self._ledger, entry)
            tenancy.make_keys(os.urandom(16).hex())
            self._ledger.save(rental)
        return tenancy
