"""Evaluates and validates `container:` and the entries of `services:`."""

import string
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from stoker.containers import arguments
from stoker.containers.creation import SWITCHES
from stoker.errors import StokerError, suggest
from stoker.expressions.evaluator import ExpressionScope
from stoker.expressions.values import Value, is_primitive, to_text
from stoker.gpu.visibility import NVIDIA
from stoker.protocol.spec import JobSpec
from stoker.worker.command_line import split_command_line
from stoker.worker.untrusted_jobs import fork_error
from stoker.workflow.evaluation import EvaluationError, evaluate_mapping, evaluate_node
from stoker.workflow.nodes import Node, Position, fields

_KEYS = ("image", "options", "env", "ports", "volumes", "credentials")
_SERVICE_KEYS = (*_KEYS, "entrypoint", "command")


class ContainerDefinition(Struct, frozen=True):
    """The container that a workflow asks for."""

    image: str
    options: list[str] = []
    """Including the volumes."""
    env: dict[str, str] = {}
    ports: list[str] = []
    login: tuple[str, str] | None = None
    entrypoint: str = ""
    command: list[str] = []

    def values(self, *names: str) -> list[str]:
        """Return the values given for any of these options."""
        return arguments.split(self.options, SWITCHES).values(*names)

    def variables(self) -> dict[str, str]:
        """Return the variables that `env` sets, and those that options do."""
        given = (value.partition("=") for value in self.values("-e", "--env") if "=" in value)
        return {name: value for name, _, value in given} | self.env

    def engine_options(self) -> list[str]:
        return [*(f"--publish={port}" for port in self.ports), *self.options]

    def on_runner(self, host: Mapping[str, str]) -> "ContainerDefinition":
        """Return the definition with each empty variable set to the runner's value or left unset, as on GitHub.

        NVIDIA's projects ask for their runner's GPUs only in that way, and rely on an engine whose default runtime is
        NVIDIA's. Few engines are set up so, and therefore the GPUs are requested explicitly.
        """
        env = {name: value or host[name] for name, value in self.env.items() if value or name in host}
        wanted, leased = env.get(NVIDIA, "none"), host.get(NVIDIA, "none")
        by_option = self.values("--gpus", "--runtime") or any(".com/gpu=" in name for name in self.values("--device"))
        if by_option or wanted in ("none", "void") or leased == "none":
            return replace(self, env=env)
        request = "all" if wanted == "all" else arguments.write_fields([("device", wanted)])
        return replace(self, env=env, options=[*self.options, f"--gpus={request}"])

    def mounts_at(self, target: str) -> bool:
        """Return whether the workflow mounts something at this path in the container."""
        targets = [volume.split(":")[1] if ":" in volume else volume for volume in self.values("-v", "--volume")]
        for mount in self.values("--mount"):
            targets += (path for key, path in arguments.read_fields(mount) if key in ("target", "dst", "destination"))
        return target in (path.rstrip("/") for path in targets)


def _text(value: Value, key: str) -> str:
    if not is_primitive(value):
        raise StokerError(f"'{key}' must be text")
    if "\0" in (text := to_text(value)):
        raise StokerError(f"'{key}' holds a null character")
    return text


def _list(value: Value, key: str) -> list[str]:
    if value and not isinstance(value, list):
        raise StokerError(f"'{key}' must be a list")
    return [text for item in value or () if (text := _text(item, key).strip())]


def _mapping(value: Value, key: str) -> dict[str, str]:
    if value and not isinstance(value, dict):
        raise StokerError(f"'{key}' must be a mapping")
    return {name: _text(item, name) for name, item in (value or {}).items()}


def _options(text: str) -> list[str]:
    if text.replace('\\"', "").count('"') % 2:
        raise StokerError("'options' has an unclosed quote", "close it")
    options = split_command_line(text, string.whitespace)
    try:
        stray = arguments.split(options, SWITCHES).operands
    except arguments.MissingValueError as error:
        raise StokerError(f"'options' ends with {error}, which is unknown or needs a value") from None
    if stray:
        hint = "only double quotes group words" if "'" in text else "quote a value that has spaces"
        raise StokerError(f"'{stray[0]}' in 'options' belongs to no option", hint)
    return options


def _parse(value: Value, keys: tuple[str, ...]) -> ContainerDefinition | None:
    given = {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {"image": value}
    for key in given.keys() - keys:
        raise StokerError(f"unknown key '{key}'", suggest(key, keys))
    if not (image := _text(given.get("image"), "image").strip().removeprefix("docker://")):
        return None
    credentials = _mapping(given.get("credentials"), "credentials")
    login = credentials.get("username", ""), credentials.get("password", "")
    volumes = [f"--volume={volume}" for volume in _list(given.get("volumes"), "volumes")]
    return ContainerDefinition(
        image,
        _options(_text(given.get("options"), "options")) + volumes,
        _mapping(given.get("env"), "env"),
        _list(given.get("ports"), "ports"),
        login if all(login) else None,
        _text(given.get("entrypoint"), "entrypoint"),
        split_command_line(_text(given.get("command"), "command"), string.whitespace),
    )


def _parse_at(value: Value, at: Position, is_service: bool) -> ContainerDefinition | None:
    """Parse a definition, or return None if its image is empty.

    An expression may supply the whole value, so its shape is checked here. `at` is its position, for errors.
    """
    try:
        return _parse(value, _SERVICE_KEYS if is_service else _KEYS)
    except StokerError as error:
        raise EvaluationError(at, error.message, error.hint) from None


def job_container_definition(node: Node | None, scope: ExpressionScope) -> ContainerDefinition | None:
    """Evaluate a job's `container:`. Return None if it has none, or if the image is empty."""
    return _parse_at(evaluate_node(node, scope), node.at, is_service=False) if node else None


def runner_image_definition(image: str | None) -> ContainerDefinition | None:
    """Return the container for a runner entry's `image`, in which jobs without a `container:` run."""
    return ContainerDefinition(image.removeprefix("docker://")) if image else None


def service_definitions(node: Node | None, scope: ExpressionScope) -> dict[str, ContainerDefinition]:
    """Evaluate a job's `services:`. A service whose image is empty is left out."""
    if not node:
        return {}
    services = {}
    for name, value in evaluate_mapping(node, scope).items():
        if definition := _parse_at(value, fields(node).get(name, node).at, is_service=True):
            services[name] = definition
    return services


def fork_container_definition(spec: JobSpec, scope: ExpressionScope) -> ContainerDefinition | None:
    """Return the job's `container:`, or raise if it asks for something that a fork's job may not have.

    Expressions may supply any part of it, so only its evaluated value can be checked.
    """
    if service_definitions(spec.job.services, scope):
        raise fork_error("services")
    if not (own := job_container_definition(spec.job.container, scope)):
        return None
    if own.options or own.ports or own.login:
        raise fork_error("options, volumes, ports or credentials for its container")
    settings = spec.containers
    is_listed = not replace(settings, images=dict.fromkeys(settings.images, "")).image_for(own.image)
    if not is_listed and own.image != (spec.runner.entry.image or "").removeprefix("docker://"):
        raise fork_error(f"the image {own.image}", "the operator can allow it under [containers.images]")
    return own
