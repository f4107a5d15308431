"""Nodes with a quarantined GPU. Slurm cannot be asked to avoid one GPU, so the whole node is excluded."""

import time
from pathlib import Path

from stoker.errors import MachineError
from stoker.gpu.health.records import GpuIncident
from stoker.pools.slurm import commands
from stoker.pools.slurm.commands import SlurmNode
from stoker.protocol.events import Finished, GpuTelemetry, HealthChecked, JobEvent
from stoker.wording import one_line

MINUTES = 60
"""After this a job tries the node again, since only the node knows when its quarantine ends."""
_DRAIN_MARK = "Stoker: "


def find_gpu_fault(event: JobEvent) -> str:
    """Return what an event says about a GPU that is, or is about to be, quarantined."""
    match event:
        case HealthChecked():
            for checkup in event.checkups:
                for finding in checkup.findings:
                    if finding.level == "fault" and not finding.transient and not finding.of_machine:
                        return f"{checkup.gpu}: {finding.message}"
        case GpuTelemetry():
            for reading in event.seen:
                if isinstance(reading, GpuIncident) and reading.quarantines:
                    return reading.describe()
        case Finished():
            return "; ".join(event.quarantined)
    return ""


class ExcludedNodes:
    """The nodes that a pool's jobs avoid. Each has a file, so all engines of one store share them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def current(self) -> list[str]:
        since = time.time() - 60 * MINUTES
        return sorted(path.name for path in self._folder.glob("*") if path.stat().st_mtime > since)

    def add(self, node: str, reason: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / node).write_text(f"{reason}\n", "utf-8")

    def remove(self, node: str) -> None:
        (self._folder / node).unlink(missing_ok=True)


def drain(node: str, reason: str, peers: list[SlurmNode]) -> None:
    """Drain a node in Slurm. Refuse to drain more than half of a partition, since so many faults have one cause."""
    drained = {peer.name for peer in peers if peer.reason.startswith(_DRAIN_MARK)}
    if len(drained | {node}) > len({peer.name for peer in peers}) / 2:
        raise MachineError("that would take more than half of its partition")
    marked = _DRAIN_MARK + one_line(reason).replace('"', "'")[:200]
    commands.call("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={marked}")
