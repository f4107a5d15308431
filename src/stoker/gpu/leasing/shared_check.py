"""Decides which of a GPU's jobs runs its full health check, which needs the GPU to be empty. No I/O."""

from collections.abc import Sequence

from stoker.gpu.leasing.states import FullCheck, Sharer


def find_inherited_checks(own: Sharer, neighbours: Sequence[Sharer]) -> dict[str, FullCheck] | None:
    """Return the full checks that others have made of this job's GPUs, or None while one is still being made.

    The job must itself check each GPU that is left out. It came first to those, so the others there wait for it.
    """
    checks = {gpu: check for neighbour in neighbours for gpu, check in neighbour.checks.items() if gpu in own.gpus}
    unchecked = set(own.gpus) - checks.keys()
    earlier = (neighbour for neighbour in neighbours if neighbour.joined_at < own.joined_at)
    return None if any(unchecked.intersection(neighbour.gpus) for neighbour in earlier) else checks
