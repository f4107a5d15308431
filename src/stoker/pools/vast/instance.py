"""One rented instance: requests it, waits for it to boot, and makes it ready for a job."""

import asyncio
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from stoker.config.pools import VastPoolConfig
from stoker.errors import MachineError
from stoker.pools.base.remote_shell import UnreachableError
from stoker.pools.fit import Requirements, find_mismatch
from stoker.pools.ssh.host import SshHost
from stoker.pools.ssh.login import SshAddress, run_script
from stoker.pools.vast import scripts
from stoker.pools.vast.client import BusyError, InstanceInfo, Offer, RefusedError, UnclearError, VastClient, VastError
from stoker.pools.vast.lock import InstanceLock
from stoker.protocol.lost_jobs import Loss, RentalDeadlinePassed, RentalEnded
from stoker.protocol.spec import Payload
from stoker.store.rentals import Rental, RentalLedger, format_dollars
from stoker.wording import format_duration, one_line

_LISTING_ROUNDS = 8
_LINGER = 60
_DEAD_STATUSES = ("exited", "stopped")
_FAILED_STATUSES = (*_DEAD_STATUSES, "offline", "unknown")
FAULT_DAYS = 30
"""For how many days a machine with a hardware failure is avoided."""


class BadMachineError(MachineError):
    """This machine is unfit, and another may do better."""

    def __init__(self, message: str, days: float = 1) -> None:
        super().__init__(message)
        self.days = days
        """For how many days the machine is avoided."""


def _ssh_path(path: Path) -> str:
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def create_credentials(folder: Path, label: str) -> None:
    """Create a rental's SSH key, and the random proof by which its instance identifies itself."""
    (folder / "proof").write_text(os.urandom(16).hex())
    command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", label, "-f", str(folder / "key")]
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise MachineError(f"cannot make an SSH key: {error}", "install OpenSSH's client") from None


