"""Works out, on the host, what a sandbox shows and what it hides."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import msgspec
import platformdirs
from msgspec import Struct

import stoker
from stoker.config.files import KEY_VARIABLE
from stoker.config.home import store_paths
from stoker.errors import MachineError, StokerError
from stoker.gpu import visibility
from stoker.gpu.locks import lock_folder, shared_folder
from stoker.gpu.model import Gpu
from stoker.sandbox import gpus as sandbox_gpus
from stoker.sandbox.view import SandboxView, current_view, is_within, outermost, possible_roots

TMP, SHARED_MEMORY, VAR_TMP = "/tmp", "/dev/shm", "/var/tmp"

_TEMPORARY_ENTRY = re.compile(r"(?:^|[\s:;,=]|://)((?:/tmp|/dev/shm|/var/tmp)/[^/\s:;,]+)")
_NOT_FOR_THE_JOB = ("PWD", "OLDPWD", "_", "TMPDIR", "TMP", "TEMP")
_FIRST_PID_NAMESPACE = "pid:[4026531836]"


class SandboxRequest(Struct, frozen=True):
    """What one job or command needs of its sandbox."""

    folder: Path
    """The job's own folder on the host."""
    store: Path
    gpus: Sequence[Gpu]
    hides_gpus: bool = True
    """False where the job has GPUs that Stoker cannot identify."""
    shared: Sequence[Path] = ()
    """Folders that the job must reach, even if they lie in the store or in /tmp."""
    read_only: Sequence[Path] = ()
    """Folders that the job must reach likewise, and must not change."""
    private: Sequence[str] = ()
    """Files that the job must not read, besides the store and the user's configuration."""
    variables: Mapping[str, str] = {}
    """What the job gets besides this process's environment."""
    private_network: bool = False
    lasting: Sequence[str] = ()
    """More folders in which writes must last under a throwaway root."""
    working_folder: Path | None = None
    """The folder of the host in which the payload starts, if it does not start in its own."""


class SandboxLayout(Struct, frozen=True):
    """The mounts of a sandbox. Whatever is not listed is as on the host."""

    view: SandboxView
    folder: str
    """The job's own folder on the host. It appears at `view.root`, and its `tmp` at /tmp."""
    hidden_devices: dict[str, list[str]]
    temporary: dict[str, str]
    """The entries of the host's /tmp and /dev/shm that stay reachable, each with the place where it is mounted."""
    hidden: list[str]
    needed: list[str]
    """What stays visible at its own path, although it may lie in something hidden."""
    own_mounts: list[str]
    """The mounts in which the payload's working directory usually lies. They outlast a change of the root."""
    read_only: list[str]


def _real_path(path: str) -> str:
    """Follow the links in a path. The kernel does that several times faster than `os.path.realpath`."""
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return path
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


@cache
def own_code() -> tuple[str, ...]:
    """Return the folders from which Stoker's worker and shims load code."""
    folders = [sys.prefix, sys.base_prefix, *(os.path.dirname(package.__path__[0]) for package in (stoker, msgspec))]
    return tuple({*folders, *map(os.path.realpath, folders)})


@cache
def _users_private_paths() -> tuple[str, ...]:
    """Return where this user keeps Stoker's configuration and keys, and the store that is used by default."""
    found = [
        platformdirs.user_config_dir("stoker"),
        os.path.join(platformdirs.user_state_dir("stoker"), "trusted"),
        platformdirs.user_data_dir("stoker"),
        os.environ.get(KEY_VARIABLE),
    ]
    return tuple(os.path.realpath(path) for path in found if path)


def _entries_named_by(values: Iterable[str]) -> Iterator[str]:
    for value in values:
        if "/tmp/" in value or "/shm/" in value:
            yield from _TEMPORARY_ENTRY.findall(value)


@cache
def _inherited_entries() -> frozenset[str]:
    """Return the entries of the temporary folders that every job of this process needs, such as ssh-agent's socket."""
    values = [value for name, value in os.environ.items() if name not in _NOT_FOR_THE_JOB]
    usual = ["/tmp/nvidia-mps", f"/tmp/krb5cc_{os.getuid()}", *(["/tmp/.X11-unix"] if "DISPLAY" in os.environ else [])]
    return frozenset([*usual, *_entries_named_by(values)])


