"""The check of a whole machine: what jobs need of it, and every GPU that is not in use."""

import os
import select
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.health import Health
from stoker.config.labels import Need
from stoker.gpu import kernel_log, passive, quarantine
from stoker.gpu.check import Check
from stoker.gpu.examination import Canary, run_canary
from stoker.gpu.findings import Checkup, Finding, Incident
from stoker.gpu.inventory import Inventory
from stoker.gpu.leases import GpuState, Holder, Lease, survey
from stoker.gpu.model import Gpu
from stoker.gpu.placement import GpuRequest
from stoker.gpu.watch import Watch


class Diagnosis(Struct, frozen=True):
    gpu: Gpu
    checkup: Checkup
    action: str = ""
    """`quarantined` or `released`, if this check brought that about."""


def machine_findings(inventory: Inventory, settings: Health, folder: Path) -> Iterator[Finding]:
    usual_advice = "see the kernel's log (dmesg); after a driver update, reboot"
    for one in inventory.unusable:
        advice = one.advice or (usual_advice if one.is_broken else "")
        yield Finding("device", "fault", one.message, advice, of_machine=True)
    yield from passive.disk(folder, settings)
    if not shutil.which("git"):
        yield Finding("git", "warning", "git is not installed, and 'stoker run' needs it", "install git")
    if advice := quarantine.sharing_advice():
        yield Finding("quarantine", "warning", "quarantine holds for this user only", advice)
    if len({gpu.board for gpu in inventory.gpus}) > 1 and (cause := quarantine.breaker(inventory.gpus)):
        advice = "look for a cause that they share, such as a driver update; then run 'stoker doctor --deep'"
        yield Finding("breaker", "warning", f"{cause}, so no more will be", advice)
    if (log := kernel_log.open_log()) >= 0:
        os.close(log)
    elif any(gpu.vendor == "amd" for gpu in inventory.gpus):
        message = "the kernel's log cannot be read, so amdgpu's page faults and resets go unseen"
        yield Finding("events", "unknown", message, "as root, run: sysctl kernel.dmesg_restrict=0")


def _unchecked(gpu: Gpu, message: str, advice: str = "") -> Checkup:
    return Checkup(gpu.id, gpu.board, "unchecked", (Finding("lease", "unknown", f"not checked: {message}", advice),))


def _obstacle(one: GpuState, inventory: Inventory, share: bool) -> Checkup | None:
    gpu = one.gpu
    if gpu not in inventory.gpus:
        gone = Finding("device", "fault", "the GPU is not found", "reboot, or release it if it was removed")
        return Checkup(gpu.id, gpu.board, "fault", (gone,))
    if one.state == "leased":
        return _unchecked(gpu, f"it is leased by {one.holder or 'a job'}", "try again when that has ended")
    if gpu.processes and not share:
        users = ", ".join(map(str, gpu.processes))
        return _unchecked(gpu, f"it is used outside Stoker by {users}", "--share checks it anyway, gently")
    return None


def _with_incidents(checkup: Checkup, incidents: Sequence[Incident]) -> Checkup:
    mine = [one for one in incidents if one.gpu == checkup.gpu]
    found = [Finding("events", "fault" if one.cause == "hardware" else "warning", one.summary) for one in mine]
    result = "fault" if any(one.level == "fault" for one in found) else checkup.result
    return replace(checkup, result=result, findings=(*checkup.findings, *found))


class Doctor(Struct, frozen=True):
    settings: Health
    folder: Path
    clear: Callable[[str], bool]
    """As for a lease."""
    share: bool = False
    soak: float = 0
    canary: Canary = run_canary

    def examine(self, inventory: Inventory, only: Sequence[Gpu] = ()) -> list[Diagnosis]:
        """Quarantines what fails. After a soak, releases what Stoker had quarantined and is now proven sound."""
        boards = {gpu.board for gpu in only}
        states = [one for one in survey(inventory)[0] if not only or one.gpu.board in boards]
        checkups = {one.gpu.id: _obstacle(one, inventory, self.share) for one in states}
        ids = tuple(name for name, obstacle in checkups.items() if obstacle is None)
        request = GpuRequest(Need(None if ids else 0), share=self.share, gpus=ids, quarantined_too=True)
        lease = Lease(request, Holder("stoker doctor", quarantine.user(), os.getpid(), ""), self.clear)
        try:
            while (wait := lease.attempt()) and wait.kind == "driver":
                pass
            if lease.gpus and wait is None:
                checkups |= {checkup.gpu: checkup for checkup in self._check(lease.gpus)}
            found = [
                Diagnosis(
                    one.gpu,
                    checkups[one.gpu.id]
                    or _unchecked(one.gpu, f"it would have to wait for {wait or 'another process'}"),
                )
                for one in states
            ]
            return self._act(found, inventory.gpus)
        finally:
            lease.release(clean=True)

    def _check(self, gpus: Sequence[Gpu]) -> list[Checkup]:
        check = Check(gpus, self.settings, self.folder, self.share, self.soak, self.canary)
        if not self.soak:
            return check.wait()
        watch, seen = Watch(gpus, self.settings), []
        try:
            while (checkups := check.poll()) is None:
                sources = [check.fileno(), *([] if watch.ended else [watch.fileno()])]
                select.select(sources, [], [], max(0, check.deadline - time.monotonic()))
                seen += [one for one in watch.read() if isinstance(one, Incident)]
            seen += [one for one in watch.finish() if isinstance(one, Incident)]
        finally:
            check.close()
            watch.close()
        return [_with_incidents(checkup, seen) for checkup in checkups]

    def _act(self, found: list[Diagnosis], machine: Sequence[Gpu]) -> list[Diagnosis]:
        actions = {}
        # Releases come first, since they may make room under the breaker.
        for board, entry in quarantine.current().items() if self.soak else ():
            parts = [one for one in found if one.gpu.board == board]
            if entry.automatic and parts and all(one.checkup.is_proven for one in parts):
                quarantine.release(parts[0].gpu)
                actions[board] = "released"
        for one in found:
            if quarantine.report(one.gpu, one.checkup.findings, machine, "stoker doctor").action == "quarantined":
                actions[one.gpu.board] = "quarantined"
        return [replace(one, action=actions.get(one.gpu.board, "")) for one in found]
