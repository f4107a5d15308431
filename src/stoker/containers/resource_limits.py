"""Applies a job's limits on CPUs and memory to each of its containers."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stoker.containers.arguments import CommandOption
from stoker.containers.engine import CALL_TIMEOUT, ContainerEngine
from stoker.containers.job_scope import ContainerScope

_FILE = "limits.json"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmgtp]?)i?b?", re.I)
_MEMORY_OPTIONS = ("-m", "--memory")


class ContainerLimits(Struct, frozen=True):
    """The supervisor saves these in the job's private folder for containers, if the job has any limit."""

    cpus: str = ""
    """A list such as `0-3,8`."""
    memory: int | None = None
    """In bytes."""

    def save(self, folder: Path) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / _FILE).write_bytes(msgspec.json.encode(self))

    @classmethod
    def load(cls, folder: Path) -> "ContainerLimits":
        try:
            return msgspec.json.decode((folder / _FILE).read_bytes(), type=cls)
        except FileNotFoundError:
            return cls()


def parse_size(size: object) -> int | None:
    """Return the bytes in a size such as `512m`, or None if it is not one."""
    if match := _SIZE.fullmatch(str(size)):
        return int(float(match[1]) * (1 << 10 * " kmgtp".index(match[2].lower() or " ")))
    return None


def _is_above(size: object, limit: int) -> bool:
    """Return whether a container's own setting allows more than `limit`. None, 0 and -1 set no limit."""
    parsed = parse_size(size)
    return size in (None, -1, "-1") or parsed == 0 or (parsed is not None and parsed > limit)


def _drop_unsupported(limits: ContainerLimits, engine: ContainerEngine) -> tuple[ContainerLimits, list[str]]:
    """Rootless Podman fails on a limit whose controller the user was not given, where Docker only warns."""
    if engine.kind != "podman" or os.geteuid() == 0 or limits == ContainerLimits():
        return limits, []
    answer = engine.run("info", "--format", "{{.Host.CgroupControllers}}", timeout=CALL_TIMEOUT)
    controllers, warnings = answer.stdout.strip("[]\n").split(), []
    if limits.cpus and "cpuset" not in controllers:
        limits = replace(limits, cpus="")
        warnings.append("Podman may not use the cpuset controller here, so 'cpus' is not set on containers.")
    if limits.memory and "memory" not in controllers:
        limits = replace(limits, memory=None)
        warnings.append("Podman may not use the memory controller here, so 'memory_gib' is not set on containers.")
    return limits, warnings


def limit_options(
    options: list[CommandOption], scope: ContainerScope, engine: ContainerEngine
) -> tuple[list[CommandOption], list[str]]:
    """Return the options of a `create` or `run` with the job's limits, and any warnings. A lower memory limit stays."""
    limits, warnings = _drop_unsupported(ContainerLimits.load(Path(scope.folder)), engine)
    if limits.cpus:  # a workflow's own numbers would be those of a neighbour's CPUs
        options = [option for option in options if option.name != "--cpuset-cpus"]
        options.append(CommandOption("--cpuset-cpus", limits.cpus))
    given = {"--memory" if option.name in _MEMORY_OPTIONS else option.name: option.value for option in options}
    if limits.memory and _is_above(given.get("--memory"), limits.memory):
        replaced = [*_MEMORY_OPTIONS, "--memory-swap"]
        if _is_above(given.get("--memory-reservation"), limits.memory):  # the engines refuse one above the limit
            replaced.append("--memory-reservation")
        options = [option for option in options if option.name not in replaced]
        options += (CommandOption(name, str(limits.memory)) for name in ("--memory", "--memory-swap"))
    return options, warnings


def limit_service(service: dict[str, Any], scope: ContainerScope) -> None:
    """Give a service in the output of `compose config` the job's limits, in place. A lower memory limit stays."""
    limits = ContainerLimits.load(Path(scope.folder))
    if limits.cpus:
        service["cpuset"] = limits.cpus
    resources = service.get("deploy", {}).get("resources", {})
    own_limits, reservations = resources.get("limits", {}), resources.get("reservations", {})
    if limits.memory and _is_above(own_limits.get("memory") or service.get("mem_limit"), limits.memory):
        service["mem_limit"] = service["memswap_limit"] = str(limits.memory)
        if "limits" in resources:  # Compose refuses a service whose two settings differ
            own_limits["memory"] = str(limits.memory)
        for settings, key in ((service, "mem_reservation"), (reservations, "memory")):
            if _is_above(settings.get(key), limits.memory):
                settings.pop(key, None)
