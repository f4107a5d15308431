"""Decides which GPUs a request gets. This module does no I/O."""

from collections import defaultdict
from collections.abc import Callable, Sequence, Set

from msgspec import Struct, field
from msgspec.structs import replace

from stoker.config.labels import GpuRequirements
from stoker.gpu.model import Gpu

# From the widest grouping to the tightest.
_GROUPINGS: tuple[Callable[[Gpu], object], ...] = (
    lambda gpu: (gpu.vendor, gpu.arch, gpu.model),
    lambda gpu: gpu.island or gpu.numa,
    lambda gpu: gpu.numa,
    lambda gpu: gpu.board,
)


class GpuRequest(Struct, frozen=True):
    """What a job asks of a machine's GPUs."""

    need: GpuRequirements
    exclusive: bool = False
    """Waits for, and holds, every GPU of the machine."""
    share: bool = False
    """Takes GPUs that processes outside Stoker are using."""
    gpus: tuple[str, ...] = field(default=(), name="cards")
    """If given, only the GPUs with these ids may be used."""
    avoid: tuple[str, ...] = ()
    """The board ids of physical GPUs that must not be used."""
    quarantined_too: bool = False
    priority: int = 0
    """Higher ones are served first, and equal ones in order of arrival."""
    rather_not: tuple[str, ...] = ()
    """The board ids of physical GPUs that are used only if the machine has too few others."""

    def accepts(self, gpu: Gpu) -> bool:
        return gpu.fits(self.need) and gpu.board not in self.avoid and (not self.gpus or gpu.id in self.gpus)


def prefer_other_gpus(request: GpuRequest, gpus: Sequence[Gpu], quarantined: Set[str]) -> GpuRequest:
    """Return the request with the GPUs that it would rather not have ruled out, if enough others fit."""
    strict = replace(request, avoid=(*request.avoid, *request.rather_not))
    others = sum(strict.accepts(gpu) and gpu.board not in quarantined for gpu in gpus)
    return strict if request.need.count and others >= request.need.count else request


def pick_connected(gpus: Sequence[Gpu], count: int, level: int = 0) -> list[Gpu]:
    """Pick `count` well-connected GPUs from the smallest group that has enough, so that large groups stay whole."""
    if level == len(_GROUPINGS) or count >= len(gpus):
        return list(gpus[:count])
    groups: dict[object, list[Gpu]] = defaultdict(list)
    for gpu in gpus:
        groups[_GROUPINGS[level](gpu)].append(gpu)
    if enough := [group for group in groups.values() if len(group) >= count]:
        return pick_connected(min(enough, key=len), count, level + 1)
    largest = max(groups.values(), key=len)
    return largest + pick_connected([gpu for gpu in gpus if gpu not in largest], count - len(largest), level)


def covering_groups(gpus: Sequence[Gpu], size: int) -> list[tuple[str, ...]]:
    """Return groups of `size` GPU ids that cover all GPUs. A short last group is filled with GPUs of the others."""
    if len(gpus) < size:
        return []
    found = []
    remaining = list(gpus)
    while remaining:
        group = pick_connected(remaining, size)
        if len(group) < size:
            group += pick_connected([gpu for gpu in gpus if gpu not in group], size - len(group))
        found.append(tuple(gpu.id for gpu in gpus if gpu in group))
        remaining = [gpu for gpu in remaining if gpu not in group]
    return sorted(found)


def _usable_gpus_and_count(
    request: GpuRequest, gpus: Sequence[Gpu], busy: set[str], quarantined: Set[str]
) -> tuple[list[Gpu], int]:
    """Return the GPUs that the request could use, and how many of them it needs."""
    fitting = [
        gpu for gpu in gpus if request.accepts(gpu) and (request.quarantined_too or gpu.board not in quarantined)
    ]
    if request.need.count is None and not request.gpus:  # a MIG instance would hide the whole GPUs from CUDA
        fitting = [gpu for gpu in fitting if not gpu.is_mig] or fitting
    usable = [gpu for gpu in fitting if request.share or gpu.id not in busy]
    minimum = 0 if request.need.optional and not fitting else 1
    return usable, request.need.count or max(len(usable), minimum)


def choose_gpus(
    request: GpuRequest,
    earlier: Sequence[GpuRequest],
    gpus: Sequence[Gpu],
    leased: set[str],
    busy: set[str],
    quarantined: Set[str] = frozenset(),
) -> list[Gpu] | None:
    """Return the GPUs to take now, or None to wait. `quarantined` holds board ids.

    An earlier request that must wait keeps the free GPUs it could use, so small ones cannot starve it. One that waits
    for a process outside Stoker keeps nothing, since that may never end.
    """
    free = {gpu.id for gpu in gpus} - leased
    chosen = None
    for queued in (*earlier, request):
        usable, count = _usable_gpus_and_count(queued, gpus, busy, quarantined)
        available = [gpu for gpu in usable if gpu.id in free]
        chosen = None
        if len(usable) < count:
            continue
        if len(available) >= count and (not queued.exclusive or len(free) == len(gpus)):
            chosen = pick_connected(available, count)
        if queued.exclusive:
            free.clear()
        else:
            reserved = available if chosen is None else chosen
            free -= {gpu.id for gpu in reserved}
    return None if chosen is None else sorted(chosen, key=gpus.index)
