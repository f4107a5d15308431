"""Recognises the machine types of clouds and runner fleets in a label, and knows which GPUs they have."""

import re
from itertools import pairwise

from msgspec import Struct

_Sizes = dict[str, int]
_G_SIZES: _Sizes = {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}
# For each family of EC2 with GPUs: their model, and the sizes that hold more than one.
_EC2: dict[str, tuple[str, _Sizes]] = {
    "g4dn": ("t4", {"12xlarge": 4, "metal": 8}),
    "g5": ("a10g", _G_SIZES),
    "g6": ("l4", _G_SIZES),
    "gr6": ("l4", {}),
    "g6e": ("l40s", _G_SIZES),
    "p2": ("k80", {"8xlarge": 8, "16xlarge": 16}),
    "p3": ("v100", {"8xlarge": 4, "16xlarge": 8}),
    "p3dn": ("v100", {"24xlarge": 8}),
    "p4d": ("a100", {"24xlarge": 8}),
    "p4de": ("a100", {"24xlarge": 8}),
    "p5": ("h100", {"48xlarge": 8}),
    "p5e": ("h200", {"48xlarge": 8}),
    "p5en": ("h200", {"48xlarge": 8}),
    "b200": ("b200", {"48xlarge": 8}),  # p6-b200
}
_EC2_SIZE = r"\d*xlarge|\d+xl|large|medium|small|micro|nano|metal"
_GOOGLE_MODELS = {"a2": "a100", "a3": "h100", "a4": "b200"}
_GOOGLE_G2_SIZES: _Sizes = {"24": 2, "48": 4, "96": 8}
GOOGLE_CPU_FAMILY = r"[nec][1-4][ad]?|t2[ad]|m[1-4]|h3"
_PYTORCH_SIZE = r"b?(?:x86|arm64)[a-z]\w* \d+ \d+"
"""The CPU, its cores and the memory, as in mt-l-x86iamx-22-225."""

_CPU_MACHINES = (
    r"\d*xlarge|\d+xl|linux (?:arm64 |x64 )?large|linux \d\d 04 \d+x|ubicloud standard",
    rf"[cmrti]\d[a-z]* (?:flex )?(?:{_EC2_SIZE})",
    rf"(?:{GOOGLE_CPU_FAMILY}) (?:\d+|standard|highmem|highcpu)",
    r"standard [bdef]\d+[a-z]*",  # Azure
    _PYTORCH_SIZE,
    r"\d*v?cpus?(?:\d+[a-z]?)?|\d+ ?cores?|highmem(?:ory)?|highcpu|general \d+|threadripper|epyc|xeon|graviton\d?",
    r"build only|login",
    r"ubuntu\d*|namespace profile",  # hosted runners
)
_VENDOR_CPU_MACHINES = (r"(?:aws|azure) \w+ scale", r"\d*xlarge amd")
"""A vendor's name in these is that of the fleet's owner, or of the CPU's maker."""
_SINGLE_GPU_MACHINES = (
    r"^\d+ core ubuntu gpu",  # GitHub's
    rf"{_PYTORCH_SIZE} \w+$",
    r"^linux (?:aws|dgx) [abh]\d00$",  # PyTorch's, which end in the count if it is more
)


class GpuMachine(Struct, frozen=True):
    """The GPUs of a machine type."""

    model: str = ""
    """The NVIDIA model, if the machine type determines it."""
    count: int | None = None


def _matches_any(words: list[str], *patterns: str) -> bool:
    return any(re.search(rf"\b(?:{pattern})\b", " ".join(words)) for pattern in patterns)


def find_gpu_machine(words: list[str]) -> GpuMachine | None:
    """Return the GPU machine type that one label names, if any."""
    for family, size in pairwise(words):
        if re.fullmatch(_EC2_SIZE, size) and family in _EC2:
            model, counts = _EC2[family]
            return GpuMachine(model, counts.get(size, 1))
        if size.endswith("xlarge") and re.fullmatch(r"[gp]\d[a-z]*", family):
            return GpuMachine()
    text = " ".join(words)
    if google := re.search(r"\b(a[234]) (high|mega|edge|ultra)gpu (\d+)g\b", text):
        model = "h200" if google.group(1, 2) == ("a3", "ultra") else _GOOGLE_MODELS[google[1]]
        return GpuMachine(model, int(google[3]))
    if google := re.search(r"\bg2 (?:standard )?(\d+)\b", text):
        return GpuMachine("l4", _GOOGLE_G2_SIZES.get(google[1], 1))
    return None


def has_one_gpu(words: list[str]) -> bool:
    """Return whether a label that names a GPU but no count means one GPU in its fleet."""
    return _matches_any(words, *_SINGLE_GPU_MACHINES)


def is_cpu_machine(words: list[str]) -> bool:
    """Return whether a label names a machine that has no GPU unless some label says so."""
    return _matches_any(words, *_CPU_MACHINES)


def is_vendor_cpu_machine(words: list[str]) -> bool:
    """Return whether a label names a CPU machine although it contains a GPU vendor's name."""
    return _matches_any(words, *_VENDOR_CPU_MACHINES)
