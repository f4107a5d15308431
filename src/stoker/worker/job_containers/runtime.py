"""A job's calls of the container engine: creating, starting, inspecting and removing containers and its network."""

import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from stoker.containers import engine as engines
from stoker.containers import engine_records, logins, sandboxed
from stoker.containers.creation import SWITCHES, confine
from stoker.containers.engine import CALL_TIMEOUT, START_TIMEOUT, ContainerEngine
from stoker.containers.job_scope import ContainerScope
from stoker.errors import MachineError, StokerError
from stoker.expressions.values import Value
from stoker.protocol.spec import JobSpec
from stoker.worker import process
from stoker.worker.cancellation import Interrupted, JobCancellation
from stoker.worker.environment import JobEnvironment
from stoker.worker.job_containers.engine_errors import engine_error
from stoker.worker.job_containers.ownership import FileOwnership
from stoker.worker.output.line_reader import LineReader
from stoker.worker.output.step_log import StepLog
from stoker.worker.workspace import JobFolders

_SOCKET = "/var/run/docker.sock"
_PROXIES = ("http_proxy", "https_proxy", "no_proxy")
_MAX_FILE_LINE = 16_000  # characters; the engines read lines of up to 64 KiB
_TAIL = 4096
_CLIENT_GRACE = 1.0
_NETWORK_PAUSE = 1.0


def fits_env_file(name: str, value: str) -> bool:
    """Return whether the engines read the variable back unchanged from an `--env-file`."""
    line = f"{name}={value}"
    return len(line) <= _MAX_FILE_LINE and not re.search(r"^#|^[^=]*\s|[\r\n\ud800-\udfff]", line)


class _TailReader(LineReader):
    """Logs the engine's own output, and keeps the end of it."""

    def __init__(self, log: StepLog) -> None:
        super().__init__(log, lambda _: False)
        self.last = b""

    def feed(self, data: bytes) -> None:
        self.last = (self.last + data)[-_TAIL:]
        super().feed(data)


