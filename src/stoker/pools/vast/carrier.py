"""A pool that rents a machine for each job, reaches it over SSH, and destroys it afterwards."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from stoker.config.runners import Runner
from stoker.config.vast import VastEntry
from stoker.errors import MachineError, StokerError
from stoker.gpu.findings import Incident
from stoker.pools.agent_session import AgentSession
from stoker.pools.backend import require_linux
from stoker.pools.vast.client import Client, VastError
from stoker.pools.vast.disposal import dispose, try_to_sweep
from stoker.pools.vast.hold import Hold
from stoker.pools.vast.image import image_of
from stoker.pools.vast.ledger import Ledger, Rental, dollars
from stoker.pools.vast.renting import Renting
from stoker.pools.vast.tenancy import FAULT_DAYS, BadMachineError, Tenancy
from stoker.protocol.events import Checked, JobEvent, Watched
from stoker.protocol.spec import JobSpec, Payload, Place
from stoker.wording import duration, plural

_SWEEP_INTERVALS = 60


def _for_rental(spec: Payload, rental: Rental) -> Payload:
    """The machine is the job's alone and is thrown away, so `sudo` is allowed, and its variables hold no secret."""
    if isinstance(spec, JobSpec):
        spec = replace(spec, inherited_variables=None)
    options = replace(spec.options, allow_sudo=True, in_image=not rental.is_vm)
    return replace(spec, options=options, timeout=rental.timeout)


class VastBackend:
    def __init__(self, name: str, entry: VastEntry, home: Path) -> None:
        self._name = name
        self._entry = entry
        self._client = Client(entry.key_env, entry.interval)
        self._ledger = Ledger(home)
        self._renting = Renting(name, entry, self._client, self._ledger)
        self._sweeper = asyncio.create_task(self._keep_sweeping())

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(max(1, _SWEEP_INTERVALS * self._entry.interval))
            with suppress(StokerError, OSError):
                await try_to_sweep(self._client, self._ledger)

    def places(self, runner: Runner) -> list[Place]:
        return [Place(self._name)]

    async def carry(self, passage: AgentSession) -> str:
        require_linux(passage.spec.runner)
        passage.withhold(self._client.key)
        try:
            return await self._carry(passage)
        finally:
            if not (task := asyncio.current_task()) or not task.cancelling():
                self._tell_cost(passage)

    async def _carry(self, passage: AgentSession) -> str:
        tenancy, tries = await self._resume(passage), self._entry.tries
        if passage.launched and not tenancy:
            return "" if passage.over.is_set() else "went with its rental"
        while True:
            if not tenancy:
                image = image_of(passage.spec, self._entry, self._name)
                if not passage.notes:
                    passage.remember(renting=True)
                    if image.ignored:
                        keys = ", ".join(image.ignored)
                        passage.annotate("notice", f"The image is the rental's own, so these do not apply: {keys}")
                if not (tenancy := await self._renting.rent(passage, image)):
                    return ""
            try:
                return await self._use(passage, tenancy)
            except BadMachineError as error:
                if tenancy.rental.ended_at is None or len(self._ledger.of_launch(passage.key)) >= tries:
                    tried = plural(len(self._ledger.of_launch(passage.key)), "rental")
                    raise MachineError(f"{tried} failed; of the last, {tenancy.rental.machine}: {error}") from None
                passage.annotate("warning", f"{tenancy.rental.machine} is given back and avoided: {error}")
            tenancy = None

    async def _resume(self, passage: AgentSession) -> Tenancy | None:
        """The rental that the job had before a restart."""
        for earlier in self._ledger.of_launch(passage.key):
            if earlier.ended_at is None:
                hold = Hold(self._ledger, earlier.label)
                while not hold.take():  # a sweep is looking at it
                    await asyncio.sleep(0.1)
                if (rental := self._ledger.get(earlier.label)) and rental.ended_at is None:
                    return Tenancy(rental, hold, self._client, self._ledger, self._entry)
                hold.close()
        return None

    async def _use(self, passage: AgentSession, tenancy: Tenancy) -> str:
        """The rental is ended whatever happens, unless this is cancelled: then the next engine takes it up."""
        rental = tenancy.rental
        renewal = asyncio.create_task(tenancy.hold.keep(rental.grace))
        try:
            try:
                loss = await self._run(passage, tenancy)
            except Exception as error:
                rental.note = rental.note or str(error)
                await self._end(passage, tenancy)
                if isinstance(error, BadMachineError):
                    self._ledger.avoid(rental.machine, error.message, error.days)
                raise
            await self._end(passage, tenancy)
            return loss
        finally:
            renewal.cancel()
            tenancy.hold.close()
            await tenancy.hang_up()

    async def _run(self, passage: AgentSession, tenancy: Tenancy) -> str:
        rental = tenancy.rental
        if not passage.launched:
            passage.waiting(f"{rental.machine} to start: {rental.hardware} at {dollars(rental.price)} an hour")
            await passage.unless_over(tenancy.start(passage.spec))
            if passage.over.is_set():
                return ""
            if rental.timeout < passage.spec.timeout:
                passage.annotate("warning", f"The budget allows this job {duration(rental.timeout)} at most.")
        passage.name_machine(rental.machine)
        asked, passage.spec = passage.spec, _for_rental(passage.spec, rental)
        passage.watch = partial(self._watch, rental)
        tasks = [asyncio.create_task(one) for one in (tenancy.host.attend(passage, rental.machine), tenancy.outlive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            loss = next(task for task in tasks if task.done()).result()
        except MachineError as error:
            raise BadMachineError(error.message) from None
        finally:
            passage.spec = asked
            for task in tasks:
                task.cancel()
        rental.note = f"its worker {loss}" if loss else rental.note
        return "" if passage.released else loss

    def _watch(self, rental: Rental, event: JobEvent) -> None:
        faults = []
        if isinstance(event, Checked):
            faults = [one.message for checkup in event.checkups for one in checkup.findings if one.level == "fault"]
        elif isinstance(event, Watched):
            faults = [one.describe() for one in event.seen if isinstance(one, Incident) and one.cause == "hardware"]
        if faults:
            with suppress(MachineError):
                self._ledger.avoid(rental.machine, faults[0], FAULT_DAYS)

    async def _end(self, passage: AgentSession, tenancy: Tenancy) -> None:
        rental = tenancy.rental
        await tenancy.hang_up()
        try:
            await dispose(self._client, self._ledger, rental, watched=bool(rental.instance))
        except VastError as error:
            passage.annotate(
                "warning",
                f"The rental of {rental.machine} may still be running: {error.message}. "
                "It destroys itself shortly; 'stoker rentals --sweep' makes sure.",
            )

    def _tell_cost(self, passage: AgentSession) -> None:
        now = time.time()
        if rentals := self._ledger.of_launch(passage.key):
            last, cost = rentals[-1], dollars(sum(one.cost(now) for one in rentals))
            bound = "at most " * any(one.estimated for one in rentals)
            what = (
                f"{duration(last.seconds(now))} of {last.hardware} on {last.machine} at {dollars(last.price)} an hour"
            )
            others = f", and {plural(len(rentals) - 1, 'rental')} before it" * (len(rentals) > 1)
            passage.annotate("notice", f"{bound}{cost} for {what}{others}", f"Cost of {passage.spec.name}")

    async def close(self) -> None:
        self._sweeper.cancel()
        await asyncio.gather(self._sweeper, return_exceptions=True)
        await self._client.close()
        self._ledger.close()


def open_carrier(name: str, entry: VastEntry, home: Path) -> VastBackend:
    return VastBackend(name, entry, home)
