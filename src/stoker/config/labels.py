"""Works out which hardware a runner label asks for.

There is no convention for labels, so this module recognises the spellings that projects use.
"""

import re
from functools import lru_cache

from msgspec import Struct

from stoker.config import machine_types

# AMD's kernel driver names an architecture and no product, so an AMD model is matched by its architecture.
_AMD_MODELS = {
    "gfx906": "mi50 mi60",
    "gfx908": "mi100",
    "gfx90a": "mi200 mi210 mi250 mi250x",
    "gfx942": "mi300 mi300a mi300x mi30x mi308 mi308x mi325 mi325x",
    "gfx950": "mi350 mi350x mi355 mi355x mi35x",
    "gfx1030": "w6800 v620 navi21",
    "gfx1100": "w7800 w7900 rx7900 7900xt 7900xtx navi31",
    "gfx1151": "strixhalo",
    "gfx1201": "rx9070 9070xt r9700 navi48",
    "gfx103x": "rdna2",
    "gfx11xx": "rdna3",
    "gfx120x": "rdna4",
}
_AMD_ARCH = {model: arch for arch, models in _AMD_MODELS.items() for model in models.split()}
_NVIDIA_MODEL = re.compile(
    r"(?:rtx|gtx)?([1-5]0[5-9]0)(?:ti)?|(?:rtx)?(a[456]000)"
    r"|(rtxpro\d{4}|rtx\d{4}|k80|p40|[pvah]100|t4|a10g?|a[1-4]0|[ah]800|l4|l20|l40s?|h20|g?h200|g?b[23]00|gb10)"
)
_VENDORS = {
    "nvidia": r"nvidia|cuda\d*|cu\d{3}|dgx",
    "amd": r"amd|amdgpu|rocm\d*|hip|radeon|instinct|rdna\d",
    "intel": r"xpu|pvc|bmg|max1\d{3}|gaudi\d?|hpu",
    "google": r"\d*tpu",
}
_NUMBER_WORDS = {"single": 1, "one": 1, "dual": 2, "two": 2, "quad": 4, "four": 4, "eight": 8}
_PLAUSIBLE_COUNTS = {"1", "2", "3", "4", "6", "8", "16"}
_UNITS = r"v?cpus?|cores?|gi?b|g|nodes?"
"""A number before one of these words does not count GPUs."""
_VERSION = re.compile(r"(?<![a-z\d])(cuda|rocm|)\d{1,2}(?:\.\d{1,2})+(?![a-z\d])")
"""Matches a version, as in rocm-6.4-gpu, so that no part of it is taken for a count."""
_DRIVER_VERSIONS = ("latest", "earliest", "testing")
"""NVIDIA's labels have one of these between the model and the count."""


class GpuRequirements(Struct, frozen=True, omit_defaults=True):
    """The GPUs that a job asks for."""

    count: int | None = 0
    """None means every matching GPU of one machine."""
    vendor: str = ""
    arch: str = ""
    """An architecture such as gfx942 or sm86. An `x` stands for any digit."""
    model: str = ""
    optional: bool = False
    """True if the labels say nothing about hardware, so that the job may also run without a GPU."""

    def describe(self) -> str:
        if self.count == 0:
            return "no GPU"
        kind = [self.vendor.upper(), self.model.upper(), self.arch]
        noun = "GPU" if self.count == 1 else "GPUs"
        return " ".join(filter(None, [str(self.count or "all"), *kind, noun, "if any" if self.optional else ""]))


class ParsedLabels(Struct, frozen=True):
    """What a job's labels ask for. `os` is empty for Linux, and `cpu` is empty if no architecture is named."""

    requirements: GpuRequirements
    os: str = ""
    cpu: str = ""


def amd_arch(model: str) -> str:
    """Return the architecture of an AMD model, or an empty string if the model is unknown."""
    return _AMD_ARCH.get(re.sub(r"[^a-z0-9]", "", model.lower()), "")


def _split_label(label: str) -> list[str]:
    """Split a label into normalised lower-case words."""
    text = re.sub(r"x86[-_]64", "x64", label.lower())
    text = re.sub(r"(?<![a-z0-9.])(?:(?:no|non|without)[-_ ]|0)gpus?(?![a-z])", "nogpu", text)
    text = re.sub(r"\b(mi|rx|rtx|gtx|sm|strix)[-_ ](?=\d|halo)", r"\1", text)
    text = _VERSION.sub(r"\1", text)
    return [part for word in re.findall(r"[a-z0-9]+", text) for part in _split_count(word)]


def _split_count(word: str) -> list[str]:
    """Separate a count from the GPU name that it is joined to, as in 8xh100 and w7900x2."""
    if (match := re.fullmatch(r"(\d{1,2})x(\w+)", word)) and _names_gpu(match[2]):
        return [f"{match[1]}gpu", match[2]]
    if (match := re.fullmatch(r"(\w+)x(\d{1,2})", word)) and _names_gpu(match[1]):
        return [match[1], f"{match[2]}gpu"]
    return [word]


