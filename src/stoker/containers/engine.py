"""Finds and calls Docker or Podman."""

import os
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct

from stoker.errors import MachineError
from stoker.sandbox.view import current_view

KINDS = ("docker", "podman")
PROGRAMS = (*KINDS, "docker-compose")
GLOBAL_SWITCHES = "-D --debug -h --noout -r --remote --syslog --tls --tlsverify --transient-store -v --version".split()
SHIM_MARK = "Stoker's shim"
CALL_TIMEOUT = 60.0
"""The timeout for a call that only queries or removes."""

START_TIMEOUT = 600.0
"""The timeout for a call that creates or starts a container, which can involve copying its image."""
PING_TIMEOUT = 5.0
"""The timeout for `docker version`, which a daemon answers at once however busy it is."""

_HEAD = 1024
_DEFAULT_SOCKET = "unix:///var/run/docker.sock"


class ContainerEngine(Struct, frozen=True):
    """How to call Docker or Podman."""

    kind: str
    program: tuple[str, ...]
    """The command up to its verb, with any options that choose a daemon."""
    variables: dict[str, str | None] = {}
    """Overrides for the caller's environment. None unsets a variable."""
    must_answer: bool = False
    """Whether only the engine can confirm that a job's containers are gone: either their processes cannot be seen from
    here, or it would restart them."""
    outside: tuple[str, ...] = ()
    """If `program` only calls a service outside the job's sandbox, the command that runs that service."""

    @property
    def address(self) -> tuple[str | None, ...]:
        """A value that is equal for two jobs' calls of the same daemon."""
        return (*self.program, self.variables.get("DOCKER_HOST"), self.variables.get("DOCKER_CONTEXT"))

    def command(self, *args: str) -> list[str]:
        return [*self.program, *args]

    def environment(self, base: Mapping[str, str] = os.environ) -> dict[str, str]:
        return {name: value for name, value in {**base, **self.variables}.items() if value is not None}

    def run(
        self, *args: str, input: str | None = None, timeout: float | None = None
    ) -> "subprocess.CompletedProcess[str]":
        try:
            return subprocess.run(
                self.command(*args),
                input=input or "",
                env=self.environment(),
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise MachineError(f"'{self.kind} {args[0]}' gave no answer in {timeout:g} seconds") from None
        except OSError as error:
            raise MachineError(f"cannot start {self.program[0]}: {error.strerror}") from None

    def output(self, *args: str, input: str | None = None, timeout: float | None = None) -> str:
        """Return a call's output. Raise MachineError if it fails."""
        done = self.run(*args, input=input, timeout=timeout)
        if done.returncode:
            raise MachineError(f"'{self.kind} {args[0]}' failed: {done.stderr.strip() or done.returncode}")
        return done.stdout.strip()

    def with_socket_address(self) -> "ContainerEngine":
        """Return the engine with its socket in place of a context, which would be removed with the job's folder."""
        if self.kind == "docker" and len(self.program) == 1:
            found = self.run("context", "inspect", "--format", "{{.Endpoints.docker.Host}}", timeout=CALL_TIMEOUT)
            if (host := found.stdout.strip()).startswith("unix://"):
                return ContainerEngine(self.kind, self.program, {"DOCKER_HOST": host, "DOCKER_CONTEXT": None})
        return self

    def is_down(self) -> bool:
        """Return whether Docker's daemon is stopped, hung or closed to this user. Podman has no daemon."""
        try:
            return self.kind == "docker" and self.run("version", timeout=PING_TIMEOUT).returncode != 0
        except MachineError:
            return True

    def daemon_pid(self) -> int | None:
        """Return the id of the process behind Docker's socket: 0 if that is in an outer PID namespace."""
        address = self.environment().get("DOCKER_HOST") or _DEFAULT_SOCKET
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address.removeprefix("unix://"))
            return connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
        return None

    def hides_its_processes(self, machines_host: str) -> bool:
        """Return whether this process cannot see the engine's containers, as when it is itself in a container.

        The engine must come from `with_socket_address`. `machines_host` is DOCKER_HOST as Stoker found it. A daemon at
        another network address was started by a job, and ends with the job.
        """
        address = self.variables.get("DOCKER_HOST") or _DEFAULT_SOCKET
        if self.kind != "docker" or not address.startswith("unix://"):
            return self.kind == "docker" and address == machines_host
        pid, view = self.daemon_pid(), current_view()
        if pid == 0 and view:  # it is the supervisor that will look for them
            return not view.supervisor_sees_all_processes
        return pid is not None and not os.access(f"/proc/{pid}/limits", os.R_OK)

    def list_words(self, *args: str, timeout: float = CALL_TIMEOUT) -> list[str]:
        """Return the words of a listing."""
        return self.output(*args, timeout=timeout).split()


def _head(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(_HEAD)
    except OSError:
        return b""


def is_shim(path: str) -> bool:
    return SHIM_MARK.encode() in _head(path)


def find_program(name: str, path: str | None = None) -> str | None:
    """Return the first program of that name on PATH that is not a shim."""
    for folder in (os.environ.get("PATH", os.defpath) if path is None else path).split(os.pathsep):
        program = f"{folder or os.curdir}/{name}"
        if os.access(program, os.X_OK) and os.path.isfile(program) and not is_shim(program):
            return os.path.abspath(program)
    return None


def kind_of(program: str) -> str:
    """Return "docker" or "podman". The podman-docker package installs a `docker` that is a link to Podman, or a
    wrapper.
    """
    head = _head(program)
    is_podman = "podman" in os.path.basename(os.path.realpath(program)) or (head[:2] == b"#!" and b"/podman " in head)
    return "podman" if is_podman or os.path.basename(program) == "podman" else "docker"


def find(kind: str = "") -> ContainerEngine:
    """Return the engine of the given kind, or else the first that is installed."""
    for name in (kind,) if kind else KINDS:
        if program := find_program(name):
            return ContainerEngine(kind_of(program), (program,))
    wanted = kind.title() or "Docker or Podman"
    packages = {"docker": "docker.io", "podman": "podman"}.get(kind, "docker.io' or 'apt install podman")
    raise MachineError(
        f"the job needs {wanted}, and {'it is not' if kind else 'neither is'} on PATH",
        f"install {'it' if kind else 'one'}, on Debian or Ubuntu with 'apt install {packages}'",
    )
