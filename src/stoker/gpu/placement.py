"""Which GPUs a request gets. Pure."""

from collections import defaultdict
from collections.abc import Callable, Sequence, Set

from msgspec import Struct, field

from stoker.config.labels import Need
from stoker.gpu.model import Gpu

# From the widest grouping to the tightest.
_GROUPINGS: tuple[Callable[[Gpu], object], ...] = (
    lambda gpu: (gpu.vendor, gpu.arch, gpu.model),
    lambda gpu: gpu.island or gpu.numa,
    lambda gpu: gpu.numa,
    lambda gpu: gpu.board,
)


class GpuRequest(Struct, frozen=True):
    need: Need
    exclusive: bool = False
    """Waits for, and holds, every GPU of the machine."""
    share: bool = False
    """Takes GPUs that processes outside Stoker are using."""
    gpus: tuple[str, ...] = field(default=(), name="cards")
    """If given, only the GPUs with these ids will do."""
    avoid: tuple[str, ...] = ()
    """Boards that will not do."""
    quarantined_too: bool = False
    priority: int = 0
    """Higher ones are served first, and equal ones in order of arrival."""

    def accepts(self, gpu: Gpu) -> bool:
        return gpu.fits(self.need) and gpu.board not in self.avoid and (not self.gpus or gpu.id in self.gpus)


def closest(gpus: Sequence[Gpu], count: int, level: int = 0) -> list[Gpu]:
    """`count` well-connected GPUs, from the smallest group that has them, so that large groups stay whole."""
    if level == len(_GROUPINGS) or count >= len(gpus):
        return list(gpus[:count])
    groups: dict[object, list[Gpu]] = defaultdict(list)
    for gpu in gpus:
        groups[_GROUPINGS[level](gpu)].append(gpu)
    if enough := [group for group in groups.values() if len(group) >= count]:
        return closest(min(enough, key=len), count, level + 1)
    largest = max(groups.values(), key=len)
    return largest + closest([gpu for gpu in gpus if gpu not in largest], count - len(largest), level)


def groups(gpus: Sequence[Gpu], size: int) -> list[tuple[str, ...]]:
    """The ids, in groups that cover all GPUs. A last one that is short is filled up with GPUs of the others."""
    found, waiting = [], list(gpus) if len(gpus) >= size else []
    while waiting:
        group = closest(waiting, size)
        group += closest([gpu for gpu in gpus if gpu not in group], size - len(group)) if len(group) < size else []
        found.append(tuple(gpu.id for gpu in gpus if gpu in group))
        waiting = [gpu for gpu in waiting if gpu not in group]
    return sorted(found)


def _wants(request: GpuRequest, gpus: Sequence[Gpu], busy: set[str], barred: Set[str]) -> tuple[list[Gpu], int]:
    """The GPUs that would do, and how many of them are needed."""
    fitting = [gpu for gpu in gpus if request.accepts(gpu) and (request.quarantined_too or gpu.board not in barred)]
    if request.need.count is None and not request.gpus:  # a MIG instance would hide the whole GPUs from CUDA
        fitting = [gpu for gpu in fitting if not gpu.is_mig] or fitting
    usable = [gpu for gpu in fitting if request.share or gpu.id not in busy]
    return usable, request.need.count or max(len(usable), 0 if request.need.optional and not fitting else 1)


def place(
    request: GpuRequest,
    earlier: Sequence[GpuRequest],
    gpus: Sequence[Gpu],
    leased: set[str],
    busy: set[str],
    barred: Set[str] = frozenset(),
) -> list[Gpu] | None:
    """The GPUs to take now, or None to wait. `barred` holds the quarantined boards.

    An earlier request that must wait keeps the free GPUs it could use, so small ones cannot starve it. One that
    waits for a process outside Stoker keeps nothing, since that may never end.
    """
    free = {gpu.id for gpu in gpus} - leased
    chosen = None
    for one in (*earlier, request):
        usable, count = _wants(one, gpus, busy, barred)
        open_to_it = [gpu for gpu in usable if gpu.id in free]
        chosen = None
        if len(usable) < count:
            continue
        if len(open_to_it) >= count and (not one.exclusive or len(free) == len(gpus)):
            chosen = closest(open_to_it, count)
        free -= {gpu.id for gpu in (gpus if one.exclusive else open_to_it if chosen is None else chosen)}
    return None if chosen is None else sorted(chosen, key=gpus.index)
