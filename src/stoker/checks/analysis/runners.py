"""Decides which legs run on GPUs."""

import re

from stoker.checks.analysis.legs import AnalyzedLeg
from stoker.checks.analysis.symbolic import Unknown, known_text, sources
from stoker.config.labels import GpuRequirements
from stoker.config.runners import ResolvedRunner, resolve
from stoker.config.settings import Settings
from stoker.expressions.values import Value, is_primitive
from stoker.workflow.model import ScriptStep
from stoker.workflow.nodes import fields, text

_USES_A_GPU = re.compile(
    r"--gpus[ =]|--device[ =][\"']?(?:/dev/(?:kfd|nvidia)|nvidia\.com/gpu)|--runtime[ =]nvidia"
    r"|^[ \t]*(?:sudo )?(?:nvidia|rocm|amd)-smi\b(?!.*\|\|)",
    re.M,
)


def _labels(value: Value) -> list[str]:
    """Return the labels of a `runs-on` value. Where a label may be one of several, return them all."""
    if not is_primitive(value):
        return [label for part in (value.values() if isinstance(value, dict) else value) for label in _labels(part)]
    if isinstance(value, Unknown) and value.origins:
        return [source for source in sources(value) if isinstance(source, str) and source]
    return [label] if (label := known_text(value, "*")).strip("*") else []


def _names_only_amd(runner: ResolvedRunner) -> bool:
    """Return whether the only sign of a GPU is the word AMD or ROCm inside a long label.

    There, as in `aws-linux-scale-rocm`, it names the owner as often as the hardware.
    """
    words = [re.findall(r"[a-z0-9]+", label.lower()) for label in runner.labels]
    in_short_label = any(len(label_words) <= 3 and {"amd", "rocm"} & {*label_words} for label_words in words)
    vague = runner.requirements == GpuRequirements(None, "amd") and not re.search(
        "gpu|radeon|instinct|rdna", str(words)
    )
    return vague and not in_short_label and not runner.configured_as


def container_options(leg: AnalyzedLeg) -> str:
    return known_text(leg.value(fields(leg.job.container).get("options")))


class RunnerResolver:
    """Resolves the runner of each leg, and caches the results."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._runners: dict[tuple[str, ...], ResolvedRunner] = {}

    def resolve(self, leg: AnalyzedLeg) -> ResolvedRunner:
        labels = tuple(_labels(leg.value(leg.job.runs_on)))
        if labels not in self._runners:
            self._runners[labels] = resolve(list(labels), self._settings)
        return self._runners[labels]

    def describe_gpu_runner(self, leg: AnalyzedLeg) -> str:
        """Describe the leg's runner if it has GPUs, and otherwise return an empty string.

        If the labels do not say, the leg counts as a GPU job when its scripts or container options use a GPU.
        """
        if leg.job.call:
            return ""
        runner = self.resolve(leg)
        if runner.requirements.optional or _names_only_amd(runner):
            scripts = (text(step.body.source) for step in leg.job.steps if isinstance(step.body, ScriptStep))
            if not any(map(_USES_A_GPU.search, (container_options(leg), *scripts))):
                return ""
        elif runner.requirements.count == 0:
            return ""
        return f"the GPU runner '{', '.join(runner.labels)[:200]}'" if runner.labels else "a GPU runner"
