"""Rewrites a `create` or `run` so that the new container has the job's GPUs, limits, names and label."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from stoker.containers import engine_records, runner_containers
from stoker.containers.arguments import CommandOption, MissingValueError, read_fields, split, write_fields
from stoker.containers.engine import ContainerEngine
from stoker.containers.gpu_devices import GpuOptionRewriter
from stoker.containers.job_scope import ContainerScope
from stoker.containers.logins import without_host_logins
from stoker.containers.names import BUILT_IN_NETWORKS, NameResolver
from stoker.containers.resource_limits import limit_options
from stoker.errors import StokerError

SWITCHES = frozenset(
    """-P -d -i -q -t --detach --disable-content-trust --env-host --http-proxy --infra --init --interactive
    --no-healthcheck --no-hostname --no-hosts --oom-kill-disable --passwd --privileged --publish-all --quiet --read-only
    --read-only-tmpfs --replace --rm --rmi --rootfs --share-parent --sig-proxy --tls-verify --tty --unsetenv-all
    --use-api-socket""".split()
)
"""The options of Docker and Podman that take no value."""

_NETWORK = ("--network", "--net")
_NAMESPACES = (*_NETWORK, "--cgroupns", "--ipc", "--pid", "--userns", "--uts")


def _rewrite_network(value: str, names: NameResolver, alias: str) -> list[CommandOption]:
    """Rewrite a `--network` value.

    On a user-defined network, the container gets the name that the job gave it as an alias.
    """
    if "=" in value.partition(":")[0]:
        fields = [(key, names.resolve("network", text) if key == "name" else text) for key, text in read_fields(value)]
        aliased = alias and dict(fields).get("name") not in BUILT_IN_NETWORKS
        return [CommandOption("--network", write_fields([*fields, *([("alias", alias)] if aliased else [])]))]
    name, colon, rest = value.partition(":")
    if name in (*BUILT_IN_NETWORKS, "ns", ""):
        return [CommandOption("--network", value)]
    network = CommandOption(
        "--network", ",".join(names.resolve("network", part) for part in name.split(",")) + colon + rest
    )
    return [network, CommandOption("--network-alias", alias)] if alias else [network]


def _translate_names(option: CommandOption, names: NameResolver, kind: str, alias: str) -> list[CommandOption]:
    """Translate the names of containers, networks and pods in one option, and record the volumes that it names."""
    value, scope = option.value or "", names.scope
    first, colon, rest = value.partition(":")
    if not value:
        return [option]
    if option.name == "--name":
        value = scope.adopt(kind, value)
    elif option.name in _NAMESPACES and first == "container":
        value = f"container:{names.resolve('container', rest)}"
    elif option.name in _NETWORK:
        return _rewrite_network(value, names, alias)
    elif option.name == "--link":
        value = f"{names.resolve('container', first)}:{rest or first}"
    elif option.name == "--volumes-from":
        value = names.resolve("container", first) + colon + rest
    elif option.name == "--requires":
        value = ",".join(names.resolve("container", part) for part in value.split(","))
    elif option.name == "--pod":
        value = f"new:{scope.adopt('pod', rest)}" if first == "new" else names.resolve("pod", value)
    elif option.name in ("-v", "--volume") and colon and "/" not in first:
        scope.adopt("volume", first)
    elif option.name == "--mount" and (fields := dict(read_fields(value))).get("type", "volume") == "volume":
        scope.adopt("volume", fields.get("source") or fields.get("src", ""))
    return [CommandOption(option.name, value)]


def confine(
    args: Sequence[str], scope: ContainerScope, engine: ContainerEngine, env: Mapping[str, str], kind: str = "container"
) -> tuple[list[str], list[str]]:
    """Rewrite the arguments that follow the subcommand, and return them with any warnings.

    `env` is the environment from which a bare `-e NAME` takes its value.
    """
    try:
        line = split(args, SWITCHES)
    except MissingValueError as error:
        raise StokerError(f"the option {error} needs a value") from None
    if scope.runner_caches:
        runner_containers.adapt_creation(line, scope.runner_caches, env)
    names = NameResolver(scope, engine)
    gpu_rewriter = GpuOptionRewriter(line, scope.gpus, Path(scope.sysroot), engine.kind, env)
    alias = "".join(line.values("--name")[-1:]).removeprefix("/")
    options = []
    for option in without_host_logins(gpu_rewriter.options(), scope, env):
        if option.name in ("-e", "--env") and option.value in engine.variables:  # the step's value, not the engine's
            options += (
                [CommandOption(option.name, f"{option.value}={env[option.value]}")] if option.value in env else []
            )
        elif kind == "container" or option.name != "--env":
            options += _translate_names(option, names, kind, alias)
    limit_warnings: list[str] = []
    if kind == "pod":
        line.operands = [scope.adopt(kind, name) for name in line.operands]
    else:
        options, limit_warnings = limit_options(options, scope, engine)
    line.options = [*options, CommandOption("--label", scope.label)]
    if engine.kind == "docker":
        line.options.append(CommandOption("--ulimit", f"locks={engine_records.file_lock_limit(scope.token)}:-1"))
        if set(line.values("--restart")) - {"no"}:
            scope.register(engine, restarts=True)
    return line.words(), list(dict.fromkeys([*gpu_rewriter.warnings, *names.warnings, *limit_warnings]))
