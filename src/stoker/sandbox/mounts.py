"""Makes a sandbox's mounts, in a process that has just entered its new namespaces.

A folder that stands in for one of the host's is read-only, so that a write to it fails and is not silently lost.
"""

import os
import stat
from collections.abc import Collection
from contextlib import suppress

from stoker.sandbox import linux
from stoker.sandbox.layout import SHARED_MEMORY, TMP, SandboxLayout
from stoker.sandbox.requests import DOCKER_SOCKET

_PLAIN = linux.NO_SETUID | linux.NO_DEVICES


def _hold(path: str) -> str:
    """Return a path that still leads to this file after something has been mounted over it."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _release(held: str) -> None:
    os.close(int(os.path.basename(held)))


def show(source: str, target: str) -> None:
    """Mount a file or a folder at `target`, which is created if necessary."""
    if not os.path.exists(target):
        if os.path.isdir(source):
            os.makedirs(target)
        else:
            os.makedirs(os.path.dirname(target), exist_ok=True)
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


def new_shared_memory() -> None:
    """Cover /dev/shm with an empty one of the same size."""
    status = os.statvfs(SHARED_MEMORY)
    linux.mount("tmpfs", SHARED_MEMORY, _PLAIN, f"mode=1777,size={status.f_blocks * status.f_frsize}")


def _cover(path: str, root: str) -> None:
    """Put an empty folder or file in the place of one. `root` is the job's folder."""
    if os.path.isdir(path):
        linux.mount("tmpfs", path, _PLAIN, "mode=755")
    else:
        os.close(os.open(empty := f"{root}/.empty", os.O_CREAT, 0o600))
        linux.bind(empty, path)


def make_mounts(layout: SandboxLayout) -> None:
    linux.keep_mounts_private()
    _make_mount_point(layout.view.root)
    held = {path: _hold(path) for path in (*layout.needed, *(layout.temporary.keys() - layout.needed))}
    linux.bind(held[layout.folder], layout.view.root)
    os.mkdir(temporary := f"{layout.view.root}/tmp")
    os.chmod(temporary, 0o1777)
    linux.bind(temporary, TMP)
    with suppress(FileNotFoundError):  # the shims are written and removed several times faster in memory
        linux.mount("tmpfs", f"{layout.view.root}/bin", _PLAIN, "mode=755")
    new_shared_memory()
    for entry, place in layout.temporary.items():
        show(held[entry], place)
        if place != entry:
            os.symlink(place, entry)
    for folder, names in layout.hidden_devices.items():
        _hide_devices(folder, names)
    covers = list(filter(os.path.exists, layout.hidden))
    for path in covers:
        _cover(path, layout.view.root)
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
    for path in layout.read_only:
        linux.bind(path, path)
        linux.make_read_only(path)
    for path in held.values():
        _release(path)
    linux.mount("proc", "/proc", _PLAIN | linux.NO_EXEC)
