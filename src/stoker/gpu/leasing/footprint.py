"""What a job needs of a GPU and of the machine, as measured when it ran before. No I/O."""

from collections.abc import Sequence

from msgspec import Struct

LAST_STEP = 2**31 - 1
"""A number that no step reaches."""
_MARGIN_FACTOR = 1.25
_MARGIN_BYTES = 512 * 2**20
"""Samples miss short peaks, and a job's next commit may need a little more."""


class Footprint(Struct, frozen=True):
    """The measurements of one execution of a job, or the largest of several."""

    gpu_memory: int = 0
    """The peak of the job's own processes, in bytes, on the GPU where it was highest."""
    first_step: int = 0
    last_step: int = 0
    """The numbers of the first and the last step that used a GPU."""
    seconds_before: float = 0
    seconds_using: float = 0
    """The time until the first of those steps, and from there to the end of the last."""
    seconds: float = 0
    """The time of the whole job, without its wait for GPU memory."""
    utilisation: float = 0
    """The share of the job's time in which a kernel ran. Only an execution that had its GPUs alone can tell."""
    cores: float = 0
    """How many cores the job kept busy, on average."""
    memory: int = 0
    """The peak of the machine's own memory, in bytes."""

    def reservation(self, capacity: int) -> int:
        """Return how many bytes to reserve on a GPU that has `capacity` bytes."""
        if not self.gpu_memory:
            return 0
        return min(capacity, int(_MARGIN_FACTOR * self.gpu_memory) + _MARGIN_BYTES)

    def uses_gpu_in(self, step: int) -> bool:
        return self.gpu_memory > 0 and self.first_step <= step <= self.last_step


def combine(footprints: Sequence[Footprint], with_same_steps: Sequence[Footprint], utilisation: float) -> Footprint:
    """Return a footprint that covers all of these executions.

    Only those that passed `with_same_steps` as the job has now can say which of them use the GPU. If there are none,
    every step may.
    """
    seconds = max(footprint.seconds for footprint in footprints)
    using = [footprint for footprint in with_same_steps if footprint.gpu_memory]
    return Footprint(
        gpu_memory=max(footprint.gpu_memory for footprint in footprints),
        first_step=min((footprint.first_step for footprint in using), default=0),
        last_step=max((footprint.last_step for footprint in using), default=LAST_STEP),
        seconds_before=min((footprint.seconds_before for footprint in using), default=0),
        seconds_using=max((footprint.seconds_using for footprint in using), default=seconds),
        seconds=seconds,
        utilisation=utilisation,
        cores=max(footprint.cores for footprint in footprints),
        memory=max(footprint.memory for footprint in footprints),
    )
