"""Nodes with a quarantined GPU. Slurm cannot be asked to avoid one GPU, so the node goes as a whole."""

import time
from pathlib import Path

from stoker.errors import MachineError
from stoker.gpu.findings import Sample
from stoker.pools.slurm import commands
from stoker.pools.slurm.commands import Node
from stoker.protocol.events import Checked, Finished, JobEvent, Watched
from stoker.wording import one_line

MINUTES = 60
"""Then a job tries the node again. The quarantine itself is the node's, and only there is its end known."""
_OURS = "Stoker: "


def fault_in(event: JobEvent) -> str:
    """What it says of a GPU that is, or is about to be, quarantined."""
    match event:
        case Checked():
            faults = ((one.gpu, found) for one in event.checkups for found in one.findings if found.level == "fault")
            return next((f"{gpu}: {one.message}" for gpu, one in faults if not (one.passing or one.of_machine)), "")
        case Watched():
            return next((one.describe() for one in event.seen if not isinstance(one, Sample) and one.quarantines), "")
        case Finished(machine_fault=True) if " is quarantined (" in event.reason:
            return event.reason.partition(", but ")[2]
    return ""


class Exclusions:
    """A file for each node, which all engines of one store share."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def current(self) -> list[str]:
        since = time.time() - 60 * MINUTES
        return sorted(path.name for path in self._folder.glob("*") if path.stat().st_mtime > since)

    def add(self, node: str, why: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / node).write_text(f"{why}\n", "utf-8")

    def remove(self, node: str) -> None:
        (self._folder / node).unlink(missing_ok=True)


def drain(node: str, why: str, peers: list[Node]) -> None:
    """Never more than half of a partition, since so many faults have a shared cause."""
    drained = {one.name for one in peers if one.reason.startswith(_OURS)}
    if len(drained | {node}) > len({one.name for one in peers}) / 2:
        raise MachineError("that would take more than half of its partition")
    reason = _OURS + one_line(why).replace('"', "'")[:200]
    commands.call("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")
