"""Puts an overlay of the machine in place of a running sandbox's root. This runs as the machine's root."""

import os
import re
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stoker.sandbox import linux
from stoker.sandbox.mounts import show
from stoker.sandbox.view import is_within, outermost

FOLDER = ".throwaway"
"""The folder in the job's own that holds what is written."""

_NOT_COPIED = ("/proc", "/sys", "/dev", "/tmp", "/var/lib/docker", "/var/lib/containers", "/var/lib/kubelet")
_NOT_FILE_SYSTEMS = ("autofs", "nsfs", "rpc_pipefs")
_OLD_ROOT = "/.old-root"
_WRITABLE_BY_ALL = ("/opt", "/usr/local/bin", "/usr/local/lib/node_modules")
"""As on GitHub's runners."""
_APT_SETTINGS = 'APT::Get::Assume-Yes "true";\n'
"""As on GitHub's runners, where many workflows therefore leave `-y` out."""


def _mount_points(folder: str) -> list[str]:
    """Return the machine's mount points, outermost first, except for those that no job has a use for."""
    found = {"/"}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        escaped, kind = line.split()[4], line.partition(b" - ")[2].split()[0].decode()
        path = os.fsdecode(re.sub(rb"\\(\d{3})", lambda octal: bytes([int(octal[1], 8)]), escaped))
        if kind not in _NOT_FILE_SYSTEMS and not any(is_within(path, other) for other in (*_NOT_COPIED, folder)):
            found.add(path)
    return sorted(found, key=len)


def _mount_overlay(source: str, layer: Path, target: str) -> None:
    upper, work, status = layer / "upper", layer / "work", os.stat(source)
    upper.mkdir(parents=True)
    work.mkdir()
    os.chown(upper, status.st_uid, status.st_gid)
    upper.chmod(stat.S_IMODE(status.st_mode))
    descriptors = [os.open(path, os.O_PATH) for path in (source, upper, work)]  # a path may hold a comma
    try:
        options = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(*descriptors)
        # dpkg renames folders, and `chown -R` should not copy every file's content.
        linux.mount("overlay", target, options=f"{options},redirect_dir=on,metacopy=on")
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _adapt(root: Path) -> None:
    """Make the copy behave like a runner's machine, and keep its package scripts from the host's services."""
    shutil.rmtree(root / "run/systemd/system", ignore_errors=True)  # its presence says that systemd is running
    for folder in (root / name[1:] for name in _WRITABLE_BY_ALL):
        if not folder.is_symlink():
            with suppress(OSError):
                folder.chmod(0o777)
    for marker in root.glob("usr/lib*/python3*/EXTERNALLY-MANAGED"):  # GitHub's runners let pip install there
        with suppress(OSError):
            marker.unlink()
    with suppress(OSError):
        (root / "etc/apt/apt.conf.d/90stoker").write_text(_APT_SETTINGS)


def build(folder: str) -> int:
    """In a mount namespace of this process's own, copy the machine's mounts. Return a descriptor for the copy.

    Each is covered by an overlay, or else made read-only. What is written goes into the job's `folder` on the host.
    """
    linux.unshare(linux.NEW_MOUNTS)
    linux.keep_mounts_private()
    mount_points = _mount_points(folder)
    layers, root = Path(folder, FOLDER, "layers"), Path(folder, FOLDER, "root")
    for made in (layers, root):
        made.mkdir(parents=True, exist_ok=True)
    try:
        _mount_overlay("/", layers / os.urandom(4).hex(), str(root))
    except OSError:  # NFS and overlayfs itself cannot take the writes
        linux.mount("tmpfs", str(layers))
        _mount_overlay("/", layers / "0", str(root))
    for number, path in enumerate(mount_points[1:], 1):
        target = f"{root}{path}"
        with suppress(OSError):  # root may not enter it, as with another user's FUSE
            try:
                is_overlaid = os.path.isdir(path) and not os.statvfs(path).f_flag & os.ST_RDONLY
                if is_overlaid:
                    _mount_overlay(path, layers / str(number), target)
            except OSError:
                is_overlaid = False
            if not is_overlaid:
                linux.bind(path, target)
                linux.make_read_only(target)
    _adapt(root)
    return linux.copy_tree(str(root))


def of_folder(source: str, folder: str) -> int:
    """After `build`, return a descriptor for an overlay of one of the host's folders."""
    layer = Path(folder, FOLDER, "layers", os.urandom(4).hex())
    (layer / "mount").mkdir(parents=True)
    _mount_overlay(source, layer, str(layer / "mount"))
    return linux.copy_tree(str(layer / "mount"))


def switch_to(tree: int, job_root: str, carried: Sequence[str], moved: Sequence[str]) -> None:
    """In the sandbox's mount namespace, make the copy every process's root.

    The `carried` paths stay as they are. So do the `moved` mounts, which hold running steps' working directories.
    """
    stage = f"{job_root}/{FOLDER}/root"
    linux.attach_tree(tree, stage)
    for path in outermost(map(os.path.realpath, filter(os.path.exists, [*moved, "/dev", "/proc", "/sys", *carried]))):
        show(path, f"{stage}{path}")
    os.mkdir(f"{stage}{_OLD_ROOT}")
    linux.pivot_root(stage, f"{stage}{_OLD_ROOT}")
    for path in moved:
        linux.move(f"{_OLD_ROOT}{path}", path)
    linux.detach(_OLD_ROOT)
    os.rmdir(_OLD_ROOT)
