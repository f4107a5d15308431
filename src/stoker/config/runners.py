"""Resolves a job's labels to a runner: by a `[runners]` entry if one matches, or else by parsing the labels."""

from fnmatch import fnmatchcase

from msgspec import Struct, field
from msgspec.structs import replace

from stoker.config import labels as label_parser
from stoker.config.labels import GpuRequirements
from stoker.config.settings import RunnerConfig, Settings
from stoker.config.warm_caches import WarmCacheScope

GENERIC_LABELS = {"self-hosted", "linux", "x64", "arm64"}


class ResolvedRunner(Struct, frozen=True):
    """The hardware and settings that a job's labels resolve to."""

    labels: list[str]
    requirements: GpuRequirements = field(name="need")
    entry: RunnerConfig
    configured_as: str = ""
    """The name of the `[runners]` entry that sets the hardware. It is empty if the labels were parsed."""
    os: str = ""
    cpu: str = ""
    warm_caches: WarmCacheScope | None = None
    """The engine sets this for a job that gets warm caches."""

    @property
    def label(self) -> str:
        """The most specific label, which is the best name for a `[runners]` entry for this job."""
        return next((label for label in reversed(self.labels) if label.lower() not in GENERIC_LABELS), self.labels[-1])

    def describe(self) -> str:
        if self.requirements.optional:
            source = "no hardware is named"
        elif self.configured_as:
            source = f'from [runners."{self.configured_as}"]'
        else:
            source = "read from the label"
        return f"{self.os or self.requirements.describe()} ({source})"


def _matching_entry_names(labels: list[str], settings: Settings) -> list[str]:
    """Return the names of the `[runners]` entries that match the labels, from the widest to the narrowest.

    Any label wins over a generic one such as `self-hosted`, an exact name over a glob, and a longer glob over a
    shorter.
    """
    ranked = [
        (name.lower() not in GENERIC_LABELS and name != "*", name.lower() == label, len(name), name)
        for name in settings.runners
        for label in map(str.lower, labels)
        if name.lower() == label or fnmatchcase(label, name.lower())
    ]
    return [rank[-1] for rank in sorted(ranked)]


def find_entry_name(labels: list[str], settings: Settings) -> str:
    """Return the name of the `[runners]` entry that best matches the labels, or an empty string."""
    names = _matching_entry_names(labels, settings)
    return names[-1] if names else ""


def entry_requirements(entry: RunnerConfig) -> GpuRequirements:
    """Return the GPUs that a `[runners]` entry asks for."""
    amd_arch = label_parser.amd_arch(entry.model or "")
    return GpuRequirements(
        count=entry.gpus if isinstance(entry.gpus, int) else None,
        vendor=entry.vendor or "",
        arch=(entry.arch or amd_arch).lower().replace("_", ""),
        model="" if amd_arch else (entry.model or "").lower(),
    )


def resolve(labels: list[str], settings: Settings, merge_env: bool = True) -> ResolvedRunner:
    """Resolve labels with the `[runners]` entry that matches them best, and with the `env` of all that match."""
    names = _matching_entry_names(labels, settings)
    runner = resolve_with_entry(labels, names[-1] if names else "", settings)
    if not merge_env or len(names) < 2:
        return runner
    env = {variable: value for name in names for variable, value in settings.runners[name].env.items()}
    return replace(runner, entry=replace(runner.entry, env=env))


def resolve_with_entry(labels: list[str], name: str, settings: Settings) -> ResolvedRunner:
    """Resolve labels with the entry called `name`, if it exists. If it names no hardware, the labels decide."""
    entry = settings.runners.get(name, RunnerConfig())
    if entry.gpus is None and not (entry.vendor or entry.arch or entry.model):
        parsed = label_parser.parse_labels(labels)
        return ResolvedRunner(labels, parsed.requirements, entry, os=parsed.os, cpu=parsed.cpu)
    return ResolvedRunner(labels, entry_requirements(entry), entry, name)
