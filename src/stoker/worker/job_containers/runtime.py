"""A job's use of the container engine."""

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
from stoker.containers import ledger, logins
from stoker.containers.claim import Claim
from stoker.containers.creation import confine
from stoker.containers.engine import PATIENCE, SLOW_PATIENCE, ContainerEngine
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


def fits_file(name: str, value: str) -> bool:
    """Whether the engines read the variable back from an `--env-file` as it is."""
    line = f"{name}={value}"
    return len(line) <= _MAX_FILE_LINE and not re.search(r"^#|^[^=]*\s|[\r\n\ud800-\udfff]", line)


class _Tail(LineReader):
    """Logs the engine's own output, and keeps its end."""

    def __init__(self, log: StepLog) -> None:
        super().__init__(log, lambda _: False)
        self.last = b""

    def feed(self, data: bytes) -> None:
        self.last = (self.last + data)[-_TAIL:]
        super().feed(data)


class ContainerRuntime:
    def __init__(
        self,
        spec: JobSpec,
        folders: JobFolders,
        claim: Claim,
        env: JobEnvironment,
        cancellation: JobCancellation,
        github: Mapping[str, Value],
    ) -> None:
        self.spec = spec
        self.folders = folders
        self.claim = claim
        self.env = env
        self.cancellation = cancellation
        self.settings = spec.containers
        self.github_login = (github["actor"], github["token"]) if github["token"] else None
        """The job's credentials for GitHub's own registry."""
        self.engine = logins.private(engines.find(self.settings.engine or ""), claim)
        claim.register(self.engine)
        self.ownership = FileOwnership(self.engine, folders)
        self.network = ""
        self._containers: set[str] = set()
        self.images: dict[str, str] = {}
        """The engine's name for each image or Dockerfile that the job has named."""

    def stream(
        self, engine: ContainerEngine, args: Sequence[str], log: StepLog, stop: Callable[[], object]
    ) -> str | None:
        """A long call, shown in the log. Gives the end of its output if it fails."""
        readers, root = (_Tail(log), _Tail(log)), str(self.folders.root)
        status = process.run(engine.command(*args), engine.environment(), root, readers, stop, _CLIENT_GRACE)
        if stop():
            raise Interrupted
        return b"\n".join(reader.last for reader in readers).decode(errors="replace") if status else None

    @contextmanager
    def passing(self, variables: Mapping[str, str]) -> Iterator[tuple[list[str], dict[str, str]]]:
        """The options and the client's environment that give a container these variables, with no value in a command.

        A file is preferred, since HOME, PATH or DOCKER_HOST in the client's own environment would mislead it.
        """
        for name, value in variables.items():
            if not name or "=" in name or "\0" in name + value:
                raise StokerError(f"the variable {name!r} cannot be set", "check the names and values under 'env'")
        unfit = {name: value for name, value in variables.items() if not fits_file(name, value)}
        for name in unfit if self.spec.untrusted else ():
            if not name.startswith(("INPUT_", "STATE_")):  # it would be the client's too, and could be LD_PRELOAD
                raise StokerError(f"the variable {name!r} cannot be set in a fork's job", "give it a plainer name")
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=self.claim.folder) as file:
            file.writelines(f"{name}={value}\n" for name, value in variables.items() if name not in unfit)
            file.flush()
            yield [f"--env-file={file.name}", *(f"--env={name}" for name in unfit)], self.engine.environment() | unfit

    def create(
        self, log: StepLog, what: str, options: Sequence[str], variables: Mapping[str, str], operands: Sequence[str]
    ) -> str:
        """Gives the id of a container that has only the job's GPUs, and goes when the job does."""
        proxies = {name: value for name, value in os.environ.items() if name.lower() in _PROXIES}
        variables = {"CI": "true", **proxies, **variables, "GITHUB_ACTIONS": "true"}
        # SELinux would otherwise deny the container the job's folders.
        unlabelled = ["--security-opt=label=disable"] * (self.engine.kind == "podman" and not self.spec.untrusted)
        with self.passing(variables) as (passed, env):
            # `--env NAME` reads the runner's environment, in which the job's GPUs are named.
            env = {name: value for name, value in env.items() if name not in self.env.gpu} | self.env.gpu
            args, warnings = confine([*unlabelled, *options, *passed, "--", *operands], self.claim, self.engine, env)
            for warning in warnings:
                log.annotate("warning", warning)
            done = replace(self.engine, variables={**self.engine.variables, **env}).run(
                "create", *args, timeout=SLOW_PATIENCE
            )
        if done.returncode:
            raise engine_error(f"cannot create {what}", done.stderr, StokerError)
        if done.stderr.strip():
            log.say(done.stderr.strip())
        self._containers.add(container := done.stdout.split()[-1])
        return container

    def start(self, container: str, what: str) -> None:
        if (done := self.engine.run("start", container, timeout=SLOW_PATIENCE)).returncode:
            raise engine_error(f"cannot start {what}", done.stderr, MachineError)

    def inspect(self, name: str, kind: str = "container") -> dict[str, Any]:
        """Empty if there is no such thing."""
        done = self.engine.run(kind, "inspect", "--", name, timeout=PATIENCE)
        if not done.returncode:
            return msgspec.json.decode(done.stdout, type=list[dict[str, Any]])[0]
        if re.search(
            r"no such (container|image|object)|not known|invalid reference|must be lowercase", done.stderr, re.I
        ):
            return {}
        raise engine_error(f"cannot inspect the {kind} {name}", done.stderr, MachineError)

    def remove(self, *containers: str) -> None:
        """What stays is tried again, and reported, by the job's clean-up."""
        at_once = ["--time=0"] * (self.engine.kind == "podman")
        self._containers.difference_update(containers)
        with suppress(MachineError):
            self.engine.run("rm", "--force", "--volumes", *at_once, *containers, timeout=PATIENCE)

    def remove_all(self) -> None:
        if self._containers:
            self.remove(*self._containers)

    def create_network(self, log: StepLog) -> None:
        """Docker has addresses for some thirty networks, and a large machine runs more jobs than that."""
        self.network, may_come_free = self.claim.adopt("network", "job-network"), True
        for attempt in itertools.count():
            done = self.engine.run("network", "create", "--label", self.claim.label, self.network, timeout=PATIENCE)
            if not done.returncode:
                return
            if "address pool" not in done.stderr or not may_come_free:
                raise engine_error("cannot create the job's network", done.stderr, MachineError)
            may_come_free = bool(self.engine.ask("network", "ls", "--quiet", f"--filter=label={ledger.LABEL}"))
            if may_come_free and not attempt:
                log.say("Waiting for a network, since other jobs have all of the engine's addresses")
            if self.cancellation.requested():
                raise Interrupted
            time.sleep(_NETWORK_PAUSE * may_come_free)

    def gateway(self) -> str:
        """The host's address on the job's network, or else on the engine's default one."""
        found = self.inspect(self.network or ("podman" if self.engine.kind == "podman" else "bridge"), "network")
        subnets = found.get("subnets") or found.get("IPAM", {}).get("Config") or ()
        return next(filter(None, (subnet.get("gateway") or subnet.get("Gateway") for subnet in subnets)), "")

    def socket_options(self) -> list[str]:
        """Mounts the engine's socket where GitHub does, if it has one."""
        if not self.settings.socket:
            return []
        if self.engine.kind == "podman":
            path = f"{os.environ.get('XDG_RUNTIME_DIR') if os.geteuid() else '/run'}/podman/podman.sock"
        else:
            address = self.engine.run("context", "inspect", "--format={{.Endpoints.docker.Host}}", timeout=PATIENCE)
            path = address.stdout.strip().removeprefix("unix://")
        return [f"--volume={path}:{_SOCKET}"] if Path(path).is_socket() else []
