"""The physical GPUs that get no jobs, and why. The record is an append-only ledger, so a crash loses nothing."""

import getpass
import heapq
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import platformdirs
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from stoker.errors import MachineError
from stoker.gpu.health.records import GpuIncident, HealthFinding
from stoker.gpu.locks import LockFile, shared_folder
from stoker.gpu.model import Gpu, host_name, sysroot

_LEDGER = "ledger.jsonl"


class Evidence(Struct, frozen=True):
    """One reason for a quarantine."""

    check: str
    message: str
    advice: str = ""


class QuarantineRecord(Struct, frozen=True, tag="quarantined"):
    """The ledger entry that quarantines a physical GPU."""

    gpu: Gpu = field(name="card")
    at: Annotated[float, Meta(ge=0, le=2**35)]
    host: str
    boot: str
    user: str
    evidence: tuple[Evidence, ...]
    automatic: bool
    job: str = ""

    @property
    def reason(self) -> str:
        return "; ".join(item.message for item in self.evidence)


class ReleaseRecord(Struct, frozen=True, tag="released"):
    """The ledger entry that ends a quarantine."""

    board: str
    at: float
    boot: str
    user: str
    counters: dict[str, int]
    """Errors that were known then do not count against the physical GPU again."""


class AutoQuarantineResult(Struct, frozen=True):
    """What auto-quarantine did about a GPU's faults, with a message for the user."""

    action: Literal["quarantined", "already", "breaker", "none"]
    message: str = ""


_decoder = msgspec.json.Decoder(QuarantineRecord | ReleaseRecord)


def machine_folder() -> Path:
    return sysroot() / "var/lib/stoker/quarantine"


def _user_folder() -> Path:
    return Path(platformdirs.user_state_dir("stoker"))


def sharing_advice() -> str:
    """Return how to make quarantine apply to all users of the machine, or "" if it already does."""
    folder = machine_folder()
    nearest = next(path for path in (folder / _LEDGER, folder, *folder.parents) if os.path.exists(path))
    if os.access(nearest, os.W_OK):
        return ""
    if nearest.name == _LEDGER:
        return f"as root, run: chmod 666 {nearest}"
    return f"as root, run: install -d -m 1777 {folder}"


def _boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


@cache
def current_user() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return f"uid {os.getuid()}"


def _read_ledger(folder: Path) -> Iterator[QuarantineRecord | ReleaseRecord]:
    if os.path.isfile(folder / _LEDGER):
        with suppress(OSError):
            for line in (folder / _LEDGER).read_bytes().splitlines():
                with suppress(msgspec.DecodeError, UnicodeDecodeError):  # a write that a crash cut short
                    yield _decoder.decode(line)


def _latest_entries() -> dict[str, QuarantineRecord | ReleaseRecord]:
    """Return the newest entry for each board id, from the user's ledger and the machine's."""
    entries = heapq.merge(_read_ledger(_user_folder()), _read_ledger(machine_folder()), key=lambda entry: entry.at)
    return {entry.board if isinstance(entry, ReleaseRecord) else entry.gpu.board: entry for entry in entries}


def active_records() -> dict[str, QuarantineRecord]:
    """Return the quarantines in force, by board id. Some may be of other hosts that share this home folder."""
    return {board: entry for board, entry in _latest_entries().items() if isinstance(entry, QuarantineRecord)}


def records_for_machine(machine: Sequence[Gpu]) -> list[QuarantineRecord]:
    """Return the quarantines of GPUs that are on this machine, or were: one that fell off the bus is not found."""
    boards, host = {gpu.board for gpu in machine}, host_name()
    return [entry for board, entry in active_records().items() if board in boards or entry.host == host]


def known_gpus(machine: Sequence[Gpu]) -> list[Gpu]:
    """Return the machine's GPUs, and then the quarantined ones that are gone, whose ids may have been reused."""
    local = {(gpu.id, gpu.board) for gpu in machine}
    return [
        *machine,
        *(record.gpu for record in records_for_machine(machine) if (record.gpu.id, record.gpu.board) not in local),
    ]


def accepted_counters() -> dict[str, dict[str, int]]:
    """Return the error counts at each release since the last boot, by board id. A reboot resets the counters."""
    released = (entry for entry in _latest_entries().values() if isinstance(entry, ReleaseRecord))
    return {entry.board: entry.counters for entry in released if entry.boot == _boot_id()}


