"""Translates a runner's labels into flags for sbatch. No I/O."""

import math
import re
from collections.abc import Iterable, Sequence

from stoker.config import labels
from stoker.config.labels import GpuRequirements
from stoker.config.pools import SlurmPoolConfig
from stoker.config.runners import ResolvedRunner
from stoker.config.settings import RunnerConfig
from stoker.gpu.model import Gpu
from stoker.pools.slurm.commands import SlurmNode

_OVERHEAD_MINUTES = 10
"""Minutes for a job's check, its clean-up and the like, which its own timeout does not count."""
_OVERHEAD_MIB = 256
"""Memory for the agent and the supervisor, so that a job meets its own limit before Slurm's."""


def option_value(flags: Sequence[str], long: str, short: str = "") -> str | None:
    """Return the last value that these flags give an option."""
    value = None
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        if flag in (long, short):
            value = following
        elif flag.startswith(f"{long}=") or (short and flag.startswith(short)):
            value = flag.removeprefix(f"{long}=" if flag.startswith("--") else short)
    return value


def user_flags(runner: ResolvedRunner, entry: SlurmPoolConfig) -> list[str]:
    return [*entry.sbatch, *runner.entry.sbatch]


def partition_of(runner: ResolvedRunner, entry: SlurmPoolConfig) -> str:
    return option_value(user_flags(runner, entry), "--partition", "-p") or entry.partition


def _fitting(names: Iterable[str], need: GpuRequirements) -> list[str]:
    """Return the features or gres types that, read as labels, name a GPU that fits."""
    fitting = []
    for name in sorted(set(names)):
        if need.vendor and re.fullmatch(r"[\w.-]+", name):
            named = labels.parse_labels([name]).requirements
            if named.vendor and Gpu("", named.vendor, named.arch, named.model, "", "").fits(need):
                fitting.append(name)
    return fitting


def _cpus_and_memory(runner: RunnerConfig, own: Sequence[str], nodes: Sequence[SlurmNode]) -> list[str]:
    """Return the flags for the runner's limits, except where the user's own ask for the same thing in any way."""
    given = {flag.partition("=")[0] if flag.startswith("--") else flag[:2] for flag in own}
    flags = []
    if runner.cpus and given.isdisjoint(("-c", "--cpus-per-task", "--cpus-per-gpu")):
        flags.append(f"--cpus-per-task={runner.cpus}")
    most = max((node.memory_mib for node in nodes), default=0)
    if runner.memory_gib and most > 1 and given.isdisjoint(("--mem", "--mem-per-cpu", "--mem-per-gpu")):
        wanted = math.ceil(runner.memory_gib * 1024)
        flags.append(f"--mem={max(wanted, min(wanted + _OVERHEAD_MIB, most))}M")
    return flags


def resources(runner: ResolvedRunner, entry: SlurmPoolConfig, nodes: Sequence[SlurmNode]) -> list[str]:
    """Return the flags that select a node and its resources. The user's own come last, and so take precedence."""
    need, own = runner.requirements, user_flags(runner, entry)
    flags = ["--nodes=1"]
    if entry.partition:
        flags.append(f"--partition={entry.partition}")
    features = {feature for node in nodes for feature in node.features}
    gpu_features = _fitting(features, need)
    if named_features := [label for label in runner.labels if label in features]:
        flags.append(f"--constraint={'&'.join(named_features)}")
    elif gpu_features:
        flags.append(f"--constraint={'|'.join(gpu_features)}")
    uses_gpus = need.count != 0 and not need.optional
    if uses_gpus and entry.gres and not any(flag.startswith(("--gres=", "--gpus", "-G")) for flag in own):
        all_types = {gpu_type for node in nodes for gpu_type in node.gpu_types}
        types = _fitting(all_types, need)
        names_a_type = len(types) == 1 or (not gpu_features and len(types) < len(all_types))
        gres = [entry.gres, *types[:1]] if names_a_type else [entry.gres]
        flags.append(f"--gres={':'.join(gres)}:{need.count or 1}")
    if runner.entry.exclusive or (uses_gpus and need.count is None):  # this brings all of the node's gres
        flags.append("--exclusive")
    return [*flags, *_cpus_and_memory(runner.entry, own, nodes), *own]


def time_limit(seconds: float, nodes: Sequence[SlurmNode]) -> str:
    """Return the --time flag. It stays within the partition's limit, or the job would be pending forever."""
    most = max((node.max_minutes for node in nodes), default=math.inf)
    return f"--time={min(math.ceil(min(seconds / 60, 500_000)) + _OVERHEAD_MINUTES, most):.0f}"
