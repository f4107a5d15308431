"""Drains a node in Slurm itself, so that other people's jobs avoid its bad GPU too."""

from stoker.errors import MachineError
from stoker.pools.slurm import commands
from stoker.pools.slurm.commands import SlurmNode
from stoker.wording import one_line

_DRAIN_MARK = "Stoker: "


def drain(node: str, reason: str, peers: list[SlurmNode]) -> None:
    """Drain a node in Slurm. Refuse to drain more than half of a partition, since so many faults have one cause."""
    drained = {peer.name for peer in peers if peer.reason.startswith(_DRAIN_MARK)}
    if len(drained | {node}) > len({peer.name for peer in peers}) / 2:
        raise MachineError("that would take more than half of its partition")
    marked = _DRAIN_MARK + one_line(reason).replace('"', "'")[:200]
    commands.call("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={marked}")
