"""Rents a machine for each job, reaches it over SSH, and destroys it afterwards."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.pools import VastPoolConfig
from stoker.config.runners import ResolvedRunner
from stoker.errors import MachineError, StokerError
from stoker.gpu.health.records import GpuIncident
from stoker.gpu.leasing.states import GpuState, LeaseHolder
from stoker.gpu.model import Gpu
from stoker.pools.base.backend import require_linux
from stoker.pools.base.lifecycle import State
from stoker.pools.base.session import AgentSession
from stoker.pools.pool import PoolContext
from stoker.pools.vast.cleanup import end_rental, try_to_destroy_orphans
from stoker.pools.vast.client import VastClient, VastError
from stoker.pools.vast.image import choose_image
from stoker.pools.vast.instance import FAULT_DAYS, BadMachineError, RentedInstance
from stoker.pools.vast.lock import InstanceLock
from stoker.pools.vast.renter import Renter
from stoker.protocol.choices import SweepTarget
from stoker.protocol.events import GpuTelemetry, HealthChecked, JobEvent, Waiting
from stoker.protocol.lost_jobs import Loss, RentalEnded
from stoker.protocol.machine_status import MachineStatus
from stoker.protocol.spec import Payload
from stoker.store.rentals import Rental, RentalLedger, format_dollars
from stoker.wording import format_duration, plural

_INTERVALS_BETWEEN_CLEAN_UPS = 60


class VastState(Struct, frozen=True):
    """What is stored about a launch. Its rentals are in the ledger, under its key."""

    renting: bool = False


def _spec_for_rental(spec: Payload, rental: Rental) -> Payload:
    """The machine is the job's alone and is thrown away, so `sudo` is allowed, and its variables hold no secret."""
    options = replace(spec.options, rented=True, in_image=not rental.is_vm)
    return replace(spec, options=options, timeout=rental.timeout, inherited_variables=None)


def _rented_machine(rental: Rental) -> MachineStatus:
    count, _, model = rental.hardware.partition(" x ")
    holder = LeaseHolder(rental.job, "", 0, "", rental.repository, rental.run)
    gpus = (Gpu(f"gpu-{number}", "", "", model, "", "") for number in range(int(count)))
    return MachineStatus(name=rental.machine, gpu_states=[GpuState(gpu, "leased", holder) for gpu in gpus])


def _hardware_faults(event: JobEvent) -> list[str]:
    if isinstance(event, HealthChecked):
        findings = [finding for checkup in event.checkups for finding in checkup.findings]
        return [finding.message for finding in findings if finding.level == "fault"]
    if isinstance(event, GpuTelemetry):
        incidents = [reading for reading in event.seen if isinstance(reading, GpuIncident)]
        return [incident.describe() for incident in incidents if incident.cause == "hardware"]
    return []


