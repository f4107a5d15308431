"""Starts the helper that makes a throwaway root: directly if Stoker is root, and otherwise through Docker."""

import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import msgspec

from stoker.containers import engine as engines
from stoker.containers import engine_records, root_access
from stoker.containers.engine import CALL_TIMEOUT, ContainerEngine
from stoker.containers.shim_install import calling_code
from stoker.errors import MachineError
from stoker.sandbox import network, ssh_settings
from stoker.sandbox.layout import SandboxLayout
from stoker.throwaway_root import helper
from stoker.throwaway_root.helper import RootPlan

_HINT = (
    "give the runner an 'image', such as one built from Stoker's contrib/ubuntu-runner, or allow the real sudo with "
    "--allow-sudo or 'sudo = true'"
)
_SOCKETS = (
    *("/run/docker.sock", "/run/podman", "/run/munge", "/run/nvidia-persistenced", "/run/nvidia-fabricmanager"),
    *("/run/systemd/resolve", "/var/lib/sss/pipes"),
)
"""The host's services that a job may need. Through an overlay, no other socket answers."""
_SOCKET_VARIABLES = ("SSH_AUTH_SOCK", "XDG_RUNTIME_DIR")
_KINDS_OF_LIMIT = range(16)
_IMAGE = "localhost/stoker-empty"
"""It stays, since the container that uses it is removed only after the job."""
_CONTAINER_OPTIONS = (
    *("--pid=host", "--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined"),
    *(f"--cap-add={name}" for name in ("SYS_ADMIN", "SYS_PTRACE", "SYS_NICE", "IPC_LOCK")),
    "--device-cgroup-rule=c *:* rw",  # the sandbox's /dev has only the job's GPUs
)


def _refusal(cause: str) -> MachineError:
    return MachineError(f"a throwaway root needs Stoker to run as root or to have Docker, and {cause}", _HINT)


def _find_docker() -> ContainerEngine:
    """Return a Docker whose containers can be root on this machine."""
    program = engines.find_program("docker")
    if not program or engines.kind_of(program) != "docker":
        raise _refusal("Docker is not installed")
    docker = ContainerEngine("docker", (program,))
    if docker.is_down():
        raise _refusal("Docker does not answer this user")
    docker = docker.with_socket_address()
    if not docker.variables or docker.hides_its_processes(""):
        raise _refusal("Docker's daemon runs elsewhere")
    if "rootless" in docker.output("info", "--format={{.SecurityOptions}}", timeout=CALL_TIMEOUT):
        raise _refusal("this Docker is rootless")
    return docker


def throwaway_root_obstacle() -> MachineError | None:
    """Return why a sandbox cannot get a throwaway root here, or None."""
    try:
        if os.geteuid():
            _find_docker()
    except MachineError as error:
        return error
    return None


def _carried_paths(layout: SandboxLayout) -> list[str]:
    named = (os.environ.get(name, "") for name in _SOCKET_VARIABLES)
    paths = [*layout.hidden, *layout.view.lasting, *_SOCKETS, layout.view.docker_socket, *filter(os.path.isabs, named)]
    if os.geteuid():
        paths += ssh_settings.included_files()
    return [*paths, network.RESOLVER_SETTINGS] if layout.view.has_private_network else paths


def _through_docker(command: list[str], scope_folder: Path) -> tuple[list[str], dict[str, str]]:
    """Return the command line and variables that run a command as root, with this process's view of the files.

    The container does not carry the job's label, so the job's own `docker` neither lists nor removes it.
    """
    docker = _find_docker()
    scope_folder.mkdir(0o700, exist_ok=True)
    engine_records.append(engine_records.own_file(scope_folder), docker)  # so that root's files can be removed
    enter = ["nsenter", f"--target={os.getpid()}", "--mount", "--"]
    options = [*_CONTAINER_OPTIONS, f"--name=stoker-sudo-{os.urandom(4).hex()}"]
    if docker.run("image", "inspect", _IMAGE, timeout=CALL_TIMEOUT).returncode:
        root_access.import_empty_image(docker, _IMAGE)
    arguments = root_access.run_arguments(_IMAGE, options, [*enter, *command])
    return docker.command(*arguments), docker.environment()


def start(layout: SandboxLayout, pid: int, scope_folder: Path, tool_cache: Path) -> None:
    """Return once the sandbox whose first process is `pid` has its throwaway root. Raise MachineError if it cannot."""
    limits = {kind: resource.prlimit(pid, kind) for kind in _KINDS_OF_LIMIT}
    plan = RootPlan(
        pid, layout.folder, layout.view.root, _carried_paths(layout), layout.own_mounts, str(tool_cache), limits
    )
    code = calling_code(helper.__name__, msgspec.json.encode(plan).decode())
    command, env = [sys.executable, "-IBS", "-c", code], dict(os.environ)
    if os.geteuid():
        command, env = _through_docker(command, scope_folder)
    process = subprocess.Popen(
        command, env=env, cwd="/", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    timer = threading.Timer(CALL_TIMEOUT, process.kill)
    timer.start()
    assert process.stdout
    said: list[str] = []
    for line in process.stdout:
        if line.strip() == helper.READY:
            return timer.cancel()
        said += line.split()
    timer.cancel()
    cause = " ".join(said)[-500:] or f"there was no answer in {CALL_TIMEOUT:g} s"
    raise MachineError(f"the throwaway root could not be made: {cause}", _HINT)