@contextmanager
def _lock_ledger() -> Iterator[LockFile]:
    """Open and lock the machine's ledger, or the user's own if the machine's is not writable."""
    try:
        if sharing_advice():
            _user_folder().mkdir(parents=True, exist_ok=True)
            ledger = LockFile(_user_folder() / _LEDGER, 0o644)
        else:
            ledger = LockFile(shared_folder(machine_folder()) / _LEDGER)
        with ledger:
            ledger.take(wait=True)
            yield ledger
    except OSError as error:
        raise MachineError(f"cannot record a quarantine: {error.strerror}", "run 'stoker doctor'") from None


def _new_record(gpu: Gpu, evidence: Sequence[Evidence], automatic: bool, job: str = "") -> QuarantineRecord:
    gpu = replace(gpu, processes=())
    return QuarantineRecord(gpu, time.time(), host_name(), _boot_id(), current_user(), tuple(evidence), automatic, job)


def add(gpu: Gpu, reason: str) -> bool:
    """Quarantine a GPU by hand, regardless of the breaker. Return False if it was already quarantined."""
    with _lock_ledger() as ledger:
        earlier = active_records().get(gpu.board)
        evidence = [item for item in earlier.evidence if item.check != "operator"] if earlier else []
        ledger.append(_new_record(gpu, [*evidence, Evidence("operator", reason)], automatic=False))
    return earlier is None


def release(gpu: Gpu) -> None:
    """End a GPU's quarantine, and accept the errors that it has counted so far."""
    from stoker.gpu.probe import run_in_probe
    from stoker.gpu.vendors.sensor_factory import open_sensor

    counters = run_in_probe(dict[str, int], lambda: open_sensor(gpu).counters(), 10) or {}
    with _lock_ledger() as ledger:
        ledger.append(ReleaseRecord(gpu.board, time.time(), _boot_id(), current_user(), counters))


def release_if_quarantined(gpu: Gpu, known: Sequence[Gpu]) -> list[str]:
    """Release a GPU. Return the ids of all partitions of its physical GPU, or none if it was not quarantined."""
    if gpu.board not in active_records():
        return []
    release(gpu)
    return [other.id for other in known if other.board == gpu.board]


def release_older_than(moment: float) -> None:
    """End the quarantines that this host began before `moment`."""
    for record in records_for_machine([]):
        if record.at < moment:
            release(record.gpu)


def breaker_reason(machine: Sequence[Gpu]) -> str:
    """Return why auto-quarantine has stopped, or "" if it has not.

    It stops at half of the physical GPUs, but allows at least one.
    """
    present, boot = {gpu.board for gpu in machine}, _boot_id()
    local = {board: record for board, record in active_records().items() if board in present or record.boot == boot}
    automatic_count = sum(record.automatic for record in local.values())
    total = len(present | local.keys())
    if automatic_count < max(1, total // 2):
        return ""
    return f"{automatic_count} of {total} physical GPUs are already quarantined for faults"


def _collect_evidence(problems: Sequence[HealthFinding | GpuIncident]) -> Iterator[Evidence]:
    """Yield the problems that show a defect of the GPU itself."""
    for problem in problems:
        if isinstance(problem, GpuIncident):
            if problem.quarantines:
                yield Evidence(problem.code, problem.summary)
        elif problem.level == "fault" and not problem.of_machine and not problem.transient:
            yield Evidence(problem.check, problem.message, problem.advice)


def auto_quarantine(
    gpu: Gpu, problems: Sequence[HealthFinding | GpuIncident], machine: Sequence[Gpu], job: str = ""
) -> AutoQuarantineResult:
    """Quarantine the physical GPU if the `problems` call for it. `machine` is all the GPUs of this machine."""
    if not (evidence := list(dict.fromkeys(_collect_evidence(problems)))[:10]):
        return AutoQuarantineResult("none")
    try:
        with _lock_ledger() as ledger:
            if gpu.board in active_records():
                return AutoQuarantineResult("already", f"{gpu.id} is already quarantined")
            if cause := breaker_reason([*machine, gpu]):
                message = f"{gpu.id} is not quarantined: {cause}, so the cause may be shared; run 'stoker doctor'"
                return AutoQuarantineResult("breaker", message)
            ledger.append(_new_record(gpu, evidence, automatic=True, job=job))
    except MachineError as error:
        return AutoQuarantineResult("none", f"{gpu.id} is not quarantined: {error}")
    scope = " for this user only ('stoker doctor' says how to share that)" if sharing_advice() else ""
    return AutoQuarantineResult(
        "quarantined", f"{gpu.id} is quarantined{scope}; 'stoker quarantine release {gpu.id}' returns it"
    )
