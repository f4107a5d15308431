"""A payload's GPUs: the lease, the health check before, the monitoring meanwhile, and the clean-up afterwards."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from msgspec.structs import replace

from stoker.config.health import HealthConfig
from stoker.containers import cleanup
from stoker.errors import MachineError
from stoker.gpu import pod, slurm, visibility
from stoker.gpu.health import quarantine, records
from stoker.gpu.health.records import GpuIncident, GpuSample, HealthFinding, HealthResult
from stoker.gpu.inventory import Inventory
from stoker.gpu.leasing.leases import Lease
from stoker.gpu.leasing.obstacles import LeaseWait
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.shares import ShareRecord
from stoker.gpu.leasing.states import MAX_HOLDER_NAME, FullCheck, LeaseHolder
from stoker.gpu.model import Gpu, process_name
from stoker.masking.inherited import inherited_credentials
from stoker.masking.masker import Masker
from stoker.processes import reaping
from stoker.protocol.events import (
    GpuTelemetry,
    HealthChecked,
    JobEvent,
    Level,
    Log,
    MachineIdentified,
    Waiting,
)
from stoker.supervisor import job_records
from stoker.supervisor.annotations import annotation_events
from stoker.supervisor.packing import shared_health
from stoker.supervisor.preloading import preload_gpu_modules
from stoker.wording import one_line, plural

if TYPE_CHECKING:
    from stoker.gpu.health.monitor import GpuMonitor

Wait: TypeAlias = Callable[[float, int | None], bool]
"""Waits for at most so many seconds, or until a descriptor is readable. Returns False if the payload was cancelled."""

_LEASE_POLL = 0.2
"""A release wakes the waiters at once. Polling notices the rest, such as the death of a holder."""
_CLEAN_UP_RETRY = 1.0


def clean_up_dead_holder(token: str, scope_folder: Path | None = None) -> bool:
    """End what a payload left when its supervisor died. Return True if nothing is left that could hold a GPU."""
    processes_are_gone = reaping.end_marked(token)
    job_records.remove(token)
    containers = cleanup.remove_containers(token, reaping.end_limited, scope_folder)
    return processes_are_gone and not containers.may_run


def _mask_credentials(checkup: HealthResult) -> HealthResult:
    """The operator's check command inherits this process's variables, and what it printed is stored."""
    masker = Masker(inherited_credentials())
    findings = tuple(replace(finding, message=masker.text(finding.message)) for finding in checkup.findings)
    return replace(checkup, findings=findings)


class GpuAllocation:
    def __init__(
        self,
        name: str,
        request: GpuRequest,
        health: HealthConfig,
        emit: Callable[[JobEvent], None],
        check_inventory: Callable[[Inventory], None] | None = None,
        repository: str = "",
        run: int = 0,
        catches_peaks: bool = False,
    ) -> None:
        """`check_inventory` raises if the machine cannot fit the job.

        Others see `name`, `repository` and `run` as the GPUs' holder. `catches_peaks` is as for `JobWatch`.
        """
        self.token = os.urandom(16).hex()
        """Marks the payload's processes and containers."""
        self._name = name[:MAX_HOLDER_NAME]
        self._share = request.share
        self._is_exclusive = request.exclusive
        self._catches_peaks = catches_peaks
        self._health = health
        self._emit = emit
        self._holder = LeaseHolder(self._name, quarantine.current_user(), os.getpid(), self.token, repository, run)
        self._lease = Lease(request, self._holder, self._was_cleaned_up, check_inventory)
        self._record = job_records.JobRecord(self._holder)
        self._dead_holders: dict[str, float] = {}
        """When to try again to clean up after each dead holder, by its token."""
        self._cleaned_up_holders: set[str] = set()
        self._checkups: list[HealthResult] = []
        self._monitor: GpuMonitor | None = None
        self._is_clean = True

    @property
    def gpus(self) -> list[Gpu]:
        return self._lease.gpus

    @property
    def share_record(self) -> ShareRecord | None:
        """None unless other jobs may share the GPUs."""
        return self._lease.share_record

    @property
    def idle_memory(self) -> dict[str, int]:
        """The memory that was in use before the payload, and that no process held, on each GPU that tells."""
        return {
            gpu.id: max(0, checkup.used_memory - sum(process.memory or 0 for process in gpu.processes))
            for gpu, checkup in zip(self.gpus, self._checkups, strict=True)
            if checkup.used_memory is not None
        }

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables through which a command sees these GPUs and no others."""
        unseen = slurm.variables_for_undiscovered_gpus("") if self._lease.wants_gpus and not self.gpus else {}
        return unseen or visibility.variables_for(self.gpus)

    @property
    def monitor_fd(self) -> int | None:
        """Call `read_monitor` whenever this is readable."""
        return self._monitor.fileno() if self._monitor and not self._monitor.ended else None

    def acquire(self, disk: Path, wait: Wait) -> bool:
        """Lease GPUs until they pass their check, and start to monitor them. `disk` is checked for free space.

        Return False if the payload was cancelled meanwhile. Raise MachineError if this machine cannot serve it.
        """
        self._emit(MachineIdentified(records.identify_machine([])))
        while self._wait_for_lease(wait):
            if not self.gpus:
                if self._lease.inventory.has_only_slurm_gpus and self._lease.wants_gpus:
                    self._annotate("warning", "Slurm's GPUs cannot be found here, so they are not checked or watched")
                return True
            self._emit(MachineIdentified(records.identify_machine(self.gpus)))
            inherited = shared_health.wait_for_checks(self.share_record, wait) if self.share_record else {}
            if inherited is None or not self._check_health(disk, wait, inherited):
                return False
            if not self._release_faulty():
                if self.share_record:
                    shared_health.publish_checks(self.share_record, self._checkups, inherited)
                self._start_monitor()
                return True
        return False

    def _start_monitor(self) -> None:
        from stoker.gpu.health.monitor import GpuMonitor, JobWatch
        from stoker.supervisor.foreign_processes import ForeignProcessWatch
        from stoker.supervisor.own_gpu_memory import OwnGpuMemory

        self.publish()
        watch = JobWatch(
            ForeignProcessWatch(self._holder, self.gpus, self._share),
            OwnGpuMemory(self._holder, is_shared=bool(self.share_record)),
            self._catches_peaks,
        )
        self._monitor = GpuMonitor(self.gpus, self._health, self._checkups, watch)

    def _wait_for_lease(self, wait: Wait) -> bool:
        last_reported = None
        is_wanted = wait(0, None)
        while is_wanted and (obstacle := self._try_lease()):
            if obstacle != last_reported:
                self._emit(Waiting(obstacle.reason, obstacle.detail))
                last_reported = obstacle
            preload_gpu_modules(self._lease.inventory.gpus)
            is_wanted = wait(_LEASE_POLL, self._lease.wake_up_fd)
        return is_wanted

    def _was_cleaned_up(self, token: str) -> bool:
        """Return whether a dead holder has been cleaned up after, and if not, note it for `_try_lease`.

        The lease asks this while it has the machine's lease table locked, where a hung Docker would block every job.
        """
        if token not in self._cleaned_up_holders:
            self._dead_holders.setdefault(token, 0)
        return token in self._cleaned_up_holders

    def _try_lease(self) -> LeaseWait | None:
        """Try to take the GPUs, cleaning up after any dead holders in the way. Return what is still waited for."""
        obstacle = self._lease.poll()
        if self.share_record:
            self.publish()  # so that the others on its GPUs know whose its processes are
        cleaned_up_some = False
        for token, due in list(self._dead_holders.items()):
            if time.monotonic() >= due:
                self._dead_holders[token] = time.monotonic() + _CLEAN_UP_RETRY
                if clean_up_dead_holder(token):
                    self._cleaned_up_holders.add(token)
                    del self._dead_holders[token]
                    cleaned_up_some = True
        if obstacle and cleaned_up_some:
            return self._try_lease()
        return obstacle

    def _check_health(self, disk: Path, wait: Wait, inherited: dict[str, FullCheck]) -> bool:
        """Check the leased GPUs. Return False if the payload was cancelled meanwhile."""
        from stoker.gpu.health.check import HealthCheck

        in_use = {gpu: check.is_proven for gpu, check in inherited.items()}
        with closing(HealthCheck(self.gpus, self._health, disk, self._share, in_use=in_use)) as check:
            while (checkups := check.poll()) is None:
                if not wait(max(0, check.deadline - time.monotonic()), check.fileno()):
                    return False
        self._checkups = [_mask_credentials(checkup) for checkup in checkups]
        self._emit(HealthChecked(tuple(self._checkups)))
        return True

    def _release_faulty(self) -> bool:
        """If any GPU failed its check, give the GPUs back in order to lease others, and return True."""
        findings = {gpu: checkup.findings for gpu, checkup in zip(self.gpus, self._checkups, strict=True)}
        for checkup in self._checkups:
            for finding in checkup.findings:
                if finding.level == "fault" and finding.of_machine:
                    raise MachineError(f"this machine failed its check: {finding.message}", finding.advice)
        for gpu in self.gpus:
            for finding in findings[gpu]:
                if finding.level == "warning":
                    self._annotate("warning", f"{gpu.id}: {finding.message}")
        faulty_boards = []
        for gpu in self.gpus:
            if faults := [finding for finding in findings[gpu] if finding.level == "fault"]:
                messages = "; ".join(fault.message for fault in faults)
                self._annotate("warning", f"{gpu.id} failed its check: {messages}")
                self._report_to_quarantine(gpu, faults)
                faulty_boards.append(gpu.board)
                if self.share_record and not all(fault.transient for fault in faults):
                    shared_health.tell_of_failed_check(self.share_record, gpu.id, messages)
        if self.share_record:  # another job may have found a fault while this one waited for that job's check
            self._record.new_notes()  # they are dropped, since the quarantine says whether the fault stands
            barred = quarantine.active_records()
            faulty_boards += (gpu.board for gpu in self.gpus if gpu.board in barred)
        if faulty_boards:
            self._lease.exchange(faulty_boards)
        return bool(faulty_boards)

    def _annotate(self, level: Level, message: str) -> None:
        for event in annotation_events(level, message):
            self._emit(event)

    def _report_to_quarantine(self, gpu: Gpu, evidence: Sequence[HealthFinding | GpuIncident]) -> None:
        outcome = quarantine.auto_quarantine(gpu, evidence, self._lease.inventory.gpus, self._name)
        # A pod's own record ends with it, so there the engine says what is quarantined.
        if outcome.message and outcome.action != "already" and not pod.is_in_pod():
            self._annotate("warning", outcome.message)

    def read_monitor(self) -> None:
        assert self._monitor
        self._report_readings(self._monitor.read())

    def stop_monitor(self) -> None:
        """Take the GPUs' last reading now, for a payload that must learn of a fault before it ends."""
        if monitor := self._monitor:
            self._monitor = None
            self._report_readings(monitor.finish())
        self.report_foreign_processes()

    def rename_holder(self, name: str, repository: str) -> None:
        self._name = name[:MAX_HOLDER_NAME]
        self._holder = replace(self._holder, job=self._name, repository=repository)
        self._lease.rename_holder(self._holder)

    def publish(self) -> None:
        """Let other jobs find this one, to tell it of its processes on their GPUs. A second call does nothing."""
        self._record.publish()

    def report_foreign_processes(self) -> None:
        """Warn of others' processes that were seen on this job's GPUs, and of its own that were seen on others'.

        This also passes on the faults that another job has found on a GPU that they share.
        """
        for note in self._record.new_notes():
            if not isinstance(note, GpuIncident):
                self._annotate("warning", note.describe(self.token))
            elif self.share_record and note.gpu in self.share_record.sharer.gpus:
                self._emit(GpuTelemetry((note,)))
                self._annotate("warning", one_line(note.describe())[:1000])

    def _report_readings(self, readings: list[GpuSample | GpuIncident]) -> None:
        if record := self.share_record:
            readings = [shared_health.without_blame(record, reading) for reading in readings]
        if readings:
            self._emit(GpuTelemetry(tuple(readings)))
        for gpu in self.gpus:
            incidents = [reading for reading in readings if isinstance(reading, GpuIncident) and reading.gpu == gpu.id]
            for incident in incidents:
                self._annotate("notice" if incident.cause == "notice" else "warning", incident.describe())
            if incidents:
                self._report_to_quarantine(gpu, incidents)

    def close_in_child(self) -> None:
        """Close the lease's locks in a forked child, so that they die with the supervisor."""
        self._lease.close_locks()
        self._record.close()

    def clean_up(self, kill_processes: Callable[[], reaping.KillResult], scope_folder: Path) -> bool:
        """End all that the payload started. Return True if Docker and Podman hold nothing of it any more."""
        self._is_clean = False
        last_readings = self._monitor.finish() if self._monitor else []  # first, since it too is a child process
        self._monitor = None
        processes = kill_processes()
        containers = cleanup.remove_containers(self.token, reaping.end_limited, scope_folder)
        self._report_readings(last_readings)
        self.report_foreign_processes()
        if killed := processes.found - processes.survivors:
            self._emit(Log(0, f"Ended {plural(len(killed), 'process')} that the job left\n".encode()))
        if containers.removed:
            self._emit(Log(0, f"Removed {plural(containers.removed, 'container')} that the job left\n".encode()))
        if processes.survivors:
            names = ", ".join(f"{pid} ({process_name(pid)})" for pid in sorted(processes.survivors))
            self._annotate("error", f"These processes of the job could not be ended: {names}")
        for problem in containers.left:
            self._annotate("error", problem)
        self._is_clean = not processes.survivors and not containers.may_run
        if self._checkups and not self._share and not self._has_neighbours():
            self._check_memory_is_back()
        return not containers.left

    def _has_neighbours(self) -> bool:
        return bool(self.share_record and self.share_record.find_neighbours())

    def _check_memory_is_back(self) -> None:
        from stoker.gpu.health.after_job import check_after_job

        findings = check_after_job(self.gpus, self._health, self._checkups)
        for finding in () if self._has_neighbours() else findings:  # one may have come meanwhile
            self._annotate("warning", "; ".join(filter(None, [finding.message, finding.advice])))

    def release_gpus_early(self, disk: Path) -> bool:
        """After `clean_up`, pass the GPUs on while the payload's files still exist. Return whether that was done.

        It is not, if the next job could fail its check for want of the space that those files take.
        """
        if not self.gpus or self._is_exclusive:
            return False
        from stoker.gpu.health.passive import check_disk

        if any(check_disk(disk, self._health)):
            return False
        self._lease.release_gpus(self._is_clean)
        return True

    def release(self) -> None:
        self._record.withdraw()
        self._lease.release(self._is_clean)
