"""Submits a job with the nodes that it must not have, and those that it would rather not have, excluded."""

from collections.abc import Sequence

from stoker.config.pools import SlurmPoolConfig
from stoker.errors import MachineError
from stoker.pools.slurm import commands, sbatch_flags
from stoker.pools.slurm.commands import ControllerUnavailableError, SlurmNode, SubmitLimitError
from stoker.protocol.spec import Payload


class NodesBarredError(MachineError):
    """The job fits only on nodes that are drained or quarantined in Stoker."""


def submit_with_exclusions(
    flags: Sequence[str], script: str, spec: Payload, entry: SlurmPoolConfig, nodes: Sequence[SlurmNode]
) -> str:
    """Run sbatch, which blocks, and return its output. Slurm refuses the name of a node that it does not have."""
    known = {node.name for node in nodes}
    barred = [name for name in spec.barred_machines if name in known]
    avoided = [name for name in spec.avoid_machines if name in known and name != spec.machine]
    # A later --exclude replaces the user's own.
    own = sbatch_flags.option_value(sbatch_flags.user_flags(spec.runner, entry), "--exclude", "-x")
    for excluded in filter(None, dict.fromkeys([(*barred, *avoided), tuple(barred)])):
        try:
            return commands.call(
                "sbatch", *flags, f"--exclude={','.join(filter(None, [own, *excluded]))}", script=script
            )
        except (ControllerUnavailableError, SubmitLimitError):
            raise
        except MachineError:
            continue
    if not barred:
        return commands.call("sbatch", *flags, script=script)
    commands.call("sbatch", *flags, "--test-only", script=script)
    message = f"it fits only on nodes that are drained or quarantined ({', '.join(barred)})"
    raise NodesBarredError(message, "see 'stoker fleet'")
