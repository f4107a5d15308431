"""The checks of `stoker doctor`: what jobs need of the machine, and every GPU that is not in use."""

import os
import select
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.health import HealthConfig
from stoker.config.labels import GpuRequirements
from stoker.gpu.health import passive, quarantine
from stoker.gpu.health.check import HealthCheck
from stoker.gpu.health.monitor import GpuMonitor
from stoker.gpu.health.records import GpuIncident, HealthFinding, HealthResult
from stoker.gpu.health.single_gpu_check import Canary, run_canary
from stoker.gpu.inventory import Inventory
from stoker.gpu.leasing.leases import Lease
from stoker.gpu.leasing.obstacles import LeaseWait
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.states import GpuState, LeaseHolder
from stoker.gpu.leasing.table import read_gpu_states
from stoker.gpu.model import Gpu
from stoker.gpu.vendors import kernel_log


class GpuDiagnosis(Struct, frozen=True):
    """The result of `stoker doctor` for one GPU."""

    gpu: Gpu
    checkup: HealthResult
    action: str = ""
    """`quarantined` or `released`, if this check brought that about."""


def machine_findings(inventory: Inventory, settings: HealthConfig, folder: Path) -> Iterator[HealthFinding]:
    """Yield the problems of the machine as a whole, such as a missing driver or a full disk."""
    usual_advice = "see the kernel's log (dmesg); after a driver update, reboot"
    for unusable in inventory.unusable:
        advice = unusable.advice or (usual_advice if unusable.is_broken else "")
        yield HealthFinding("device", "fault", unusable.message, advice, of_machine=True)
    yield from passive.check_disk(folder, settings)
    if not shutil.which("git"):
        yield HealthFinding("git", "warning", "git is not installed, and 'stoker run' needs it", "install git")
    if advice := quarantine.sharing_advice():
        yield HealthFinding("quarantine", "warning", "quarantine holds for this user only", advice)
    if len({gpu.board for gpu in inventory.gpus}) > 1 and (cause := quarantine.breaker_reason(inventory.gpus)):
        advice = "look for a cause that they share, such as a driver update; then run 'stoker doctor --deep'"
        yield HealthFinding("breaker", "warning", f"{cause}, so no more will be", advice)
    if (log := kernel_log.open_log()) >= 0:
        os.close(log)
    elif any(gpu.vendor == "amd" for gpu in inventory.gpus):
        message = "the kernel's log cannot be read, so amdgpu's page faults and resets go unseen"
        yield HealthFinding("events", "unknown", message, "as root, run: sysctl kernel.dmesg_restrict=0")


def _unchecked(gpu: Gpu, message: str, advice: str = "") -> HealthResult:
    return HealthResult(
        gpu.id, gpu.board, "unchecked", (HealthFinding("lease", "unknown", f"not checked: {message}", advice),)
    )


def _result_if_uncheckable(status: GpuState, inventory: Inventory, share: bool) -> HealthResult | None:
    """Return the result for a GPU that is missing or in use, or None if it can be checked."""
    gpu = status.gpu
    if gpu not in inventory.gpus:
        gone = HealthFinding("device", "fault", "the GPU is not found", "reboot, or release it if it was removed")
        return HealthResult(gpu.id, gpu.board, "fault", (gone,))
    if status.state == "leased":
        return _unchecked(gpu, f"it is leased by {status.holder or 'a job'}", "try again when that has ended")
    if gpu.processes and not share:
        users = ", ".join(map(str, gpu.processes))
        return _unchecked(gpu, f"it is used outside Stoker by {users}", "--share checks it anyway, gently")
    return None


def _describe_wait(wait: LeaseWait | None) -> str:
    if wait is None:
        return "another process"
    return f"{wait.reason}: {wait.detail}" if wait.detail else wait.reason