class ContainerRuntime:
    """The container engine, as one job uses it."""

    def __init__(
        self,
        spec: JobSpec,
        folders: JobFolders,
        scope: ContainerScope,
        env: JobEnvironment,
        cancellation: JobCancellation,
        github: Mapping[str, Value],
    ) -> None:
        self.spec = spec
        self.folders = folders
        self.scope = scope
        self.env = env
        self.cancellation = cancellation
        self.settings = spec.containers
        self._github = github
        self.engine = sandboxed.reachable(logins.with_private_logins(engines.find(self.settings.engine or ""), scope))
        scope.register(self.engine)
        self.ownership = FileOwnership(self.engine, folders)
        self.network = ""
        self._containers: set[str] = set()
        self.images: dict[str, str] = {}
        """The engine's name for each image or Dockerfile that the job has named."""

    @property
    def github_login(self) -> tuple[str, str] | None:
        """The job's credentials for GitHub's own registry. The token may have been renewed since the last call."""
        return (self._github["actor"], self._github["token"]) if self._github["token"] else None

    def stream(
        self, engine: ContainerEngine, args: Sequence[str], log: StepLog, stop: Callable[[], object]
    ) -> str | None:
        """Make a long call and show its output in the log.

        Return the end of the output if it fails, and otherwise None.
        """
        readers, root = (_TailReader(log), _TailReader(log)), str(self.folders.root)
        status = process.run(engine.command(*args), engine.environment(), root, readers, stop, _CLIENT_GRACE)
        if stop():
            raise Interrupted
        return b"\n".join(reader.last for reader in readers).decode(errors="replace") if status else None

    @contextmanager
    def pass_variables(self, variables: Mapping[str, str]) -> Iterator[tuple[list[str], dict[str, str]]]:
        """Provide the options and client environment that pass variables to a container, with no value on a command
        line.

        A file is preferred, since HOME, PATH or DOCKER_HOST in the client's own environment would mislead it.
        """
        for name, value in variables.items():
            if not name or "=" in name or "\0" in name + value:
                raise StokerError(f"the variable {name!r} cannot be set", "check the names and values under 'env'")
        unfit = {name: value for name, value in variables.items() if not fits_env_file(name, value)}
        for name in unfit:
            # The engine's client on the host would get the variable too, and it could be LD_PRELOAD.
            if self.spec.untrusted and not name.startswith(("INPUT_", "STATE_")):
                raise StokerError(f"the variable {name!r} cannot be set in a fork's job", "give it a plainer name")
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=self.scope.folder) as file:
            file.writelines(f"{name}={value}\n" for name, value in variables.items() if name not in unfit)
            file.flush()
            yield [f"--env-file={file.name}", *(f"--env={name}" for name in unfit)], self.engine.environment() | unfit

    def create(
        self, log: StepLog, what: str, options: Sequence[str], variables: Mapping[str, str], operands: Sequence[str]
    ) -> str:
        """Create a container that has only the job's GPUs and is removed with the job. Return its id."""
        proxies = {name: value for name, value in os.environ.items() if name.lower() in _PROXIES}
        variables = {"CI": "true", **proxies, **variables, "GITHUB_ACTIONS": "true"}
        # SELinux would otherwise deny the container the job's folders.
        unlabelled = (
            ["--security-opt=label=disable"] if self.engine.kind == "podman" and not self.spec.untrusted else []
        )
        with self.pass_variables(variables) as (passed, env):
            # `--env NAME` reads the runner's environment, in which the job's GPUs are named.
            env = {name: value for name, value in env.items() if name not in self.env.gpu} | self.env.gpu
            args, warnings = confine([*unlabelled, *options, *passed, "--", *operands], self.scope, self.engine, env)
            translator = sandboxed.MountTranslator(self.engine)
            args = translator.arguments(args, SWITCHES)
            for warning in warnings + translator.warnings:
                log.annotate("warning", warning)
            done = replace(self.engine, variables={**self.engine.variables, **env}).run(
                "create", *args, timeout=START_TIMEOUT
            )
        if done.returncode:
            raise engine_error(f"cannot create {what}", done.stderr, StokerError)
        if done.stderr.strip():
            log.say(done.stderr.strip())
        container = done.stdout.split()[-1]
        self._containers.add(container)
        return container

    def start(self, container: str, what: str) -> None:
        if (done := self.engine.run("start", container, timeout=START_TIMEOUT)).returncode:
            raise engine_error(f"cannot start {what}", done.stderr, MachineError)

    def inspect(self, name: str, kind: str = "container") -> dict[str, Any]:
        """Return the engine's description of an object, or an empty dict if it does not exist."""
        done = self.engine.run(kind, "inspect", "--", name, timeout=CALL_TIMEOUT)
        if not done.returncode:
            return msgspec.json.decode(done.stdout, type=list[dict[str, Any]])[0]
        if re.search(
            r"no such (container|image|object)|not known|invalid reference|must be lowercase", done.stderr, re.I
        ):
            return {}
        raise engine_error(f"cannot inspect the {kind} {name}", done.stderr, MachineError)

    def remove(self, *containers: str) -> None:
        """Remove containers. The job's clean-up retries and reports any that remain."""
        no_grace = ["--time=0"] if self.engine.kind == "podman" else []
        self._containers.difference_update(containers)
        with suppress(MachineError):
            self.engine.run("rm", "--force", "--volumes", *no_grace, *containers, timeout=CALL_TIMEOUT)

    def remove_all(self) -> None:
        if self._containers:
            self.remove(*self._containers)

    def create_network(self, log: StepLog) -> None:
        """Create the job's network, waiting while other jobs hold all addresses.

        Docker has addresses for about thirty networks, and a large machine runs more jobs than that.
        """
        self.network, others_hold_networks = self.scope.adopt("network", "job-network"), True
        for retries in itertools.count():
            done = self.engine.run("network", "create", "--label", self.scope.label, self.network, timeout=CALL_TIMEOUT)
            if not done.returncode:
                return
            if "address pool" not in done.stderr or not others_hold_networks:
                raise engine_error("cannot create the job's network", done.stderr, MachineError)
            others_hold_networks = bool(
                self.engine.list_words("network", "ls", "--quiet", f"--filter=label={engine_records.LABEL}")
            )
            if others_hold_networks and not retries:
                log.say("Waiting for a network, since other jobs have all of the engine's addresses")
            if self.cancellation.requested():
                raise Interrupted
            if others_hold_networks:
                time.sleep(_NETWORK_PAUSE)

    def gateway(self) -> str:
        """Return the host's address on the job's network, or else on the engine's default network."""
        found = self.inspect(self.network or ("podman" if self.engine.kind == "podman" else "bridge"), "network")
        subnets = found.get("subnets") or found.get("IPAM", {}).get("Config") or ()
        return next(filter(None, (subnet.get("gateway") or subnet.get("Gateway") for subnet in subnets)), "")

    def socket_options(self) -> list[str]:
        """Return the options that mount the engine's socket where GitHub does, if the engine has one."""
        if not self.settings.socket:
            return []
        if self.engine.kind == "podman":
            path = f"{os.environ.get('XDG_RUNTIME_DIR') if os.geteuid() else '/run'}/podman/podman.sock"
        else:
            address = self.engine.run("context", "inspect", "--format={{.Endpoints.docker.Host}}", timeout=CALL_TIMEOUT)
            path = address.stdout.strip().removeprefix("unix://")
        return [f"--volume={path}:{_SOCKET}"] if Path(path).is_socket() else []
