"""Chooses the CPUs of a job that has a limit on them. No I/O."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Cpu(NamedTuple):
    """A logical CPU, which is one thread of a core."""

    number: int
    core: int
    """The lowest number among the threads of its core."""
    node: int
    """Its NUMA node."""


def choose_cpus(count: int, cpus: Sequence[Cpu], jobs_on: Counter[int], gpu_nodes: Sequence[int]) -> list[int]:
    """Return the numbers of `count` of the `cpus`.

    `jobs_on` counts the jobs that already have each CPU, and `gpu_nodes` has the NUMA node of each of the job's GPUs.
    In order of importance, a CPU should be free, near a GPU, and in a core that is wholly free. Nodes with GPUs give
    cores in proportion to their GPUs. Other nodes are used up one at a time, the emptiest first.
    """
    gpus_on = Counter(gpu_nodes)
    shared_cores = {cpu.core for cpu in cpus if jobs_on[cpu.number]}
    free_on = Counter(cpu.node for cpu in cpus if not jobs_on[cpu.number])

    def rank(cpu: Cpu) -> tuple[int, bool, bool]:
        return jobs_on[cpu.number], not gpus_on[cpu.node], cpu.core in shared_cores

    cores_by_group: dict[tuple[object, ...], dict[int, int]] = {}
    turns = {}
    for cpu in sorted(cpus):
        cores = cores_by_group.setdefault((*rank(cpu), cpu.node), {})
        position = cores.setdefault(cpu.core, len(cores))
        turns[cpu] = position / gpus_on[cpu.node] if gpus_on[cpu.node] else -free_on[cpu.node]
    ordered = sorted(cpus, key=lambda cpu: (rank(cpu), turns[cpu], cpu.node, cpu.core, cpu.number))
    return sorted(cpu.number for cpu in ordered[:count])
