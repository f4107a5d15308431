"""What a job's rental is to run: an image as a container, or a VM with Docker inside."""

import re

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.vast import VastEntry
from stoker.errors import MachineError
from stoker.expressions.evaluator import Scope
from stoker.protocol.spec import CommandSpec, JobSpec, Payload
from stoker.workflow.evaluation import EvaluationError, text_of, value_of
from stoker.workflow.model import Job, Script, Uses
from stoker.workflow.nodes import fields, items, text

DEFAULTS = {"nvidia": "nvidia/cuda:12.6.3-devel-ubuntu24.04", "amd": "rocm/dev-ubuntu-24.04:latest"}

_DOCKER_COMMAND = re.compile(
    r"(?:^|[;&|(`]|\b(?:sudo|then|do|time|exec)[ \t])[ \t]*"
    r"((?:docker|podman)(?:[ \t]+(?:run|create|build|buildx|compose|pull|push|exec|load)\b|-compose\b))",
    re.M,
)
_CUDA = re.compile(r"cuda[:_-]?(\d\d)\.(\d)|\bcu(\d\d)(\d)\b")


class Image(Struct, frozen=True):
    name: str
    is_vm: bool = False
    cuda: float = 0
    """The version that its name shows."""
    ignored: tuple[str, ...] = ()
    """The keys of `container:` that a rental has no use for."""


def vendor_of(spec: Payload, entry: VastEntry) -> str:
    need = spec.runner.need
    by_arch = "amd" if need.arch.startswith("gfx") else "nvidia" if need.arch else ""
    return need.vendor or by_arch or entry.vendor


def _why_docker(job: Job) -> str:
    """As far as its own text shows."""
    container = fields(job.container)
    if job.services:
        return "its services"
    if "credentials" in container:
        return "its private image"
    if any("docker.sock" in text(one) for one in (container.get("options"), *items(container.get("volumes")))):
        return "the socket that its container mounts"
    for step in job.steps:
        does = step.does
        if isinstance(does, Uses) and (does.action.kind == "docker" or does.action.name.startswith("docker/")):
            return f"'{does.action.text}'"
        if isinstance(does, Script) and (found := _DOCKER_COMMAND.search(text(does.source))):
            return f"'{found[1]}' in line {step.at.line}"
    return ""


def _written(spec: JobSpec) -> str:
    scope, container = Scope(spec.contexts), spec.job.container
    try:
        value = text_of(image, scope) if (image := fields(container).get("image")) else value_of(container, scope)
    except EvaluationError as error:
        raise MachineError(f"nothing was rented, since its image is unknown: {error.located(spec.file)}") from None
    return str((value.get("image") if isinstance(value, dict) else value) or "").strip()


def image_of(spec: Payload, entry: VastEntry, pool: str) -> Image:
    """Raises MachineError for a job that needs Docker, unless the pool has VMs."""
    if isinstance(spec, CommandSpec):
        return _container_image("", spec, entry)
    if (why := _why_docker(spec.job)) and not entry.vms:
        message = f"the job needs Docker for {why}, and a Vast.ai rental is itself a container"
        raise MachineError(message, f"set 'vms = true' under [pools.{pool}] to rent a VM for it")
    image = _container_image(_written(spec), spec, entry)
    if why:
        return Image(entry.vm_image, True, image.cuda)
    return replace(image, ignored=tuple(key for key in fields(spec.job.container) if key not in ("image", "env")))


def _container_image(requested: str, spec: Payload, entry: VastEntry) -> Image:
    name = requested or spec.runner.entry.image or entry.image
    name = spec.containers.image_for(name.removeprefix("docker://")) if name else DEFAULTS[vendor_of(spec, entry)]
    cuda = float(".".join(filter(None, found.groups()))) if (found := _CUDA.search(name)) else 0
    return Image(name, False, cuda)
