"""Decides what a job's rental runs: an image as a container, or a VM with Docker inside."""

import re

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.pools import VastPoolConfig
from stoker.errors import MachineError
from stoker.expressions.evaluator import ExpressionScope
from stoker.protocol.spec import JobSpec, Payload
from stoker.workflow.evaluation import EvaluationError, evaluate_node, evaluate_text
from stoker.workflow.model import JobDefinition, ScriptStep, UsesStep
from stoker.workflow.nodes import fields, items, text

_DEFAULT_IMAGES = {"nvidia": "nvidia/cuda:12.6.3-devel-ubuntu24.04", "amd": "rocm/dev-ubuntu-24.04:latest"}

_DOCKER_COMMAND = re.compile(
    r"(?:^|[;&|(`]|\b(?:sudo|then|do|time|exec)[ \t])[ \t]*"
    r"((?:docker|podman)(?:[ \t]+(?:run|create|build|buildx|compose|pull|push|exec|load)\b|-compose\b))",
    re.M,
)
_CUDA = re.compile(r"cuda[:_-]?(\d\d)\.(\d)|\bcu(\d\d)(\d)\b")


class RentalImage(Struct, frozen=True):
    name: str
    is_vm: bool = False
    cuda: float = 0
    """The CUDA version in the image's name."""
    ignored: tuple[str, ...] = ()
    """The keys of `container:` that a rental has no use for."""


def vendor_of(spec: Payload, entry: VastPoolConfig) -> str:
    need = spec.runner.requirements
    if need.vendor:
        return need.vendor
    if need.arch:
        return "amd" if need.arch.startswith("gfx") else "nvidia"
    return entry.vendor


def _find_docker_use(job: JobDefinition) -> str:
    """Return what the job needs Docker for, as far as its own text shows, or an empty string."""
    container = fields(job.container)
    if job.services:
        return "its services"
    if "credentials" in container:
        return "its private image"
    if any("docker.sock" in text(node) for node in (container.get("options"), *items(container.get("volumes")))):
        return "the socket that its container mounts"
    for step in job.steps:
        does = step.body
        if isinstance(does, UsesStep) and (does.action.kind == "docker" or does.action.name.startswith("docker/")):
            return f"'{does.action.text}'"
        if isinstance(does, ScriptStep) and (found := _DOCKER_COMMAND.search(text(does.source))):
            return f"'{found[1]}' in line {step.at.line}"
    return ""


def _requested_image(spec: JobSpec) -> str:
    scope, container = ExpressionScope(spec.contexts), spec.job.container
    try:
        value = (
            evaluate_text(image, scope)
            if (image := fields(container).get("image"))
            else evaluate_node(container, scope)
        )
    except EvaluationError as error:
        raise MachineError(
            f"nothing was rented, since its image is unknown: {error.format_with_location(spec.file)}"
        ) from None
    return str((value.get("image") if isinstance(value, dict) else value) or "").strip()


def choose_image(spec: Payload, entry: VastPoolConfig, pool: str) -> RentalImage:
    """Choose the image for a job. Raise MachineError for a job that needs Docker, unless the pool has VMs."""
    if not isinstance(spec, JobSpec):
        return _container_image("", spec, entry)
    docker_use = _find_docker_use(spec.job)
    if docker_use and not entry.vms:
        message = f"the job needs Docker for {docker_use}, and a Vast.ai rental is itself a container"
        raise MachineError(message, f"set 'vms = true' under [pools.{pool}] to rent a VM for it")
    image = _container_image(_requested_image(spec), spec, entry)
    if docker_use:
        return RentalImage(entry.vm_image, True, image.cuda)
    return replace(image, ignored=tuple(key for key in fields(spec.job.container) if key not in ("image", "env")))


def _container_image(requested: str, spec: Payload, entry: VastPoolConfig) -> RentalImage:
    name = requested or spec.runner.entry.image or entry.image
    name = (
        spec.containers.image_for(name.removeprefix("docker://")) if name else _DEFAULT_IMAGES[vendor_of(spec, entry)]
    )
    cuda = float(".".join(filter(None, found.groups()))) if (found := _CUDA.search(name)) else 0
    return RentalImage(name, False, cuda)
