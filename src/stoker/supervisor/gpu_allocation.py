"""A job's hold on its GPUs: the lease, the check before, the watch meanwhile, and the clean-up after.

A guardian, `stoker exec` and the hook for GitHub's runner all keep their GPUs through this.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from msgspec.structs import replace

from stoker.config.health import Health
from stoker.containers import cleanup
from stoker.errors import MachineError
from stoker.gpu import allocation, identity, quarantine, visibility
from stoker.gpu.findings import Checkup, Finding, Incident, Sample
from stoker.gpu.inventory import Inventory
from stoker.gpu.leases import Holder, Lease
from stoker.gpu.model import Gpu, process_name
from stoker.gpu.placement import GpuRequest
from stoker.masking.inherited import inherited_credentials
from stoker.masking.masker import Masker
from stoker.processes import reaping
from stoker.protocol.events import Annotation, Checked, Identified, JobEvent, Level, Log, Waiting, Watched

if TYPE_CHECKING:
    from stoker.gpu.watch import Watch

Pause: TypeAlias = Callable[[float, int | None], bool]
"""Waits for at most so many seconds, or until a descriptor is readable. Says whether the job is still wanted."""

_LEASE_POLL = 0.1
_CLEARING_PAUSE = 1.0


def clear_dead_holder(token: str, claim_folder: Path | None = None) -> bool:
    """Ends what a job left when its guardian died. Returns whether nothing is left that could hold a GPU."""
    processes_are_gone = reaping.end_marked(token)
    return not cleanup.remove_containers(token, reaping.end_limited, claim_folder).may_run and processes_are_gone


def _without_credentials(checkup: Checkup) -> Checkup:
    """The operator's check command inherits this process's variables, and what it printed is stored."""
    masker = Masker(inherited_credentials())
    return replace(checkup, findings=tuple(replace(one, message=masker.text(one.message)) for one in checkup.findings))


class GpuAllocation:
    def __init__(
        self,
        name: str,
        request: GpuRequest,
        health: Health,
        emit: Callable[[JobEvent], None],
        vet: Callable[[Inventory], None] | None = None,
    ) -> None:
        self.token = os.urandom(16).hex()
        """Marks the job's processes and containers."""
        self._name = name[:200]
        self._share = request.share
        self._health = health
        self._emit = emit
        holder = Holder(self._name, quarantine.user(), os.getpid(), self.token)
        self._lease = Lease(request, holder, self._is_cleared, vet)
        self._dead_holders: dict[str, float] = {}
        """By token: when to try again to clear up after one."""
        self._cleared: set[str] = set()
        self._checkups: list[Checkup] = []
        self._watch: Watch | None = None
        self._clean = True

    @property
    def gpus(self) -> list[Gpu]:
        return self._lease.gpus

    @property
    def variables(self) -> dict[str, str]:
        """Through which a command sees its GPUs."""
        unseen = allocation.unseen_variables("") if self._lease.wants_gpus and not self.gpus else {}
        return unseen or visibility.variables(self.gpus)

    @property
    def watch_fd(self) -> int | None:
        """Call `look` whenever this is readable."""
        return self._watch.fileno() if self._watch and not self._watch.ended else None

    def acquire(self, folder: Path, pause: Pause) -> bool:
        """Until it holds GPUs that showed no fault, and watches them. `folder` is on the disk that the job will use.

        Says whether the job was wanted to the end. Raises MachineError if this machine cannot serve it.
        """
        self._emit(Identified(identity.describe([])))
        while self._await_lease(pause):
            if not self.gpus:
                if self._lease.inventory.is_slurms_word_alone and self._lease.wants_gpus:
                    self._tell("warning", "Slurm's GPUs cannot be found here, so they are not checked or watched")
                return True
            self._emit(Identified(identity.describe(self.gpus)))
            if not self._check(folder, pause):
                break
            if not self._give_up_faulty():
                from stoker.gpu.watch import Watch

                self._watch = Watch(self.gpus, self._health, self._checkups)
                return True
        return False

    def _await_lease(self, pause: Pause) -> bool:
        told, wanted = None, pause(0, None)
        while wanted and (reason := self._attempt_lease()):
            if reason != told:
                self._emit(Waiting(told := reason))
            wanted = pause(_LEASE_POLL, None)
        return wanted

    def _is_cleared(self, token: str) -> bool:
        """The lease asks this while it holds the machine's lease table, where a hung Docker would hold up every job."""
        if token not in self._cleared:
            self._dead_holders.setdefault(token, 0)
        return token in self._cleared

    def _attempt_lease(self) -> str | None:
        """What the job still waits for, once it has cleared up after any dead holders that it came across."""
        reason, cleared_before = self._lease.attempt(), len(self._cleared)
        for token, due in list(self._dead_holders.items()):
            if time.monotonic() >= due:
                self._dead_holders[token] = time.monotonic() + _CLEARING_PAUSE
                if clear_dead_holder(token):
                    self._cleared.add(token)
                    del self._dead_holders[token]
        return self._lease.attempt() if reason and len(self._cleared) > cleared_before else reason

    def _check(self, folder: Path, pause: Pause) -> bool:
        from stoker.gpu.check import Check

        with closing(Check(self.gpus, self._health, folder, self._share)) as check:
            while (checkups := check.poll()) is None:
                if not pause(max(0, check.deadline - time.monotonic()), check.fileno()):
                    return False
        self._checkups = list(map(_without_credentials, checkups))
        self._emit(Checked(tuple(self._checkups)))
        return True

    def _give_up_faulty(self) -> bool:
        """Says whether any GPU was."""
        found = [(gpu, one) for gpu, checkup in zip(self.gpus, self._checkups, strict=True) for one in checkup.findings]
        if shared := next((one for _, one in found if one.level == "fault" and one.of_machine), None):
            raise MachineError(f"this machine failed its check: {shared.message}", shared.advice)
        for gpu, one in found:
            if one.level == "warning":
                self._tell("warning", f"{gpu.id}: {one.message}")
        faulty = {gpu: None for gpu, one in found if one.level == "fault"}
        for gpu in faulty:
            faults = [one for other, one in found if other is gpu and one.level == "fault"]
            self._tell("warning", f"{gpu.id} failed its check: {'; '.join(one.message for one in faults)}")
            self._report(gpu, faults)
        if faulty:
            self._lease.exchange(gpu.board for gpu in faulty)
        return bool(faulty)

    def _tell(self, level: Level, message: str) -> None:
        self._emit(Log(0, f"##[{level}]{' '.join(message.split())}\n".encode(errors="replace")))
        self._emit(Annotation(0, level, message))

    def _report(self, gpu: Gpu, seen: Sequence[Finding | Incident]) -> None:
        outcome = quarantine.report(gpu, seen, self._lease.inventory.gpus, self._name)
        if outcome.message and outcome.action != "already":
            self._tell("warning", outcome.message)

    def look(self) -> None:
        assert self._watch
        self._note(self._watch.read())

    def _note(self, seen: list[Sample | Incident]) -> None:
        if seen:
            self._emit(Watched(tuple(seen)))
        for gpu in self.gpus:
            incidents = [one for one in seen if isinstance(one, Incident) and one.gpu == gpu.id]
            for one in incidents:
                self._tell("notice" if one.cause == "notice" else "warning", one.describe())
            if incidents:
                self._report(gpu, incidents)

    def disown(self) -> None:
        """In a forked child."""
        self._lease.disown()

    def clear_up(self, end_processes: Callable[[], tuple[set[int], set[int]]], claim_folder: Path) -> bool:
        """Ends all that the job started. Says whether the engines hold nothing of it any more.

        `end_processes` gives those that it found, and those that would not die.
        """
        self._clean = False
        seen = self._watch.finish() if self._watch else []  # first, since it is a child of this process too
        self._watch = None
        found, left = end_processes()
        cleared = cleanup.remove_containers(self.token, reaping.end_limited, claim_folder)
        self._note(seen)
        for count, verb, noun in ((len(found - left), "Ended", "process"), (cleared.removed, "Removed", "container")):
            if count:
                plural = ("es" if noun == "process" else "s") * (count > 1)
                self._emit(Log(0, f"{verb} {count} {noun}{plural} that the job left\n".encode()))
        if left:
            names = ", ".join(f"{pid} ({process_name(pid)})" for pid in sorted(left))
            self._tell("error", f"These processes of the job could not be ended: {names}")
        for sentence in cleared.left:
            self._tell("error", sentence)
        self._clean = not left and not cleared.may_run
        if self._checkups and not self._share:
            from stoker.gpu.aftermath import aftermath

            for finding in aftermath(self.gpus, self._health, self._checkups):
                self._tell("warning", "; ".join(filter(None, [finding.message, finding.advice])))
        return not cleared.left

    def release(self) -> None:
        self._lease.release(self._clean)
