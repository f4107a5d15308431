"""Makes a sandbox's mounts, in a process that has just entered its new namespaces.

A folder that stands in for one of the host's is read-only, so that a write to it fails and is not silently lost.
"""

import os
import stat
from collections.abc import Collection
from contextlib import suppress

from stoker.sandbox import linux
from stoker.sandbox.layout import SHARED_MEMORY, TMP, VAR_TMP, SandboxLayout
from stoker.sandbox.requests import DOCKER_SOCKET
from stoker.sandbox.view import is_within

_PLAIN = linux.NO_SETUID | linux.NO_DEVICES


def _hold(path: str) -> str:
    """Return a path that still leads to this file after something has been mounted over it."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _release(held: str) -> None:
    os.close(int(os.path.basename(held)))


def show(source: str, target: str) -> None:
    """Mount a file or a folder at `target`, which is created if necessary."""
    if not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if os.path.isdir(source):
            os.mkdir(target)
        else:
            os.mknod(target, stat.S_IFREG | 0o600)
    linux.bind(source, target)


def _replace_folder(folder: str, without: Collection[str] = (), at: str = "") -> None:
    """Cover a folder with one that has the same entries, but for some. `at` is the path that leads to the cover."""
    held, at = _hold(folder), at or folder
    entries = [entry for entry in os.scandir(held) if entry.name not in without]
    linux.mount("tmpfs", folder, _PLAIN, "mode=755")
    for entry in entries:
        target = f"{at}/{entry.name}"
        with suppress(FileNotFoundError):  # it has been removed since
            if entry.is_symlink():
                os.symlink(os.readlink(entry.path), target)
                continue
            if entry.is_dir():
                os.mkdir(target)
            else:
                os.mknod(target, stat.S_IFREG | 0o600)
            linux.bind(entry.path, target)
    _release(held)


def _make_mount_point(root: str) -> None:
    """Provide an empty folder at the top of the file system. Only root can create it on the host."""
    with suppress(OSError):
        os.mkdir(root, 0o755)
    if not os.path.isdir(root):
        _replace_folder("/", at="/..")  # `/` stays the old root, and `..` steps onto what is mounted over it
        os.chroot("/..")
        os.mkdir(root)
        linux.make_read_only("/")


def _hide_devices(folder: str, names: list[str]) -> None:
    if folder == "/dev":  # a ptmx that is mounted by itself does not find the host's terminals
        _replace_folder(folder, [*names, "ptmx"])
        linux.mount("devpts", "/dev/pts", linux.NO_SETUID | linux.NO_EXEC, "newinstance,ptmxmode=0666,mode=620")
        os.symlink("pts/ptmx", "/dev/ptmx")
    else:
        _replace_folder(folder, names)
    linux.make_read_only(folder)


def make_mounts(layout: SandboxLayout) -> None:
    linux.keep_mounts_private()
    _make_mount_point(layout.view.root)
    named = [path for path in layout.named if not is_within(path, VAR_TMP)]
    held = {path: _hold(path) for path in {*named, *layout.needed}}
    linux.bind(held[layout.folder], layout.view.root)
    os.mkdir(temporary := f"{layout.view.root}/tmp")
    os.chmod(temporary, 0o1777)
    linux.bind(temporary, TMP)
    linux.mount("tmpfs", SHARED_MEMORY, _PLAIN, f"mode=1777,size={_size_of(SHARED_MEMORY)}")
    for path in named:
        show(held[path], path)
    for folder, names in layout.hidden_devices.items():
        _hide_devices(folder, names)
    covers = [path for path in layout.hidden if os.path.isdir(path)]
    for path in layout.hidden:
        if path in covers:
            linux.mount("tmpfs", path, _PLAIN, "mode=755")
        elif os.path.exists(path):
            linux.bind(os.devnull, path)
    for path in layout.needed:
        if not os.path.exists(path):
            show(held[path], path)
    for path in covers:
        linux.make_read_only(path)
    with suppress(FileNotFoundError):
        if layout.view.docker_socket:
            linux.bind(f"{layout.view.root}/{DOCKER_SOCKET}", layout.view.docker_socket)
    for path in set(layout.own_mounts) - {layout.view.root, TMP}:
        linux.bind(path, path)
    for path in held.values():
        _release(path)
    linux.mount("proc", "/proc", _PLAIN | linux.NO_EXEC)


def _size_of(folder: str) -> int:
    status = os.statvfs(folder)
    return status.f_blocks * status.f_frsize
