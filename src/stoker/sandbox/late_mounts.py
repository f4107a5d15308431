"""Adds a mount to a sandbox that is already running. Its own processes have given up the right to do that."""

import os
from contextlib import suppress

from stoker.sandbox import linux
from stoker.sandbox.layout import SandboxLayout
from stoker.sandbox.view import is_within


def _make_mount_point(layout: SandboxLayout, target: str) -> None:
    """The folder lies in one that stands in for a hidden folder of the host, and is therefore read-only."""
    cover = next(folder for folder in layout.hidden if is_within(target, folder))
    linux.make_read_only(cover, False)
    os.makedirs(target)
    linux.make_read_only(cover)


def add(layout: SandboxLayout, pid: int, folder: str) -> int:
    """Show a folder of the host at its own path in the sandbox whose first process is `pid`. Return an exit status.

    This moves the caller into the sandbox's namespaces, so it is for a child process.
    """
    with suppress(OSError, StopIteration):
        mounts, root = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY), os.open(f"/proc/{pid}/root", os.O_RDONLY)
        if os.geteuid():  # a user may copy the host's mounts only from a namespace of their own
            linux.enter_namespace(os.open(f"/proc/{pid}/ns/user", os.O_RDONLY))
            linux.unshare(linux.NEW_MOUNTS)
        tree = linux.copy_tree(folder)
        linux.enter_namespace(mounts)
        os.fchdir(root)
        os.chroot(".")
        if not os.path.isdir(target := os.path.realpath(folder)):
            _make_mount_point(layout, target)
        linux.attach_tree(tree, target)
        return 0
    return 1
