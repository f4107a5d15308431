"""Gives a job a private copy of the user's registry logins, contexts and plugins. Its changes end with it."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from stoker.containers.arguments import CommandOption
from stoker.containers.engine import ContainerEngine, find
from stoker.containers.job_scope import HOME_VARIABLES, LOGIN_VARIABLES, ContainerScope
from stoker.errors import StokerError
from stoker.files import read_text
from stoker.gpu.locks import LockFile

_DOCKER_HUB = ("https://index.docker.io/v1/", "index.docker.io", "docker.io", "registry-1.docker.io")


class _EngineSettings(msgspec.Struct, rename="camel"):
    """The parts of an engine's settings that are changed here. The rest is copied unchanged."""

    auths: dict[str, Any] | None = None
    cred_helpers: dict[str, str] | None = None
    cli_plugins_extra_dirs: list[str] | None = None


def _read_settings(path: Path) -> dict[str, Any]:
    if not os.access(path, os.R_OK):
        return {}
    try:
        found = json.loads(read_text(path).strip() or "{}")
    except json.JSONDecodeError as error:
        raise StokerError(f"{path}:{error.lineno}: {error.msg}", "correct the file, or remove it") from None
    try:
        msgspec.convert(found, _EngineSettings)
    except msgspec.ValidationError as error:
        raise StokerError(f"{path}: {error}", "correct the file, or remove it") from None
    return dict(found)


def _write_settings(path: Path, settings: dict[str, Any]) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.touch(0o600)
    draft.write_text(json.dumps(settings, indent=1))
    draft.replace(path)


def _merge(*files: Path) -> dict[str, Any]:
    """Merge settings files. Later files win, entry by entry."""
    settings: dict[str, Any] = {}
    for file in files:
        for key, value in _read_settings(file).items():
            both = isinstance(value, dict) and isinstance(settings.get(key), dict)
            settings[key] = settings[key] | value if both else value
    return settings


def _user_docker_folder(scope: ContainerScope) -> Path:
    return Path(scope.user["DOCKER_CONFIG"] or f"{scope.user['HOME']}/.docker")


def _seed_docker(scope: ContainerScope, target: Path) -> None:
    user = _user_docker_folder(scope)
    target.mkdir(0o700, parents=True, exist_ok=True)
    settings = _merge(user / "config.json", target / "config.json")
    plugins = [target / "cli-plugins", *(settings.get("cliPluginsExtraDirs") or ()), user / "cli-plugins"]
    _write_settings(target / "config.json", settings | {"cliPluginsExtraDirs": list(map(str, plugins))})
    for name in ("contexts", "buildx/instances"):
        with suppress(OSError):
            shutil.copytree(user / name, target / name, dirs_exist_ok=True)
    for name in ("ca.pem", "cert.pem", "key.pem", "buildx/current"):
        with suppress(OSError):
            shutil.copy(user / name, target / name)


def _seed_podman(scope: ContainerScope, target: Path) -> None:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    usual = [
        _user_docker_folder(scope) / "config.json",
        Path(scope.user["XDG_CONFIG_HOME"] or f"{scope.user['HOME']}/.config", "containers/auth.json"),
        Path(f"{runtime}/containers" if runtime else f"/run/containers/{os.getuid()}", "auth.json"),
    ]
    chosen = scope.user["REGISTRY_AUTH_FILE"]
    settings = _merge(Path(chosen)) if chosen else _merge(*usual)
    _write_settings(target, {key: settings.get(key) or {} for key in ("auths", "credHelpers")})


def _docker_folder(scope: ContainerScope) -> Path:
    """Return the job's Docker settings folder: in its HOME, where other tools look, unless `keep` linked that to the
    user's.
    """
    if scope.home and not os.path.islink(folder := Path(scope.home, ".docker")):
        return folder
    return scope.path("docker")


def with_private_logins(engine: ContainerEngine, scope: ContainerScope) -> ContainerEngine:
    """Return the engine with the job's private logins.

    It gets the user's real HOME, since credential helpers and Podman's images are there.
    """
    variables = dict(engine.variables)
    if scope.home and os.environ.get("HOME") == scope.home:
        variables |= {name: scope.user[name] for name in HOME_VARIABLES}
    if engine.kind == "docker":
        name, place, seed = "DOCKER_CONFIG", _docker_folder(scope), _seed_docker
    else:
        name, place, seed = "REGISTRY_AUTH_FILE", scope.path("auth.json"), _seed_podman
    if os.environ.get(name) in (None, "", scope.user[name], str(place)):  # otherwise the step chose a place itself
        with LockFile(scope.path(f"{engine.kind}.seeded"), 0o600) as lock:
            lock.take(wait=True)
            if not (lock.read(bool) and place.exists()):
                seed(scope, place)
                lock.write(True)
        variables[name] = str(place)
    return replace(engine, variables=variables)


def variables_for_other_tools(scope: ContainerScope) -> dict[str, str]:
    """Return the variables that lead tools such as Helm and Skopeo to the private logins of a job with no private HOME.

    The engine is Docker if the machine has it. Settings that cannot be read are reported when the job calls it.
    """
    with suppress(StokerError):
        variables = with_private_logins(find(), scope).variables
        return {name: value for name in LOGIN_VARIABLES if (value := variables.get(name))}
    return {}


def without_host_logins(
    options: list[CommandOption], scope: ContainerScope, env: Mapping[str, str]
) -> list[CommandOption]:
    """Drop a bare `-e DOCKER_CONFIG` that names the job's private logins, unless another option mounts them.

    GitHub's runner passes every variable to a container in this way, where the path would lead nowhere.
    """
    if any(scope.folder in (option.value or "") for option in options):
        return options
    private = [name for name in LOGIN_VARIABLES if env.get(name, "").startswith(scope.folder)]
    return [option for option in options if not (option.name in ("-e", "--env") and option.value in private)]


def bypass_keychain(engine: ContainerEngine, registry: str) -> None:
    """Turn off credential helpers for a registry, so that a login or logout does not change the user's own keychain."""
    host = registry.rpartition("://")[2].partition("/")[0]
    names = _DOCKER_HUB if not host or host in _DOCKER_HUB else (host, f"http://{host}", f"https://{host}", registry)
    if folder := engine.variables.get("DOCKER_CONFIG"):
        path = Path(folder, "config.json")
        settings = _read_settings(path)
        if settings.get("credsStore") or settings.get("credHelpers"):  # to Docker, no name means the file itself
            _write_settings(
                path, settings | {"credHelpers": (settings.get("credHelpers") or {}) | dict.fromkeys(names, "")}
            )
    elif file := engine.variables.get("REGISTRY_AUTH_FILE"):
        path = Path(file)
        settings = _read_settings(path)
        helpers = {key: value for key, value in settings.get("credHelpers", {}).items() if key not in names}
        _write_settings(path, settings | {"credHelpers": helpers})


class LoginError(StokerError):
    """The engine could not log in to a registry."""

    def __init__(self, registry: str, engine_output: str) -> None:
        super().__init__(f"cannot log in to {registry or 'Docker Hub'}: {engine_output}", "check the credentials")
        self.engine_output = engine_output


def login(engine: ContainerEngine, registry: str, user: str, password: str) -> None:
    """Log in with an engine that has the job's private logins. An empty `registry` means Docker Hub."""
    bypass_keychain(engine, registry)
    done = engine.run("login", f"--username={user}", "--password-stdin", "--", registry or "docker.io", input=password)
    if done.returncode:
        raise LoginError(registry, done.stderr.strip())
