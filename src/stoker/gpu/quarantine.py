"""The boards that get no jobs, and why. The record is a ledger that is only added to, so a crash loses nothing."""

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
from stoker.gpu.findings import Finding, Incident
from stoker.gpu.locks import LockFile, shared_folder
from stoker.gpu.model import Gpu, sysroot

_LEDGER = "ledger.jsonl"


class Evidence(Struct, frozen=True):
    check: str
    message: str
    advice: str = ""


class Quarantined(Struct, frozen=True, tag="quarantined"):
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
        return "; ".join(one.message for one in self.evidence)


class Released(Struct, frozen=True, tag="released"):
    board: str
    at: float
    boot: str
    user: str
    counters: dict[str, int]
    """Errors that were known then do not count against the board again."""


class Outcome(Struct, frozen=True):
    action: Literal["quarantined", "already", "breaker", "none"]
    message: str = ""


_decoder = msgspec.json.Decoder(Quarantined | Released)


def machine_folder() -> Path:
    return sysroot() / "var/lib/stoker/quarantine"


def _own_folder() -> Path:
    return Path(platformdirs.user_state_dir("stoker"))


def sharing_advice() -> str:
    """What to do, if quarantine is not yet the whole machine's."""
    folder = machine_folder()
    nearest = next(path for path in (folder / _LEDGER, folder, *folder.parents) if os.path.exists(path))
    if os.access(nearest, os.W_OK):
        return ""
    if nearest.name == _LEDGER:
        return f"as root, run: chmod 666 {nearest}"
    return f"as root, run: install -d -m 1777 {folder}"


def _boot() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


@cache
def user() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return f"uid {os.getuid()}"


def _entries(folder: Path) -> Iterator[Quarantined | Released]:
    if os.path.isfile(folder / _LEDGER):
        with suppress(OSError):
            for line in (folder / _LEDGER).read_bytes().splitlines():
                with suppress(msgspec.DecodeError, UnicodeDecodeError):  # a write that a crash cut short
                    yield _decoder.decode(line)


def _latest() -> dict[str, Quarantined | Released]:
    entries = heapq.merge(_entries(_own_folder()), _entries(machine_folder()), key=lambda entry: entry.at)
    return {entry.board if isinstance(entry, Released) else entry.gpu.board: entry for entry in entries}


def current() -> dict[str, Quarantined]:
    """By board. A home folder may be shared between hosts, so some of these can be elsewhere."""
    return {board: entry for board, entry in _latest().items() if isinstance(entry, Quarantined)}


def of_machine(machine: Sequence[Gpu]) -> list[Quarantined]:
    """Those that are here, or were when they were quarantined: a GPU that has fallen off the bus is not found."""
    boards, host = {gpu.board for gpu in machine}, os.uname().nodename
    return [entry for board, entry in current().items() if board in boards or entry.host == host]


def known_gpus(machine: Sequence[Gpu]) -> list[Gpu]:
    """With the quarantined ones that are gone. Those come last, since another GPU may have taken such an id."""
    here = {(gpu.id, gpu.board) for gpu in machine}
    return [*machine, *(one.gpu for one in of_machine(machine) if (one.gpu.id, one.gpu.board) not in here)]


def accepted_counters() -> dict[str, dict[str, int]]:
    """By board. A reboot sets the counters back to zero."""
    released = (entry for entry in _latest().values() if isinstance(entry, Released))
    return {entry.board: entry.counters for entry in released if entry.boot == _boot()}


@contextmanager
def _ledger() -> Iterator[LockFile]:
    try:
        if sharing_advice():
            _own_folder().mkdir(parents=True, exist_ok=True)
            ledger = LockFile(_own_folder() / _LEDGER, 0o644)
        else:
            ledger = LockFile(shared_folder(machine_folder()) / _LEDGER)
        with ledger:
            ledger.take(wait=True)
            yield ledger
    except OSError as error:
        raise MachineError(f"cannot record a quarantine: {error.strerror}", "run 'stoker doctor'") from None


def _entry(gpu: Gpu, evidence: Sequence[Evidence], automatic: bool, job: str = "") -> Quarantined:
    gpu = replace(gpu, processes=())
    return Quarantined(gpu, time.time(), os.uname().nodename, _boot(), user(), tuple(evidence), automatic, job)


def add(gpu: Gpu, reason: str) -> bool:
    """An operator's word, which the breaker does not question. Says whether the board was in use until now."""
    with _ledger() as ledger:
        earlier = current().get(gpu.board)
        evidence = [*(one for one in earlier.evidence if one.check != "operator")] if earlier else []
        ledger.append(_entry(gpu, [*evidence, Evidence("operator", reason)], automatic=False))
    return earlier is None


def release(gpu: Gpu) -> None:
    from stoker.gpu.child import ask
    from stoker.gpu.sensor_factory import open_sensor

    counters = ask(dict[str, int], lambda: open_sensor(gpu).counters(), 10) or {}
    with _ledger() as ledger:
        ledger.append(Released(gpu.board, time.time(), _boot(), user(), counters))


def release_if_quarantined(gpu: Gpu, known: Sequence[Gpu]) -> list[str]:
    """Release a GPU. Return the ids of all partitions of its physical GPU, or none if it was not quarantined."""
    if gpu.board not in current():
        return []
    release(gpu)
    return [other.id for other in known if other.board == gpu.board]


def breaker(machine: Sequence[Gpu]) -> str:
    """Why Stoker may quarantine no more boards by itself: it stops at half of them, or at one."""
    present, boot = {gpu.board for gpu in machine}, _boot()
    here = {board: one for board, one in current().items() if board in present or one.boot == boot}
    taken, boards = sum(one.automatic for one in here.values()), len(present | here.keys())
    return f"{taken} of {boards} boards are already quarantined for faults" if taken >= max(1, boards // 2) else ""


def _evidence(seen: Sequence[Finding | Incident]) -> Iterator[Evidence]:
    for one in seen:
        if isinstance(one, Incident):
            if one.quarantines:
                yield Evidence(one.code, one.summary)
        elif one.level == "fault" and not one.of_machine and not one.passing:
            yield Evidence(one.check, one.message, one.advice)


def report(gpu: Gpu, seen: Sequence[Finding | Incident], machine: Sequence[Gpu], job: str = "") -> Outcome:
    """Quarantines the GPU's board if what was `seen` of it calls for that. `machine` is all the GPUs here."""
    if not (evidence := list(dict.fromkeys(_evidence(seen)))[:10]):
        return Outcome("none")
    try:
        with _ledger() as ledger:
            if gpu.board in current():
                return Outcome("already", f"{gpu.id} is already quarantined")
            if cause := breaker([*machine, gpu]):
                message = f"{gpu.id} is not quarantined: {cause}, so the cause may be shared; run 'stoker doctor'"
                return Outcome("breaker", message)
            ledger.append(_entry(gpu, evidence, automatic=True, job=job))
    except MachineError as error:
        return Outcome("none", f"{gpu.id} is not quarantined: {error}")
    scope = " for this user only ('stoker doctor' says how to share that)" if sharing_advice() else ""
    return Outcome("quarantined", f"{gpu.id} is quarantined{scope}; 'stoker quarantine release {gpu.id}' returns it")
