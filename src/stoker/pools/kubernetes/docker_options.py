"""Translates the Docker options of a job's containers into Kubernetes's terms. No I/O."""

import math
import re
from typing import Any

from stoker.containers import arguments
from stoker.containers.creation import SWITCHES
from stoker.containers.resource_limits import parse_size
from stoker.errors import StokerError
from stoker.worker.job_containers.definitions import ContainerDefinition

_HEALTH_COMMAND = "--health-cmd"
_CARRIED_OVER = (
    *"-u --user --shm-size --ipc -e --env --entrypoint".split(),
    *f"{_HEALTH_COMMAND} --health-interval --health-timeout --health-retries --health-start-period".split(),
)
_NEEDLESS = "--gpus --runtime --name --init --rm -i --interactive -t --tty".split()
_GPU_DEVICE = re.compile(r"/dev/(kfd|dri|nvidia).*|.*\.com/gpu=.*")
_NAMED_VOLUME = re.compile(r"(?:(?P<name>\w[\w.-]*):)?(?P<target>/[^:]*)(?::(?P<mode>[\w,]+))?")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PROBE_PERIOD = 1


def _last(definition: ContainerDefinition, *names: str) -> str:
    return "".join(definition.values(*names)[-1:])


def _user_and_group(definition: ContainerDefinition) -> list[str]:
    given = _last(definition, "-u", "--user")
    return ["0" if part == "root" else part for part in given.split(":", 1) if given]


def named_user(definition: ContainerDefinition) -> str:
    """Return the value of `--user` if it has a name that only the image can resolve."""
    return "" if all(map(str.isdecimal, _user_and_group(definition))) else _last(definition, "-u", "--user")


def user(definition: ContainerDefinition) -> dict[str, int]:
    """Return the fields of a container's `securityContext` for `--user`, which must not be a `named_user`."""
    if given := named_user(definition):
        raise StokerError(f"a service in a pod cannot have '--user {given}'", "write it as UID or UID:GID")
    return dict(zip(("runAsUser", "runAsGroup"), map(int, _user_and_group(definition)), strict=False))


def added_groups(definition: ContainerDefinition) -> list[int]:
    return [int(group) for group in definition.values("--group-add") if group.isdecimal()]


def shared_memory(definition: ContainerDefinition) -> int | None:
    """Return the bytes that `--shm-size` asks for."""
    if not (given := _last(definition, "--shm-size")):
        return None
    if (size := parse_size(given)) is None:
        raise StokerError(f"'--shm-size {given}' is not a size", "write it like 16g")
    return size


def entrypoint(definition: ContainerDefinition) -> str:
    return definition.entrypoint or _last(definition, "--entrypoint")


def named_volumes(definition: ContainerDefinition) -> list[tuple[str, str, bool]]:
    """Return each volume that is no folder of a host: its name if any, where it is mounted, and if only for reading."""
    found = filter(None, map(_NAMED_VOLUME.fullmatch, definition.values("-v", "--volume")))
    return [(one["name"] or "", one["target"], "ro" in (one["mode"] or "").split(",")) for one in found]


def _seconds(definition: ContainerDefinition, option: str, default: float) -> float:
    parts = re.findall(r"(\d*\.?\d+)(ns|us|ms|s|m|h)", _last(definition, option))
    return sum(float(number) * _SECONDS[unit] for number, unit in parts) or default


def startup_probe(definition: ContainerDefinition) -> dict[str, Any] | None:
    """Return a probe for a service's health check. It allows as much time as Docker would, and tries more often."""
    if not (command := _last(definition, _HEALTH_COMMAND)):
        return None
    retries = _last(definition, "--health-retries")
    allowed = _seconds(definition, "--health-interval", 30) * (int(retries) if retries.isdecimal() else 3)
    allowed += _seconds(definition, "--health-start-period", 0)
    return {
        "exec": {"command": ["sh", "-c", command.replace("$", "$$")]},
        "periodSeconds": _PROBE_PERIOD,
        "timeoutSeconds": math.ceil(_seconds(definition, "--health-timeout", 30)),
        "failureThreshold": 1 + math.ceil(allowed / _PROBE_PERIOD),
    }


def _is_dropped(option: arguments.CommandOption) -> bool:
    value = option.value or ""
    match option.name:
        case "--device":
            return not _GPU_DEVICE.fullmatch(value)
        case "--group-add":
            return not value.isdecimal()
        case "-v" | "--volume":
            return not _NAMED_VOLUME.fullmatch(value)
    return option.name not in (*_CARRIED_OVER, *_NEEDLESS)


def dropped(definition: ContainerDefinition) -> list[str]:
    """Return the options that have no effect in a pod."""
    options = filter(_is_dropped, arguments.split(definition.options, SWITCHES).options)
    return [" ".join(filter(None, [option.name, option.value])) for option in options]