class RentedInstance:
    """A rental whose lock this process holds."""

    def __init__(
        self, rental: Rental, lock: InstanceLock, client: VastClient, ledger: RentalLedger, entry: VastPoolConfig
    ) -> None:
        self.rental = rental
        self.lock = lock
        self._client = client
        self._ledger = ledger
        self._entry = entry
        self._key = lock.folder / "key"
        self._known_hosts = lock.folder / "known_hosts"
        self._proof = lock.folder / "proof"
        self._obstacle = ""
        """What the instance is waiting for, to be reported if it times out."""
        self._host: SshHost | None = None

    @property
    def _public_key(self) -> str:
        return self._key.with_suffix(".pub").read_text().strip()

    async def request(self, offer: Offer) -> None:
        """Ask for the instance, only once. After an unclear reply its id is unknown, and `start` looks for it."""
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

    async def _find(self) -> InstanceInfo | None:
        listed = await self._client.instances()
        return next((instance for instance in listed if self.rental.matches(instance.id, instance.label)), None)

    async def _find_after_unclear_request(self) -> None:
        for number in range(_LISTING_ROUNDS):
            await asyncio.sleep(self._client.interval * number)
            with suppress(BusyError, UnclearError):
                if instance := await self._find():
                    self.rental.instance, self.rental.note = instance.id, ""
                    self._ledger.save(self.rental)
                    return
        cause = self.rental.note or "Stoker stopped while it asked"
        message = f"it is unclear whether {self.rental.machine} was rented ({cause}), so no other is"
        raise VastError(message, "if it turns up, it destroys itself; run the job again")

    def _address(self, endpoint: tuple[str, int], first: bool = False) -> SshAddress:
        """Return how to log in. The user's own SSH settings and keys are not used on a stranger's machine."""
        settings = (
            *("User=root", f"Port={endpoint[1]}", "ControlPath=none", "IdentitiesOnly=yes", "IdentityAgent=none"),
            *(f"IdentityFile={_ssh_path(self._key)}", f"UserKnownHostsFile={_ssh_path(self._known_hosts)}"),
            *("GlobalKnownHostsFile=none", f"HostKeyAlias={self.rental.label}", "UpdateHostKeys=no"),
            f"StrictHostKeyChecking={'accept-new' if first else 'yes'}",
        )
        options = ("-F", "none", *(f"-o{setting}" for setting in settings), *self._entry.options)
        return SshAddress(endpoint[0], options, self._entry.python, scripts.FOLDER, scripts.PRELUDE)

    async def _first_login(self, instance: InstanceInfo) -> str:
        """Try the first login. Return why the instance cannot be used yet, or an empty string.

        Vast.ai tells nobody an instance's host key. But only the real instance knows the proof, which went to it
        over HTTPS, and a machine in between cannot log in to fetch it. So the key that comes with the proof is kept.
        """
        problem = "it has no SSH address"
        for endpoint in instance.addresses:
            self._known_hosts.unlink(missing_ok=True)
            try:
                output = await run_script(self._address(endpoint, first=True), scripts.show_proof())
                if self._proof.read_text() in output:
                    self.rental.address = endpoint
                    self._ledger.save(self.rental)
                    return ""
                problem = "its watchdog is not running, or another machine answers in its place"
            except MachineError as error:
                problem = error.message
        return problem

    def _check_price(self, instance: InstanceInfo) -> None:
        rental = self.rental
        if instance.dph_total and instance.dph_total != rental.price:
            rental.price = instance.dph_total
            self._ledger.save(rental)
        if rental.price > rental.ceiling:
            raise BadMachineError(f"its price rose to {format_dollars(rental.price)} an hour")

    async def _wait_for_login(self) -> None:
        absences = 0
        while not self.rental.address:
            with suppress(BusyError, UnclearError):
                instance = await self._find()
                if not instance:
                    absences += 1
                    if absences >= _LISTING_ROUNDS:
                        raise BadMachineError("Vast.ai does not list it")
                    continue
                self._check_price(instance)
                self._obstacle = one_line(f"it is {instance.actual_status or 'new'} {instance.status_msg or ''}")[:300]
                if instance.actual_status in _FAILED_STATUSES:
                    raise BadMachineError(self._obstacle)
                if instance.actual_status == "running":
                    self._obstacle = await self._first_login(instance)

    async def _make_ready(self, spec: Payload) -> None:
        assert self.rental.address
        address, rental = self._address(self.rental.address), self.rental
        self._obstacle = "its set-up took too long"
        try:
            await run_script(address, scripts.prepare(self._entry.setup, self._entry.python), self._entry.boot_timeout)
        except UnreachableError:
            raise
        except MachineError as error:
            hint = "use another image, or fix that in the pool's 'setup'"
            raise MachineError(f"cannot set up {rental.image}: {error.message}", hint) from None
        self._obstacle = "its check took too long"
        status = await self.host.fetch_status(spec.health if spec.runner.requirements.count != 0 else None)
        if spec.runner.requirements.optional and not status.gpus:
            raise BadMachineError(f"it has {status.describe()}", FAULT_DAYS)
        if mismatch := find_mismatch(Requirements.from_spec(spec), status):
            raise BadMachineError(mismatch.describe(barred_as="failed its check"), FAULT_DAYS)
        rental.has_job = True
        self._ledger.save(rental)
        await run_script(address, scripts.set_deadline(rental.deadline - time.time()))

    async def start(self, spec: Payload) -> None:
        """Make the instance ready for a job, from whatever stage it has reached.

        Raise BadMachineError, or another MachineError if a different machine would not help.
        """
        rental, self._obstacle = self.rental, "Vast.ai does not answer"
        if not rental.instance:
            await self._find_after_unclear_request()
        assert rental.instance
        try:
            async with asyncio.timeout(rental.boot_by - time.time()):
                if not rental.is_vm and not rental.address:
                    try:
                        await self._client.attach_key(rental.instance, self._public_key)
                    except RefusedError as error:  # it may have it from a try whose answer was lost
                        if error.code in (401, 403):
                            raise
                await self._wait_for_login()
                while True:
                    try:
                        return await self._make_ready(spec)
                    except UnreachableError as error:
                        self._obstacle = error.message
                        if await self._has_died():
                            raise BadMachineError("it stopped while it was set up") from None
        except TimeoutError:
            waited = format_duration(self._entry.boot_timeout)
            raise BadMachineError(f"it was not ready after {waited}: {self._obstacle}") from None

    @property
    def host(self) -> SshHost:
        if not self._host:
            assert self.rental.address
            self._host = SshHost(self._address(self.rental.address), self._ledger.home, self._entry.patience)
        return self._host

    async def _has_died(self) -> bool:
        """Return whether the instance is gone. Ask twice, since a list that is read in pages can miss a row."""
        with suppress(VastError):
            for _ in range(2):
                if (instance := await self._find()) and instance.actual_status not in _DEAD_STATUSES:
                    return False
            return True
        return False

    async def wait_until_gone(self) -> Loss:
        """Return once a job can no longer be running on the instance."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.rental.deadline - time.time()):
                while True:
                    await asyncio.sleep(max(1, 12 * self._client.interval))
                    if await self._has_died():
                        return RentalEnded(self.rental.machine)
        return RentalDeadlinePassed(self.rental.machine)

    async def log_out(self) -> None:
        if self._host:
            await self._host.close()