class VastBackend:
    """The `PoolBackend` of a Vast.ai pool. Once an instance is ready, it is used like an SSH host."""

    def __init__(self, name: str, entry: VastPoolConfig, context: PoolContext) -> None:
        self._name = name
        self._entry = entry
        self._client = VastClient(entry.key_env, entry.interval)
        self._ledger = RentalLedger(context.home, context.on_store_wait)
        grace = entry.patience if context.resumes_after_restart else 0
        self._renter = Renter(name, entry, self._client, self._ledger, grace)
        self._cleaner = asyncio.create_task(self._clean_up_regularly())

    async def _clean_up_regularly(self) -> None:
        while True:
            await asyncio.sleep(max(1, _INTERVALS_BETWEEN_CLEAN_UPS * self._entry.interval))
            with suppress(StokerError, OSError):
                await try_to_destroy_orphans(self._client, self._ledger)

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        return [SweepTarget(self._name)]

    async def report_machines(self) -> list[MachineStatus]:
        """Return the machines that are rented now."""
        return [_rented_machine(rental) for rental in self._ledger.open_rentals() if rental.pool == self._name]

    async def run(self, session: AgentSession) -> Loss | None:
        require_linux(session.spec.runner)
        session.redact(self._client.key)
        try:
            return await self._try_instances(session)
        finally:
            task = asyncio.current_task()
            if not task or not task.cancelling():
                self._report_cost(session)

    async def _try_instances(self, session: AgentSession) -> Loss | None:
        """Rent one machine after another until one is fit to run the job."""
        instance = await self._resume(session)
        if session.has_agent and not instance:
            rentals = self._ledger.for_launch(session.key)
            return None if session.has_ended else RentalEnded(rentals[-1].machine if rentals else "")
        while True:
            instance = instance or await self._rent(session)
            if not instance:
                return None
            try:
                return await self._run_and_destroy(session, instance)
            except BadMachineError as error:
                machine, tries = instance.rental.machine, len(self._ledger.for_launch(session.key))
                if instance.rental.ended_at is None or tries >= self._entry.tries:
                    raise MachineError(f"{plural(tries, 'rental')} failed; of the last, {machine}: {error}") from None
                session.annotate("warning", f"{machine} is given back and avoided: {error}")
            instance = None

    async def _rent(self, session: AgentSession) -> RentedInstance | None:
        image = choose_image(session.spec, self._entry, self._name)
        if not session.load_state(VastState).renting:
            session.save_state(VastState(renting=True))
            if image.ignored:
                keys = ", ".join(image.ignored)
                session.annotate("notice", f"The image is the rental's own, so these do not apply: {keys}")
        return await self._renter.rent(session, image)

    async def _resume(self, session: AgentSession) -> RentedInstance | None:
        """Take over the rental that the job had before a restart."""
        for earlier in self._ledger.for_launch(session.key):
            if earlier.ended_at is None:
                lock = InstanceLock(self._ledger, earlier.label)
                while not lock.acquire():  # a clean-up is looking at it
                    await asyncio.sleep(0.1)
                rental = self._ledger.get(earlier.label)
                if rental and rental.ended_at is None:
                    return RentedInstance(rental, lock, self._client, self._ledger, self._entry)
                lock.close()
        return None

    async def _run_and_destroy(self, session: AgentSession, instance: RentedInstance) -> Loss | None:
        """The instance is destroyed whatever happens, unless this is cancelled: then the next engine takes it over."""
        rental = instance.rental
        keep_alive = asyncio.create_task(instance.lock.keep_alive(rental.grace))
        try:
            try:
                loss = await self._run_job(session, instance)
            except Exception as error:
                rental.note = rental.note or str(error)
                await self._destroy(session, instance)
                if isinstance(error, BadMachineError):
                    self._ledger.avoid(rental.machine, error.message, error.days)
                raise
            await self._destroy(session, instance)
            return loss
        finally:
            keep_alive.cancel()
            instance.lock.close()
            await instance.log_out()

    async def _run_job(self, session: AgentSession, instance: RentedInstance) -> Loss | None:
        rental = instance.rental
        if not session.has_agent:
            offer = f"{rental.hardware} at {format_dollars(rental.price)} an hour"
            session.report_waiting(Waiting(f"{rental.machine} to start", offer))
            await session.unless_ended(instance.start(session.spec))
            if session.has_ended:
                return None
            if rental.timeout < session.spec.timeout:
                session.annotate("warning", f"The budget allows this job {format_duration(rental.timeout)} at most.")
        session.set_machine(rental.machine)
        original_spec = session.spec
        session.spec = _spec_for_rental(original_spec, rental)
        session.on_event = partial(self._on_event, rental)
        tasks = [
            asyncio.create_task(instance.host.run_job(session, rental.machine)),
            asyncio.create_task(instance.wait_until_gone()),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            loss = next(task for task in tasks if task.done()).result()
        except MachineError as error:
            raise BadMachineError(error.message) from None
        finally:
            session.spec = original_spec
            for task in tasks:
                task.cancel()
        if loss:
            rental.note = f"its job was lost: {loss.describe()}"
        return None if session.state is State.RELEASED else loss

    def _on_event(self, rental: Rental, event: JobEvent) -> None:
        if faults := _hardware_faults(event):  # the ledger can be written only after the engine's transaction
            asyncio.get_running_loop().call_soon(self._avoid_after_fault, rental.machine, faults[0])

    def _avoid_after_fault(self, machine: str, fault: str) -> None:
        with suppress(MachineError):
            self._ledger.avoid(machine, fault, FAULT_DAYS)

    async def _destroy(self, session: AgentSession, instance: RentedInstance) -> None:
        rental = instance.rental
        await instance.log_out()
        try:
            await end_rental(self._client, self._ledger, rental, was_seen=bool(rental.instance))
        except VastError as error:
            session.annotate(
                "warning",
                f"The rental of {rental.machine} may still be running: {error.message}. "
                "It destroys itself shortly; 'stoker rentals --sweep' makes sure.",
            )

    def _report_cost(self, session: AgentSession) -> None:
        rentals = self._ledger.for_launch(session.key)
        if not rentals:
            return
        now, last = time.time(), rentals[-1]
        cost = format_dollars(sum(rental.cost(now) for rental in rentals))
        if any(rental.estimated for rental in rentals):
            cost = f"at most {cost}"
        duration = format_duration(last.seconds(now))
        what = f"{duration} of {last.hardware} on {last.machine} at {format_dollars(last.price)} an hour"
        if len(rentals) > 1:
            what += f", and {plural(len(rentals) - 1, 'rental')} before it"
        session.annotate("notice", f"{cost} for {what}", f"Cost of {session.spec.name}")

    async def close(self) -> None:
        self._cleaner.cancel()
        await asyncio.gather(self._cleaner, return_exceptions=True)
        await self._client.close()
        self._ledger.close()