def _with_incidents(checkup: HealthResult, incidents: Sequence[GpuIncident]) -> HealthResult:
    """Add the incidents of this GPU to its result, as findings."""
    findings = [
        HealthFinding("events", "fault" if incident.cause == "hardware" else "warning", incident.summary)
        for incident in incidents
        if incident.gpu == checkup.gpu
    ]
    result = "fault" if any(finding.level == "fault" for finding in findings) else checkup.result
    return replace(checkup, result=result, findings=(*checkup.findings, *findings))


class DoctorCheck(Struct, frozen=True):
    """Leases the machine's free GPUs, checks them, and updates their quarantine."""

    settings: HealthConfig
    folder: Path
    clear: Callable[[str], bool]
    """Ends the processes that carry a dead lease holder's token, and returns whether none is left."""
    share: bool = False
    soak: float = 0
    canary: Canary = run_canary

    def examine(self, inventory: Inventory, only: Sequence[Gpu] = ()) -> list[GpuDiagnosis]:
        """Check the GPUs and quarantine those that fail. After a soak, release auto-quarantined ones that pass."""
        boards = {gpu.board for gpu in only}
        states = [status for status in read_gpu_states(inventory)[0] if not only or status.gpu.board in boards]
        checkups = {status.gpu.id: _result_if_uncheckable(status, inventory, self.share) for status in states}
        ids = tuple(name for name, obstacle in checkups.items() if obstacle is None)
        request = GpuRequest(GpuRequirements(None if ids else 0), share=self.share, gpus=ids, quarantined_too=True)
        lease = Lease(request, LeaseHolder("stoker doctor", quarantine.current_user(), os.getpid(), ""), self.clear)
        try:
            while (wait := lease.poll()) and wait.kind == "driver":
                pass
            if lease.gpus and wait is None:
                checkups |= {checkup.gpu: checkup for checkup in self._check(lease.gpus)}
            diagnoses = []
            for status in states:
                checkup = checkups[status.gpu.id]
                if checkup is None:
                    checkup = _unchecked(status.gpu, f"it would have to wait for {_describe_wait(wait)}")
                diagnoses.append(GpuDiagnosis(status.gpu, checkup))
            return self._update_quarantine(diagnoses, inventory.gpus)
        finally:
            lease.release(clean=True)

    def _check(self, gpus: Sequence[Gpu]) -> list[HealthResult]:
        """Check these GPUs. During a soak, also monitor them for incidents."""
        check = HealthCheck(gpus, self.settings, self.folder, self.share, self.soak, self.canary)
        if not self.soak:
            return check.wait()
        watch, incidents = GpuMonitor(gpus, self.settings), []
        try:
            while (checkups := check.poll()) is None:
                sources = [check.fileno(), *([] if watch.ended else [watch.fileno()])]
                select.select(sources, [], [], max(0, check.deadline - time.monotonic()))
                incidents += [observation for observation in watch.read() if isinstance(observation, GpuIncident)]
            incidents += [observation for observation in watch.finish() if isinstance(observation, GpuIncident)]
        finally:
            check.close()
            watch.close()
        return [_with_incidents(checkup, incidents) for checkup in checkups]

    def _update_quarantine(self, diagnoses: list[GpuDiagnosis], machine: Sequence[Gpu]) -> list[GpuDiagnosis]:
        actions = {}
        # Releases come first, since they may make room under the breaker.
        releasable = quarantine.active_records() if self.soak else {}
        for board, entry in releasable.items():
            partitions = [diagnosis for diagnosis in diagnoses if diagnosis.gpu.board == board]
            if entry.automatic and partitions and all(diagnosis.checkup.is_proven for diagnosis in partitions):
                quarantine.release(partitions[0].gpu)
                actions[board] = "released"
        for diagnosis in diagnoses:
            if (
                quarantine.auto_quarantine(diagnosis.gpu, diagnosis.checkup.findings, machine, "stoker doctor").action
                == "quarantined"
            ):
                actions[diagnosis.gpu.board] = "quarantined"
        return [replace(diagnosis, action=actions.get(diagnosis.gpu.board, "")) for diagnosis in diagnoses]
