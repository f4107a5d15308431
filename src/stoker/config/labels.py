"""What a runner label asks for. There is no convention, so this reads the spellings that projects use."""

import re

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
"""A number before one of these counts something else."""
_VERSION = re.compile(r"(?<![a-z\d])(cuda|rocm|)\d{1,2}(?:\.\d{1,2})+(?![a-z\d])")
"""No part of a version, as in rocm-6.4-gpu, is a count."""
_DRIVER_VERSIONS = ("latest", "earliest", "testing")
"""NVIDIA's labels have one of these between the model and the count."""


class Need(Struct, frozen=True, omit_defaults=True):
    """The GPUs that a job asks for."""

    count: int | None = 0
    """None means every fitting card of one machine."""
    vendor: str = ""
    arch: str = ""
    """gfx942 or sm86; an `x` stands for any digit."""
    model: str = ""
    optional: bool = False
    """Nothing was said about hardware, so no GPU at all will do."""

    def describe(self) -> str:
        if self.count == 0:
            return "no GPU"
        kind = [self.vendor.upper(), self.model.upper(), self.arch]
        noun = "GPU" if self.count == 1 else "GPUs"
        return " ".join(filter(None, [str(self.count or "all"), *kind, noun, "if any" if self.optional else ""]))


class Reading(Struct, frozen=True):
    need: Need
    os: str = ""
    cpu: str = ""


def amd_arch(model: str) -> str:
    return _AMD_ARCH.get(re.sub(r"[^a-z0-9]", "", model.lower()), "")


def _words(label: str) -> list[str]:
    text = re.sub(r"x86[-_]64", "x64", label.lower())
    text = re.sub(r"(?<![a-z0-9.])(?:(?:no|non|without)[-_ ]|0)gpus?(?![a-z])", "nogpu", text)
    text = re.sub(r"\b(mi|rx|rtx|gtx|sm|strix)[-_ ](?=\d|halo)", r"\1", text)
    text = _VERSION.sub(r"\1", text)
    return [part for word in re.findall(r"[a-z0-9]+", text) for part in _split_count(word)]


def _split_count(word: str) -> list[str]:
    """Parts a count from the GPU that it is joined to, as in 8xh100 and w7900x2."""
    if (match := re.fullmatch(r"(\d{1,2})x(\w+)", word)) and _names_gpu(match[2]):
        return [f"{match[1]}gpu", match[2]]
    if (match := re.fullmatch(r"(\w+)x(\d{1,2})", word)) and _names_gpu(match[1]):
        return [match[1], f"{match[2]}gpu"]
    return [word]


def _card(word: str) -> dict[str, str]:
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
    return word in ("gpu", "gpus") or bool(_card(word))


def _names_model(word: str) -> bool:
    return word == "pvc" or _card(word).keys() > {"vendor"}


def _count(words: list[str]) -> int | None:
    """A bare number is a count only beside the GPU. Elsewhere it is a version, a size or the number of a machine."""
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


def _need(labels: list[list[str]], is_linux: bool) -> Need:
    """`labels` holds the words of each label."""
    every = {word for words in labels for word in words}
    says_gpu = any(re.fullmatch(r"\d*x?gpus?|multigpu", word) for word in every)
    card: dict[str, str] = {}
    count = None
    for words in labels:
        count = count or _count(words)
        if machine := machine_types.with_gpus(words):
            says_gpu, count = True, count or machine.count
            card |= _card(machine.model)
        for word in words:
            card |= _card(word)
    if count is None and any(map(machine_types.has_one_gpu, labels)):
        count = 1
    is_vendors_cpu = "cpu" in every or any(map(machine_types.is_a_vendors_cpu_machine, labels))  # amd-linux.jax.cpu
    if "nogpu" in every or (is_vendors_cpu and not says_gpu and card.keys() <= {"vendor"}):
        return Need(0)
    if card or says_gpu:
        return Need(count, card.get("vendor", ""), card.get("arch", ""), card.get("model", ""))
    if not is_linux or any(map(machine_types.describes_cpus, labels)):
        return Need(0)
    return Need(None, optional=True)


def read(labels: list[str]) -> Reading:
    worded = [_words(label) for label in labels]
    every = {word for words in worded for word in words}
    if any(re.fullmatch(r"win(dows)?\d*", word) for word in every):
        os = "Windows"
    else:
        os = "macOS" if every & {"macos", "mac", "osx", "darwin"} else ""
    cpu = "arm64" if every & {"arm", "arm64", "aarch64"} else "x64" if every & {"x64", "x86", "amd64"} else ""
    return Reading(_need(worded, is_linux=not os), os, cpu)
