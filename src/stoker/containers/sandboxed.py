"""Adapts the calls that a job makes in its sandbox to an engine that runs outside it.

Without this, a mount of the workspace or of /tmp would silently be an empty folder.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from stoker.containers.arguments import CommandOption, MissingValueError, read_fields, split, write_fields
from stoker.containers.engine import GLOBAL_SWITCHES, ContainerEngine
from stoker.sandbox.requests import DOCKER_SOCKET, SUDO_SOCKET, StartPodman, ask_supervisor
from stoker.sandbox.view import SandboxView, current_view, is_within, rebase

_REMOTE_OPTIONS = ("-r", "--remote", "--url", "-c", "--connection")
_CLIENT_OPTIONS = ("-D", "--debug", "-h", "--help", "--log-level", "--noout", "-v", "--version")
_UNMAPPED_GROUP = "65534"
_KEEP_GROUPS = CommandOption("--annotation", "run.oci.keep_original_groups=1")
"""What `--group-add keep-groups` stands for. Podman refuses that option in a call to its service."""
_FIXED_PORTS = re.compile(r"(?:.*:)?(\d+)(?:-(\d+))?:[\d-]+(?:/tcp)?")


def _view_for(engine: ContainerEngine) -> SandboxView | None:
    """Return None outside a sandbox, and for a daemon that the job itself has started in it."""
    view = current_view()
    return None if view and engine.kind == "docker" and engine.daemon_pid() else view


def path_for_engine(engine: ContainerEngine, path: str) -> str:
    view = _view_for(engine)
    return view.on_host(path) if view else path


def _on_host(word: str, view: SandboxView) -> str:
    """Translate a word that is a path, or an address such as `unix:///tmp/docker.sock`."""
    scheme, separator, path = word.rpartition("://")
    return scheme + separator + (rebase(path, view.host_paths) or path)


def reachable(engine: ContainerEngine) -> ContainerEngine:
    """Return an engine that works from here. Podman cannot run in a sandbox, so the job gets a service outside."""
    view = current_view() if engine.kind == "podman" else None
    if not view or os.environ.get("CONTAINER_HOST") or os.environ.get("CONTAINER_CONNECTION"):
        return engine
    program, line = engine.program[0], split(engine.program[1:], GLOBAL_SWITCHES)
    if line.named(*_REMOTE_OPTIONS):
        return engine
    for_client = line.named(*_CLIENT_OPTIONS)
    line.options = [option for option in line.options if option not in for_client]
    request = StartPodman(tuple(_on_host(word, view) for word in (program, *line.words())))
    ask_supervisor(view, request)
    line.options = [*for_client, CommandOption("--url", f"unix://{view.root}/{request.socket_name}")]
    return replace(engine, program=(program, *line.words()), outside=request.command)


def for_supervisor(engine: ContainerEngine) -> ContainerEngine:
    """Return the engine as the supervisor must call it once the sandbox is gone."""
    if not (view := _view_for(engine)):
        return engine
    program = engine.outside or tuple(_on_host(word, view) for word in engine.program)
    variables = {name: value and _on_host(value, view) for name, value in engine.variables.items()}
    return replace(engine, program=program, variables=variables, outside=())


def _was_changed_in_throwaway_root(view: SandboxView, path: str) -> bool:
    """Only the file or folder itself is looked at, and not what is deeper in it."""
    lasting = (*view.host_paths, *view.lasting, "/dev", "/proc", "/sys", "/run")
    with suppress(OSError):
        is_newer = os.stat(path).st_ctime >= os.stat(f"{view.root}/{SUDO_SOCKET}").st_mtime
        return is_newer and not any(is_within(os.path.realpath(path), folder) for folder in lasting)
    return False


class MountTranslator:
    """Translates the options of one call that creates a container or a volume."""

    def __init__(self, engine: ContainerEngine) -> None:
        self.warnings: list[str] = []
        self._engine = engine
        self._view = _view_for(engine)

    def source(self, path: str) -> str:
        """Return the engine's path for what is mounted. A volume's name stays as it is."""
        if not self._view or not path.startswith(("/", ".")):
            return path
        if os.path.realpath(path) == self._view.docker_socket:  # a client in the container will name the job's paths
            return self._view.on_host(f"{self._view.root}/{DOCKER_SOCKET}")
        if path.rstrip("/") != "/dev/shm" and is_within(path, "/dev/shm") and not rebase(path, self._view.host_paths):
            self.warnings.append(f"The container gets the host's {path}, and not the job's. Use a folder in /tmp.")
        if _was_changed_in_throwaway_root(self._view, path):
            cause = "what the job wrote there is only in its throwaway root"
            self.warnings.append(f"The container gets the host's {path}: {cause}. Use the workspace or /tmp.")
        return self._view.on_host(path)

    def _translate(self, option: CommandOption, view: SandboxView) -> list[CommandOption]:
        value = option.value or ""
        match option.name:
            case "-v" | "--volume" if ":" in value:
                source, _, rest = value.partition(":")
                value = f"{self.source(source)}:{rest}"
            case "--mount":
                fields = read_fields(value)
                value = write_fields(
                    (key, self.source(text) if key in ("src", "source") else text) for key, text in fields
                )
            case "-o" | "--opt" if value.startswith("device=/"):
                value = f"device={self.source(value.removeprefix('device='))}"
            case "--group-add" if value == _UNMAPPED_GROUP and view.groups:  # from `stat -c %g /dev/kfd` or `id -G`
                return [CommandOption(option.name, str(group)) for group in view.groups]
            case "--group-add" if value == "keep-groups" and self._engine.outside:
                return [_KEEP_GROUPS]
            case _:
                return [option]
        return [CommandOption(option.name, value)]

    def arguments(self, args: Sequence[str], switches: Iterable[str], mixed: bool = False) -> list[str]:
        """Translate the arguments that follow the subcommand, and let the job reach the ports that they publish."""
        if view := self._view:
            with suppress(MissingValueError):
                line = split(args, list(switches), mixed)
                line.options = [new for option in line.options for new in self._translate(option, view)]
                self.reach_ports(line.values("-p", "--publish"))
                return line.words()
        return list(args)

    def reach_ports(self, mappings: Iterable[str]) -> None:
        """In a private network, make the host's ports in mappings such as `8080:80` reachable at `localhost`."""
        if self._view and self._view.has_private_network:
            from stoker.sandbox.network import reach_host_port

            for port in _host_ports(mappings):
                reach_host_port(self._view, port, port)


def _host_ports(mappings: Iterable[str]) -> Iterator[int]:
    for mapping in mappings:
        if fixed := _FIXED_PORTS.fullmatch(mapping):
            yield from range(max(1, int(fixed[1])), min(int(fixed[2] or fixed[1]), 65535) + 1)
