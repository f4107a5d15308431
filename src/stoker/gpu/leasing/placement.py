"""What a job asks of GPUs, and which of several suit it best. This module does no I/O."""

from collections import defaultdict
from collections.abc import Callable, Sequence, Set

from msgspec import Struct, field
from msgspec.structs import replace

from stoker.config.labels import GpuRequirements
from stoker.gpu.leasing.footprint import Footprint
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
    """Higher ones are served first, and equal ones by `queued_at`."""
    rather_not: tuple[str, ...] = ()
    """The board ids of physical GPUs that are used only if the machine has too few others."""
    queued_at: float = 0
    """When the job began to wait, in seconds since 1970. By default, that is when it reaches the machine."""
    seconds: tuple[tuple[str, float], ...] = ()
    """For how long the job is expected to hold its GPUs, for each model of GPU that it has run on."""
    engine: str = ""
    """A random name that is the same for all jobs of one engine. A command such as `stoker exec` has none."""
    more_follow: bool = False
    """The job's engine has more jobs waiting than it has sent to the machine."""
    footprint: Footprint | None = None
    """What the job is expected to need, if it may share its GPUs with other such jobs."""

    @property
    def turn(self) -> tuple[int, float]:
        """The key by which a queue is sorted."""
        return -self.priority, self.queued_at

    @property
    def kind(self) -> "GpuRequest":
        """The request without what is particular to one job. It is the same for all jobs that ask for the same."""
        return replace(self, queued_at=0, seconds=(), engine="", more_follow=False, footprint=None)

    def expected_end(self, gpus: Sequence[Gpu], start: float) -> float | None:
        """Return when the job is expected to release these GPUs, or None if it has never run on such GPUs."""
        seconds = dict(self.seconds)
        if not gpus or any(gpu.model not in seconds for gpu in gpus):
            return None
        return start + max(seconds[gpu.model] for gpu in gpus)

    def describe_wait_in_line(self) -> str:
        """Complete "waiting for ...", behind a job of the same engine. The first of them gives the details."""
        return f"{replace(self.need, optional=False).describe()}, behind other jobs"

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
