"""One rental, from its request to the point where a job can start on it."""

import asyncio
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from stoker.config.vast import VastEntry
from stoker.errors import MachineError
from stoker.pools.ssh import choice
from stoker.pools.ssh.host import Host
from stoker.pools.ssh.login import Address, UnreachableError, run_script
from stoker.pools.vast import scripts
from stoker.pools.vast.client import BusyError, Client, Instance, Offer, RefusedError, UnclearError, VastError
from stoker.pools.vast.hold import Hold
from stoker.pools.vast.ledger import Ledger, Rental, dollars
from stoker.protocol.spec import Payload
from stoker.wording import duration, one_line

_SETTLING_ROUNDS = 8
_LINGER = 60
_DEAD = ("exited", "stopped")
_SICK = (*_DEAD, "offline", "unknown")
FAULT_DAYS = 30


class BadMachineError(MachineError):
    """Another machine may do better."""

    def __init__(self, message: str, days: float = 1) -> None:
        super().__init__(message)
        self.days = days
        """For which it is avoided."""


def _ssh_path(path: Path) -> str:
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


class Tenancy:
    def __init__(self, rental: Rental, hold: Hold, client: Client, ledger: Ledger, entry: VastEntry) -> None:
        self.rental = rental
        self.hold = hold
        self._client = client
        self._ledger = ledger
        self._entry = entry
        self._key, self._known, self._proof = (hold.folder / name for name in ("key", "known_hosts", "proof"))
        self._host: Host | None = None

    def make_keys(self, proof: str) -> None:
        self._proof.write_text(proof)
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", self.rental.label, "-f", str(self._key)]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise MachineError(f"cannot make an SSH key: {error}", "install OpenSSH's client") from None

    @property
    def _public_key(self) -> str:
        return self._key.with_suffix(".pub").read_text().strip()

    async def request(self, offer: Offer) -> None:
        """Sent once. After an unclear reply the rental has no instance, and `start` looks for it."""
        rental, linger = self.rental, min(_LINGER, self._entry.patience)
        key = self._public_key if rental.is_vm else ""
        body = {
            "client_id": "me",
            "image": rental.image,
            "disk": self._entry.disk_gb,
            "label": rental.label,
            "env": {},
            "onstart": scripts.onstart(self._client.url, self._proof.read_text(), rental.boot_by, linger, key),
            "runtype": "ssh_direc ssh_proxy",
            "cancel_unavail": True,
        }
        try:
            rental.instance = await self._client.create(offer, body)
        except UnclearError as error:
            rental.note = error.message
        self._ledger.save(rental)

    async def _find(self) -> Instance | None:
        return next((one for one in await self._client.instances() if self.rental.is_(one.id, one.label)), None)

    async def _settle(self) -> None:
        for number in range(_SETTLING_ROUNDS):
            await asyncio.sleep(self._client.interval * number)
            with suppress(BusyError, UnclearError):
                if instance := await self._find():
                    self.rental.instance, self.rental.note = instance.id, ""
                    self._ledger.save(self.rental)
                    return
        cause = self.rental.note or "Stoker stopped while it asked"
        message = f"it is unclear whether {self.rental.machine} was rented ({cause}), so no other is"
        raise VastError(message, "if it turns up, it destroys itself; run the job again")

    def _address(self, place: tuple[str, int], first: bool = False) -> Address:
        """The user's own settings and keys are for other machines than a stranger's."""
        settings = (
            *("User=root", f"Port={place[1]}", "ControlPath=none", "IdentitiesOnly=yes", "IdentityAgent=none"),
            *(f"IdentityFile={_ssh_path(self._key)}", f"UserKnownHostsFile={_ssh_path(self._known)}"),
            *("GlobalKnownHostsFile=none", f"HostKeyAlias={self.rental.label}", "UpdateHostKeys=no"),
            f"StrictHostKeyChecking={'accept-new' if first else 'yes'}",
        )
        options = ("-F", "none", *(f"-o{one}" for one in settings), *self._entry.options)
        return Address(place[0], options, self._entry.python, scripts.FOLDER, scripts.PRELUDE)

    async def _greet(self, instance: Instance) -> str:
        """Says why it cannot be used yet.

        The service tells nobody an instance's host key. But only the real instance knows the proof, which went to it
        over HTTPS, and a machine in between cannot log in to fetch it. So the key that comes with the proof is kept.
        """
        problem = "it has no SSH address"
        for place in instance.addresses:
            self._known.unlink(missing_ok=True)
            try:
                if self._proof.read_text() in await run_script(self._address(place, first=True), scripts.show_proof()):
                    self.rental.address = place
                    self._ledger.save(self.rental)
                    return ""
                problem = "its watchdog is not running, or another machine answers in its place"
            except MachineError as error:
                problem = error.message
        return problem

    def _note_price(self, instance: Instance) -> None:
        rental = self.rental
        if instance.dph_total and instance.dph_total != rental.price:
            rental.price = instance.dph_total
            self._ledger.save(rental)
        if rental.price > rental.ceiling:
            raise BadMachineError(f"its price rose to {dollars(rental.price)} an hour")

    async def _await_login(self) -> None:
        absences = 0
        while not self.rental.address:
            with suppress(BusyError, UnclearError):
                if not (instance := await self._find()):
                    if (absences := absences + 1) >= _SETTLING_ROUNDS:
                        raise BadMachineError("Vast.ai does not list it")
                    continue
                self._note_price(instance)
                self._obstacle = one_line(f"it is {instance.actual_status or 'new'} {instance.status_msg or ''}")[:300]
                if instance.actual_status in _SICK:
                    raise BadMachineError(self._obstacle)
                if instance.actual_status == "running":
                    self._obstacle = await self._greet(instance)

    async def _make_ready(self, spec: Payload) -> None:
        assert self.rental.address
        address, rental = self._address(self.rental.address), self.rental
        self._obstacle = "its set-up took too long"
        try:
            await run_script(address, scripts.prepare(self._entry.setup, self._entry.python), self._entry.boot_timeout)
        except UnreachableError:
            raise
        except MachineError as error:
            hint = "use another image, or see to it in the pool's 'setup'"
            raise MachineError(f"cannot set up {rental.image}: {error.message}", hint) from None
        self._obstacle = "its check took too long"
        survey = await self.host.survey(spec.health if spec.runner.need.count != 0 else None)
        if spec.runner.need.optional and not survey.gpus:
            raise BadMachineError(f"it has {survey.describe()}", FAULT_DAYS)
        if reason := choice.misfit(choice.Wish.of(spec), choice.Prospect("", survey, 1, set(), [])):
            raise BadMachineError(reason.replace("is quarantined", "failed its check"), FAULT_DAYS)
        rental.has_job = True
        self._ledger.save(rental)
        await run_script(address, scripts.extend(rental.deadline - time.time()))

    async def start(self, spec: Payload) -> None:
        """Goes on from wherever the rental stands. Raises BadMachineError, or MachineError if no other would do."""
        rental, self._obstacle = self.rental, "Vast.ai does not answer"
        if not rental.instance:
            await self._settle()
        assert rental.instance
        try:
            async with asyncio.timeout(rental.boot_by - time.time()):
                if not rental.is_vm and not rental.address:
                    try:
                        await self._client.attach_key(rental.instance, self._public_key)
                    except RefusedError as error:  # it may have it from a try whose answer was lost
                        if error.code in (401, 403):
                            raise
                await self._await_login()
                while True:
                    try:
                        return await self._make_ready(spec)
                    except UnreachableError as error:
                        self._obstacle = error.message
                        if await self._has_died():
                            raise BadMachineError("it stopped while it was set up") from None
        except TimeoutError:
            waited = duration(self._entry.boot_timeout)
            raise BadMachineError(f"it was not ready after {waited}: {self._obstacle}") from None

    @property
    def host(self) -> Host:
        if not self._host:
            assert self.rental.address
            self._host = Host(self._address(self.rental.address), self._ledger.folder.parent, self._entry.patience)
        return self._host

    async def _has_died(self) -> bool:
        """Asked twice, since a list that is read in pages can miss a row."""
        with suppress(VastError):
            for _ in range(2):
                if (instance := await self._find()) and instance.actual_status not in _DEAD:
                    return False
            return True
        return False

    async def outlive(self) -> str:
        """Returns when a job can no longer be running on it, as `Carrier.carry` does."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.rental.deadline - time.time()):
                while True:
                    await asyncio.sleep(max(1, 12 * self._client.interval))
                    if await self._has_died():
                        return "went with its rental, which Vast.ai has ended"
        return "was still at work at its rental's deadline"

    async def hang_up(self) -> None:
        if self._host:
            await self._host.close()