def _entry_that_holds(path: str) -> Iterator[str]:
    for folder in (TMP, SHARED_MEMORY, VAR_TMP):
        if path.startswith(f"{folder}/"):
            yield f"{folder}/{path[len(folder) + 1 :].partition('/')[0]}"


def fill_caches() -> None:
    """Work out what is the same for every sandbox of this process and its forks."""
    own_code()
    _users_private_paths()
    _inherited_entries()


def _choose_root(needed: Sequence[str], outer: SandboxView | None) -> str:
    """Return the first possible root that covers neither an outer sandbox nor anything that the job needs."""
    for root in possible_roots():
        if (not outer or root > outer.root) and not any(is_within(path, root) for path in needed):
            return root
    raise MachineError("there are too many sandboxes inside each other", "set 'sandbox = false' for the innermost")


def _docker_socket(variables: Mapping[str, str]) -> str:
    address = variables.get("DOCKER_HOST") or os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    path = address.removeprefix("unix://")
    return _real_path(path) if path != address and os.access(path, os.W_OK) else ""


def _view(
    request: SandboxRequest, outer: SandboxView | None, root: str, paths: dict[str, str], lasting: list[str]
) -> SandboxView:
    if outer:
        paths = outer.host_paths | {inside: outer.on_host(outside) for inside, outside in paths.items()}
    return SandboxView(
        root,
        paths,
        lasting,
        outer.host_gpu_variables if outer else visibility.variables_for(request.gpus),
        outer.groups if outer else os.getgroups(),
        _docker_socket(request.variables),
        request.private_network,
        os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE and os.access("/proc/1/limits", os.R_OK),
    )


def _working_folders(request: SandboxRequest) -> list[str]:
    """Return the folder of the host in which the payload starts, if it needs a mount of its own."""
    folder = str(request.working_folder or "/")
    if folder in (TMP, SHARED_MEMORY):
        raise StokerError(f"a sandbox has a {folder} of its own, so it cannot start there", "change to another folder")
    return [] if folder == "/" else [folder]


def _needed_paths(request: SandboxRequest) -> list[str]:
    """Return what the payload must reach, both as it is named and with its links followed."""
    locks = lock_folder()
    if os.access(locks.parent, os.W_OK):  # the shims record there which engines the job uses
        shared_folder(locks)
    named = [*map(str, (request.folder, locks, *request.shared, *request.read_only)), *_working_folders(request)]
    existing = [path for path in named if os.path.exists(path) and path not in (TMP, SHARED_MEMORY)]
    return sorted({*existing, *map(_real_path, existing), *own_code()})


def _hidden_paths(request: SandboxRequest, needed: Sequence[str]) -> list[str]:
    private = [*store_paths(request.store), *map(os.path.expanduser, request.private)]
    real = {*_users_private_paths(), *map(_real_path, private)}
    return outermost(path for path in real if os.path.exists(path) and path not in needed)


def _temporary_entries(request: SandboxRequest, needed: Sequence[str], root: str) -> dict[str, str]:
    """Return the entries of the host's temporary folders that the job must reach, and where each is mounted.

    One that only a variable names is mounted elsewhere and linked to, so that `rm -rf /tmp/*` removes just the link.
    """
    named = {*_inherited_entries(), *_entries_named_by(request.variables.values())}
    places = {entry: f"{root}/host{entry}" for entry in named if not entry.endswith(("/.", "/.."))}
    places |= {entry: entry for path in needed for entry in _entry_that_holds(path)}
    return {entry: place for entry, place in places.items() if os.path.exists(entry)}


def plan_layout(request: SandboxRequest) -> SandboxLayout:
    folder, needed = _real_path(str(request.folder)), _needed_paths(request)
    outer = current_view()
    root = _choose_root(needed, outer)
    entries = _temporary_entries(request, needed, root)
    temporary = {entry: place for entry, place in entries.items() if not is_within(entry, VAR_TMP)}
    paths = {root: folder, TMP: f"{folder}/tmp"} | {
        path: entry for entry in temporary for path in (entry, entries[entry])
    }
    lasting = [*entries, *request.lasting, *(path for path in needed if path not in own_code())]
    return SandboxLayout(
        _view(request, outer, root, paths, lasting),
        folder,
        sandbox_gpus.nodes_to_hide(request.gpus) if request.hides_gpus else {},
        temporary,
        _hidden_paths(request, needed),
        needed,
        [root, TMP, *(path for path in _working_folders(request) if not is_within(path, TMP))],
        list(map(str, request.read_only)),
    )