def _parse_gpu_word(word: str) -> dict[str, str]:
    """Return the vendor, and the architecture or model, that a word names. The result is empty if it names no GPU."""
    if re.fullmatch(r"gfx\d[\da-fx]{2,3}", word):
        return {"vendor": "amd", "arch": word}
    if word in _AMD_ARCH:
        return {"vendor": "amd", "arch": _AMD_ARCH[word]}
    if match := re.fullmatch(r"(sm\d{2,3})a?", word):
        return {"vendor": "nvidia", "arch": match[1]}
    if match := _NVIDIA_MODEL.fullmatch(word):
        return {"vendor": "nvidia", "model": next(filter(None, match.groups()))}
    return next(({"vendor": vendor} for vendor, words in _VENDORS.items() if re.fullmatch(words, word)), {})


def _names_gpu(word: str) -> bool:
    return word in ("gpu", "gpus") or bool(_parse_gpu_word(word))


def _names_model(word: str) -> bool:
    return word == "pvc" or _parse_gpu_word(word).keys() > {"vendor"}


def _find_gpu_count(words: list[str]) -> int | None:
    """Return the number of GPUs that a label names, if any.

    A bare number is a count only next to the GPU's name. Elsewhere it is a version, a size or the number of a machine.
    """
    for word in words:
        if match := re.fullmatch(r"(\d{1,3})x?[gt]pus?", word):
            return int(match[1])
    words = [word for word in words if not re.fullmatch(r"\d+gi?b|sxm\d?|pcie|nvl", word)]  # h100-80gb-4
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        number = str(_NUMBER_WORDS.get(word, word.strip("x")))
        is_a_size = re.fullmatch(_UNITS, after) or re.fullmatch(machine_types.GOOGLE_CPU_FAMILY, before)
        if number not in _PLAUSIBLE_COUNTS or is_a_size:
            continue
        follows_gpu = before in ("gpu", "gpus", *_DRIVER_VERSIONS) or _names_model(before)
        leads_model = _names_model(after) and (not before or not word.isdecimal())
        if follows_gpu or leads_model or after in ("gpu", "gpus"):
            return int(number)
    return None


def _parse_gpu_request(labels: list[list[str]], is_linux: bool) -> GpuRequirements:
    """Return the GPUs that a job's labels ask for. `labels` holds the words of each label."""
    all_words = {word for words in labels for word in words}
    mentions_gpu = any(re.fullmatch(r"\d*x?gpus?|multigpu", word) for word in all_words)
    gpu: dict[str, str] = {}
    count = None
    for words in labels:
        count = count or _find_gpu_count(words)
        if machine := machine_types.find_gpu_machine(words):
            mentions_gpu, count = True, count or machine.count
            gpu |= _parse_gpu_word(machine.model)
        for word in words:
            gpu |= _parse_gpu_word(word)
    if count is None and any(map(machine_types.has_one_gpu, labels)):
        count = 1
    is_vendor_cpu = "cpu" in all_words or any(map(machine_types.is_vendor_cpu_machine, labels))  # amd-linux.jax.cpu
    if "nogpu" in all_words or (is_vendor_cpu and not mentions_gpu and gpu.keys() <= {"vendor"}):
        return GpuRequirements(0)
    if gpu or mentions_gpu:
        return GpuRequirements(count, gpu.get("vendor", ""), gpu.get("arch", ""), gpu.get("model", ""))
    if not is_linux or any(map(machine_types.is_cpu_machine, labels)):
        return GpuRequirements(0)
    return GpuRequirements(None, optional=True)


def _parse_os(words: set[str]) -> str:
    if any(re.fullmatch(r"win(dows)?\d*", word) for word in words):
        return "Windows"
    return "macOS" if words & {"macos", "mac", "osx", "darwin"} else ""


def _parse_cpu(words: set[str]) -> str:
    if words & {"arm", "arm64", "aarch64"}:
        return "arm64"
    return "x64" if words & {"x64", "x86", "amd64"} else ""


_GITHUBS_UBUNTU = re.compile(r"ubuntu-(latest|\d\d\.04)")


def parse_labels(labels: list[str]) -> ParsedLabels:
    """Return the GPUs, operating system and CPU architecture that a job's labels ask for."""
    if len(labels) == 1 and _GITHUBS_UBUNTU.fullmatch(labels[0]):  # the usual case, without compiling every pattern
        return ParsedLabels(GpuRequirements(0), "", "")
    return _parse_labels(tuple(labels))


@lru_cache(maxsize=1024)
def _parse_labels(labels: tuple[str, ...]) -> ParsedLabels:
    split_labels = [_split_label(label) for label in labels]
    all_words = {word for words in split_labels for word in words}
    os = _parse_os(all_words)
    return ParsedLabels(_parse_gpu_request(split_labels, is_linux=not os), os, _parse_cpu(all_words))
