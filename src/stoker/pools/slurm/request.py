"""What a job asks of Slurm. Pure."""

import math
import re
from collections.abc import Iterable, Sequence

from stoker.config import labels
from stoker.config.labels import Need
from stoker.config.runners import Runner
from stoker.config.slurm import SlurmEntry
from stoker.gpu.model import Gpu
from stoker.pools.slurm.commands import Node

_AROUND = 10
"""Minutes for a job's check, its clean-up and the like, which its own time-out does not count."""


def given(flags: Sequence[str], long: str, short: str = "") -> str | None:
    """The last value of an option among the user's own flags."""
    found = None
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        if flag in (long, short):
            found = following
        elif flag.startswith(f"{long}=") or (short and flag.startswith(short)):
            found = flag.removeprefix(f"{long}=" if flag.startswith("--") else short)
    return found


def own_flags(runner: Runner, entry: SlurmEntry) -> list[str]:
    return [*entry.sbatch, *runner.entry.sbatch]


def partition_of(runner: Runner, entry: SlurmEntry) -> str:
    return given(own_flags(runner, entry), "--partition", "-p") or entry.partition


def _fitting(names: Iterable[str], need: Need) -> list[str]:
    """A feature or a type of gres is read as a label is."""
    readings = {name: labels.read([name]).need for name in names if re.fullmatch(r"[\w.-]+", name)}
    gpus = {name: Gpu("", one.vendor, one.arch, one.model, "", "") for name, one in readings.items() if one.vendor}
    return sorted(name for name, gpu in gpus.items() if need.vendor and gpu.fits(need))


def resources(runner: Runner, entry: SlurmEntry, nodes: Sequence[Node]) -> list[str]:
    """The user's own flags come last, and so win."""
    need, own = runner.need, own_flags(runner, entry)
    features = {one for node in nodes for one in node.features}
    likely = _fitting(features, need)
    flags = ["--nodes=1", *[f"--partition={entry.partition}"] * bool(entry.partition)]
    wanted = [label for label in runner.labels if label in features] or ["|".join(likely)] * bool(likely)
    if wanted:
        flags.append(f"--constraint={'&'.join(wanted)}")
    uses_gpus = need.count != 0 and not need.optional
    if uses_gpus and entry.gres and not any(flag.startswith(("--gres=", "--gpus", "-G")) for flag in own):
        every = {one for node in nodes for one in node.types}
        types = _fitting(every, need)
        kind = types[:1] if len(types) == 1 or (not likely and len(types) < len(every)) else []
        flags.append(f"--gres={':'.join([entry.gres, *kind, str(need.count or 1)])}")
    if runner.entry.exclusive or (uses_gpus and need.count is None):  # it brings all of the node's gres
        flags.append("--exclusive")
    return [*flags, *own]


def time_limit(seconds: float, nodes: Sequence[Node]) -> str:
    """Past the partition's limit, a job would wait for ever."""
    most = max((node.minutes for node in nodes), default=math.inf)
    return f"--time={min(math.ceil(min(seconds / 60, 500_000)) + _AROUND, most):.0f}"
