"""Restricts a Compose project to one job.

Compose talks to the daemon directly, bypassing any shim. So it is first asked for the project as it reads it, and is
then run on a copy that has the job's GPUs, names and label.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from msgspec.structs import replace

from stoker.containers import engine_records
from stoker.containers.arguments import CommandLine, CommandOption, read_fields, split, write_fields
from stoker.containers.engine import ContainerEngine
from stoker.containers.gpu_devices import GpuOptionRewriter, is_gpu_path
from stoker.containers.job_scope import HOME_VARIABLES, ContainerScope
from stoker.containers.names import NameResolver
from stoker.containers.resource_limits import limit_service
from stoker.containers.rewriter import RewrittenCall
from stoker.containers.sandboxed import MountTranslator
from stoker.containers.usage import ContainerUsage
from stoker.errors import StokerError

JsonObject: TypeAlias = dict[str, Any]

_SWITCHES = "--all-resources --compatibility --dry-run -h --no-ansi -v --verbose --version".split()
_RUN_SWITCHES = """-P -T -d -i -q -t --build --detach --interactive --no-TTY --no-deps --no-tty --quiet --quiet-build
    --quiet-pull --remove-orphans --rm --service-ports --tty --use-aliases""".split()
_WITHOUT_CONTAINERS = ("config", "convert", "help", "ls", "publish", "version")
_CREATING = ("create", "run", "scale", "up", "watch")
_LISTING = ("images", "ps", "top")
_FILES, _PROJECT = ("-f", "--file"), ("-p", "--project-name")
_UNSUPPORTED_WARNING = (
    "This Compose is not Docker's version 2 or later, so its containers are not kept to the job or its GPUs."
)


def _gpu_option(request: JsonObject) -> CommandOption:
    ids = ",".join(request.get("device_ids") or ())
    fields = [("device", ids) if ids else ("count", str(request.get("count", "all")))]
    if request.get("driver") == "cdi":
        return CommandOption("--device", ids)
    if capabilities := ",".join(name for name in request.get("capabilities") or () if name != "gpu"):
        fields.append(("capabilities", capabilities))
    return CommandOption("--gpus", write_fields(fields))


def _device_option(device: JsonObject | str) -> CommandOption:
    if isinstance(device, str):
        return CommandOption("--device", device)
    parts = [device["source"], device.get("target"), device.get("permissions")]
    return CommandOption(
        "--device", ":".join(filter(None, parts)) if device["source"].startswith("/") else device["source"]
    )


def _extract_gpu_options(service: JsonObject) -> list[CommandOption]:
    """Remove everything that concerns GPUs from a service, and return it as the equivalent options of `run`."""
    reserved = service.get("deploy", {}).get("resources", {}).get("reservations", {})
    requests = list(service.pop("gpus", ()))
    for request in reserved.pop("devices", ()):
        if request.get("driver") == "cdi":
            requests += ({"driver": "cdi", "device_ids": [name]} for name in request.get("device_ids", ()))
        elif request.get("driver") == "nvidia" or "gpu" in request.get("capabilities", ()):
            requests.append(request)
        else:
            reserved.setdefault("devices", []).append(request)
    options = [*map(_gpu_option, requests), *map(_device_option, service.pop("devices", ()))]
    for volume in service.pop("volumes", ()):
        if is_gpu_path(volume.get("source", "")):
            options.append(CommandOption("--volume", volume["source"]))
        else:
            service.setdefault("volumes", []).append(volume)
    options += (CommandOption("--device-cgroup-rule", rule) for rule in service.pop("device_cgroup_rules", ()))
    options += (
        CommandOption("--env", f"{key}={value}")
        for key, value in service.get("environment", {}).items()
        if value is not None
    )
    service["environment"] = {name: value for name, value in service.get("environment", {}).items() if value is None}
    if "runtime" in service:
        options.append(CommandOption("--runtime", service.pop("runtime")))
    if service.get("privileged"):
        options.append(CommandOption("--privileged"))
    return options


def _apply_options(service: JsonObject, line: CommandLine) -> None:
    """Write options of `run` back into a service."""
    service["devices"] = line.values("--device")
    service["device_cgroup_rules"] = line.values("--device-cgroup-rule")
    service["environment"] |= dict(entry.split("=", 1) for entry in line.values("--env"))
    for runtime in line.values("--runtime"):
        service["runtime"] = runtime
    for fields in map(dict, map(read_fields, line.values("--gpus"))):
        capabilities = ["gpu", *filter(None, fields.get("capabilities", "").split(","))]
        reserved = service.setdefault("deploy", {}).setdefault("resources", {}).setdefault("reservations", {})
        request = {"driver": "nvidia", "device_ids": fields["device"].split(","), "capabilities": capabilities}
        reserved.setdefault("devices", []).append(request)


def confine_project(project: JsonObject, scope: ContainerScope, names: NameResolver) -> list[str]:
    """Restrict the output of `compose config` to the job, in place. Return warnings."""
    warnings, label, name = [], {engine_records.LABEL: scope.token}, project["name"]
    project["name"] = scope.name(name)
    for key, service in project.get("services", {}).items():
        gpu_rewriter = GpuOptionRewriter(
            CommandLine(_extract_gpu_options(service), []), scope.gpus, Path(scope.sysroot), "docker", os.environ
        )
        _apply_options(service, CommandLine(gpu_rewriter.options(), []))
        warnings += gpu_rewriter.warnings
        service["labels"] = service.get("labels", {}) | label
        lock_limit = {"soft": engine_records.file_lock_limit(scope.token), "hard": -1}
        service["ulimits"] = service.get("ulimits", {}) | {"locks": lock_limit}
        limit_service(service, scope)
        if "build" in service:  # its image would be named after the project
            service.setdefault("image", f"{name}-{key}")
        if given := service.get("container_name"):
            service["container_name"] = scope.adopt("container", given)
            for network, settings in service.get("networks", {}).items():
                service["networks"][network] = {
                    **(settings or {}),
                    "aliases": [*(settings or {}).get("aliases", ()), given],
                }
        for field in ("ipc", "network_mode", "pid"):
            if (other := service.get(field, "")).startswith("container:"):
                service[field] = f"container:{names.resolve('container', other.partition(':')[2])}"
    for network in project.get("networks", {}).values():
        if network.get("external"):
            network["name"] = names.resolve("network", network["name"])
        else:
            network |= {"name": scope.adopt("network", network["name"]), "labels": network.get("labels", {}) | label}
    for key, volume in project.get("volumes", {}).items():
        if not volume.get("external") and volume["name"] == f"{name}_{key}":  # one with a name of its own is shared
            volume |= {"name": scope.name(volume["name"]), "labels": volume.get("labels", {}) | label}
    return [*warnings, *names.warnings]


def _translate_paths(project: JsonObject, translator: MountTranslator, reaches_ports: bool) -> None:
    """Give the daemon its own paths for all that it mounts, in place. Compose itself reads the other files."""
    for service in project.get("services", {}).values():
        for volume in service.get("volumes", ()):
            if volume.get("type") == "bind":
                volume["source"] = translator.source(volume["source"])
        if reaches_ports:
            ports = service.get("ports", ())
            translator.reach_ports(f"{port.get('published')}:0/{port.get('protocol', 'tcp')}" for port in ports)
    mounted = [(entry, "file") for kind in ("secrets", "configs") for entry in project.get(kind, {}).values()]
    mounted += ((volume.get("driver_opts", {}), "device") for volume in project.get("volumes", {}).values())
    for entry, key in mounted:
        if key in entry:
            entry[key] = translator.source(entry[key])


def _restarts(service: JsonObject) -> bool:
    return service.get("restart", "no") != "no" or "restart_policy" in service.get("deploy", {})


def _started_services(project: JsonObject, words: Sequence[str]) -> list[JsonObject]:
    """Return the services that a call names, or else those with no profile, and all that they depend on."""
    services: dict[str, JsonObject] = project.get("services", {})
    names = [name for name in services if name in words[1:]]
    names = names or [name for name, service in services.items() if not service.get("profiles")]
    for name in names:  # the list grows meanwhile
        names += [other for other in services[name].get("depends_on", ()) if other in services and other not in names]
    return [services[name] for name in names]


def _read_project(compose: ContainerEngine, line: CommandLine) -> "subprocess.CompletedProcess[bytes]":
    """Run `compose config`.

    It gets the step's own HOME, for `~`, and every profile, since naming a service turns its profile on.
    """
    variables = {name: value for name, value in compose.variables.items() if name not in HOME_VARIABLES}
    piped = sys.stdin.buffer.read() if "-" in line.values(*_FILES) else b""
    for profiles in (["--profile", "*"], []):
        command = compose.command(*line.words(), *profiles, "config", "--format", "json")
        env = replace(compose, variables=variables).environment()
        if not (done := subprocess.run(command, input=piped, env=env, capture_output=True, check=False)).returncode:
            break
    return done


def _first_file_folder(line: CommandLine) -> str:
    files = [*line.values(*_FILES), *os.environ.get("COMPOSE_FILE", "").split(os.pathsep)]
    return os.path.dirname(os.path.abspath(files[0])) if files[0] else "."


def confine(
    scope: ContainerScope, engine: ContainerEngine, compose: ContainerEngine, args: Sequence[str]
) -> RewrittenCall:
    """Rewrite the arguments that follow `docker compose`. `engine` is the Docker that Compose uses."""
    line = split(args, _SWITCHES)
    words, line.operands = line.operands, []
    if not words or words[0] in _WITHOUT_CONTAINERS or "--help" in words[1:2]:
        return RewrittenCall(list(args), shows_names=words[:1] == ["ls"])
    if engine.kind != "docker":
        return RewrittenCall(list(args), [_UNSUPPORTED_WARNING])
    kept = [option for option in line.options if option.name not in (*_FILES, *_PROJECT)]
    if (read := _read_project(compose, line)).returncode:
        if compose.run("version", "--short").stdout.startswith("1."):
            return RewrittenCall(list(args), [_UNSUPPORTED_WARNING])
        name = [os.environ.get("COMPOSE_PROJECT_NAME"), *line.values(*_PROJECT)][-1]
        if not name or words[0] in _CREATING:
            raise StokerError(read.stderr.decode(errors="replace").strip())
        return RewrittenCall([*CommandLine(kept, [], _SWITCHES).words(), f"--project-name={scope.name(name)}", *words])
    project = json.loads(read.stdout)
    warnings = confine_project(project, scope, NameResolver(scope, engine))
    translator = MountTranslator(engine)
    _translate_paths(project, translator, reaches_ports=words[0] in _CREATING)
    copy = scope.path(f"compose-{os.urandom(4).hex()}.json")
    copy.write_text(json.dumps(project))
    kept += [CommandOption("--file", str(copy)), CommandOption("--project-name", project["name"])]
    if not line.values("--project-directory"):  # its .env may name profiles
        kept.append(CommandOption("--project-directory", _first_file_folder(line)))
    if words[0] == "run":
        run = split(words[1:], _RUN_SWITCHES)
        run.options = [
            CommandOption(option.name, scope.adopt("container", option.value))
            if option.name == "--name" and option.value
            else option
            for option in run.options
        ]
        words = ["run", *translator.arguments(run.words(), _RUN_SWITCHES)]
    warnings += translator.warnings
    if creates := words[0] in _CREATING:
        scope.register(engine, restarts=any(map(_restarts, project.get("services", {}).values())))
    if scope.records_usage:
        ContainerUsage(scope).note_call(engine, words, _started_services(project, words) if creates else ())
    return RewrittenCall(
        CommandLine(kept, words, _SWITCHES).words(), warnings if creates else [], shows_names=words[0] in _LISTING
    )
