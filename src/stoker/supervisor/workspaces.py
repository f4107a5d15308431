"""The numbered workspace folders of a machine. Each is empty when a payload gets it, and is removed afterwards."""

import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stoker.config.settings import RunnerConfig
from stoker.containers import cleanup
from stoker.gpu.locks import LockFile
from stoker.processes import reaping
from stoker.protocol.events import Annotation, JobEvent
from stoker.supervisor import job_records
from stoker.supervisor.gpu_allocation import GpuAllocation
from stoker.supervisor.limits.resources import ResourceShare
from stoker.supervisor.sandboxing.sandbox import Sandbox
from stoker.worker.workspace import CONTAINERS, JobFolders


class Slot:
    """A numbered folder that one payload holds at a time. Its lock file records the payload's token.

    Numbers are reused for the sake of jobs without a sandbox, which see this path. A cached virtual environment is
    only good where it was made.
    """

    def __init__(self, lock: LockFile) -> None:
        self.lock = lock
        self.root = lock.path.with_suffix("")
        self._scope_folder = self.root / CONTAINERS

    @classmethod
    def take(cls, work: Path, token: str) -> "Slot":
        """Lock the free slot with the lowest number."""
        work.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            slot = cls(LockFile(work / f"{number}.lock", 0o600))
            if slot.lock.take() and slot.recover():
                break
            slot.lock.close()
        slot.lock.write(token)
        return slot

    def recover(self) -> bool:
        """Clean up after a payload whose supervisor died. Return True if the slot can be used."""
        if token := self.lock.read(str):
            reaping.end_marked(token)
            job_records.remove(token)
            if cleanup.remove_containers(token, reaping.end_limited, self._scope_folder).left:
                return False
        if token or os.path.lexists(self.root):
            self.empty()
        return not os.path.lexists(self.root)

    def empty(self, forget_token: bool = True) -> Path | None:
        """Remove the folder. If some files cannot be removed, move them aside and return where they are.

        If the token stays, the next taker tries again to remove the payload's containers.
        """
        leftovers = None
        if not cleanup.remove_folder(self.root, self._scope_folder):
            leftovers = self.root.with_name(f"leftover-{os.urandom(4).hex()}")
            try:
                self.root.rename(leftovers)
            except OSError:
                leftovers = self.root
        if forget_token:
            self.lock.write(None)
        return leftovers


def recover_abandoned(work: Path) -> None:
    """Clean up every slot under `work` whose supervisor has died."""
    for path in work.glob("*.lock"):
        with suppress(OSError), LockFile(path, 0o600) as lock:
            if lock.read(str) and lock.take():
                Slot(lock).recover()


class SlotWorkspace:
    """The workspace of a payload that the supervisor forks itself, so that all its processes are descendants."""

    def __init__(
        self,
        work: Path,
        repository: str,
        entry: RunnerConfig,
        emit: Callable[[JobEvent], None],
        may_sudo: bool,
        always_cgroup: bool = False,
    ) -> None:
        """Joining a cgroup takes milliseconds. So unless `always_cgroup` is set, only a payload with GPUs gets one."""
        work.mkdir(parents=True, exist_ok=True)
        self.disk = work
        self.variables: dict[str, str] = {}
        """Defaults for the payload's environment, which tell it what it has been given besides GPUs."""
        self.sandbox: Sandbox | None = None
        """The payload sets this if it starts one."""
        self.keep_for_run: int | None = None
        """The payload sets this to its run's id if the workspace is to be kept."""
        self._repository = repository
        self._entry = entry
        self._emit = emit
        self._may_sudo = may_sudo
        self._always_cgroup = always_cgroup

    @property
    def scope_folder(self) -> Path:
        return self.folders.containers

    def open(self, allocation: GpuAllocation) -> None:
        self._token = allocation.token
        self._slot = Slot.take(self.disk, self._token)
        self.folders = JobFolders(self._slot.root, self._repository, self.disk.parent)
        self.share = ResourceShare(self._entry, allocation.gpus, self._token, self._emit)
        self.variables |= self.share.port.variables
        self._cgroup = reaping.make_cgroup(self._token) if allocation.gpus or self._always_cgroup else None

    def enter_in_child(self) -> None:
        """Mark the forked child, and all that it will start, as the payload's, and apply the payload's limits."""
        self._slot.lock.close()
        reaping.mark_self(self._token, self._cgroup)
        self.share.enter_in_child(self.scope_folder)

    def kill_processes(self) -> reaping.KillResult:
        if not self.sandbox:
            return reaping.end_descendants(sudo=self._may_sudo)
        if (left := self.sandbox.leftovers()) is None:
            return reaping.KillResult(set(), set())
        result = reaping.end_descendants(sudo=self._may_sudo)
        # The first process cannot end before the others have, so it is named only if it is alone.
        return reaping.KillResult(result.found & left, result.survivors - {self.sandbox.pid} or result.survivors)

    def _keep(self, run_id: int) -> None:
        from stoker.supervisor import kept_workspaces

        try:
            kept = kept_workspaces.keep(self.disk, self.folders, run_id)
        except OSError as error:
            self._emit(Annotation(0, "warning", f"The workspace could not be kept: {error.strerror}"))
        else:
            self._emit(Annotation(0, "notice", f"The workspace is kept on {os.uname().nodename}, in {kept}"))

    def make_way(self) -> bool:
        """Only a sandbox hides the slot's number. Without one, the next job should get this slot, for its caches."""
        self.share.release_cpus()
        return self.sandbox is not None

    def close(self, containers_are_gone: bool) -> None:
        if self.keep_for_run is not None:
            self._keep(self.keep_for_run)
        if leftovers := self._slot.empty(forget_token=containers_are_gone):
            message = f"Some of the job's files could not be removed; they are in {leftovers}"
            self._emit(Annotation(0, "warning", message))
        if self.sandbox:  # only now, so that the kernel takes it down while the files are removed
            self.sandbox.close()
        self.share.release()
        reaping.remove_cgroup(self._cgroup)
        self._slot.lock.close()
