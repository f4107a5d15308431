"""The system calls for namespaces, mounts and capabilities that Python's library lacks."""

import ctypes
import errno
import os
import signal
from collections.abc import Collection

NEW_MOUNTS, NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x20000, 0x10000000, 0x20000000, 0x40000000
READ_ONLY, NO_SETUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8

_REMOUNT, _BIND, _MOVE, _RECURSIVE, _SLAVE = 32, 4096, 8192, 16384, 1 << 19
_DETACH = 2
_CURRENT_FOLDER = -100
_CLONE_CALL = {"x86_64": 56, "aarch64": 220, "riscv64": 220, "ppc64le": 120}
_OPEN_TREE, _MOVE_MOUNT, _SET_MOUNT_FLAGS = 428, 429, 442  # the same on every architecture
_WHOLE_TREE, _CLONE, _FROM_DESCRIPTOR = 0x8000, 1, 4
_CAPABILITY_VERSION = 0x20080522
_DROP_FROM_BOUNDING_SET = 24

_libc = ctypes.CDLL(None, use_errno=True)
_mount, _unshare, _capset = _libc.mount, _libc.unshare, _libc.capset
_mount.argtypes = (ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_char_p)
_python = ctypes.PyDLL(None, use_errno=True)
_syscall_with_gil = _python.syscall
_before_fork, _after_fork_in_child, _after_fork_in_parent = (
    ctypes.PYFUNCTYPE(None)((f"PyOS_{name}", _python)) for name in ("BeforeFork", "AfterFork_Child", "AfterFork_Parent")
)
_CapabilityHeader, _CapabilitySets = ctypes.c_uint32 * 2, ctypes.c_uint32 * 6


def _checked(result: int, action: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot {action}: {os.strerror(number)}")
    return result


def describe(error: OSError) -> str:
    return ": ".join(map(os.fsdecode, filter(None, (error.filename, error.strerror))))


def unshare(kinds: int) -> None:
    _checked(_unshare(kinds), "make namespaces")


def fork_into(kinds: int) -> int:
    """Fork a child in new namespaces, and return as `os.fork` does. The caller must have no other thread.

    `unshare` would take a second fork, since only a later child gets into a new PID namespace.
    """
    if (number := _CLONE_CALL.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, f"cannot make namespaces on {os.uname().machine}")
    _before_fork()
    pid: int = _syscall_with_gil(number, ctypes.c_ulong(kinds | signal.SIGCHLD), None, None, None, None)
    failure = ctypes.get_errno()
    (_after_fork_in_child if pid == 0 else _after_fork_in_parent)()
    ctypes.set_errno(failure)
    return _checked(pid, "make namespaces")


def enter_namespace(descriptor: int) -> None:
    _checked(_libc.setns(descriptor, 0), "enter the job's namespaces")


def mount(kind: str, target: str, flags: int = 0, options: str = "") -> None:
    """Mount a file system that has no device, such as `tmpfs`."""
    name = kind.encode()
    _checked(_mount(name, os.fsencode(target), name, flags, os.fsencode(options)), f"mount {kind} on {target}")


def bind(source: str, target: str) -> None:
    """Show a file or a folder at `target`, with all that is mounted under it."""
    _checked(_mount(os.fsencode(source), os.fsencode(target), None, _BIND | _RECURSIVE, None), f"mount on {target}")


def move(source: str, target: str) -> None:
    _checked(_mount(os.fsencode(source), os.fsencode(target), None, _MOVE, None), f"move a mount to {target}")


def make_read_only(target: str, is_read_only: bool = True) -> None:
    """Make one mount read-only in this namespace, or undo that. A user namespace may drop no other restriction."""
    flags = _REMOUNT | _BIND | os.statvfs(target).f_flag & (NO_SETUID | NO_DEVICES | NO_EXEC)
    flags |= READ_ONLY if is_read_only else 0
    _checked(_mount(None, os.fsencode(target), None, flags, None), f"make {target} read-only")


def set_tree_read_only(target: str, is_read_only: bool = True) -> None:
    """Change the mount at `target` and all that are under it."""
    change = (ctypes.c_uint64 * 4)(*((READ_ONLY, 0) if is_read_only else (0, READ_ONLY)))
    size = ctypes.c_size_t(ctypes.sizeof(change))
    result = _libc.syscall(_SET_MOUNT_FLAGS, _CURRENT_FOLDER, os.fsencode(target), _WHOLE_TREE, change, size)
    _checked(result, f"change the mounts at {target}")


def keep_mounts_private() -> None:
    """Keep this namespace's mounts from the host. The host's later mounts, such as automounts, still arrive."""
    _checked(_mount(None, b"/", None, _RECURSIVE | _SLAVE, None), "separate the mounts from the host's")


def detach(target: str) -> None:
    _checked(_libc.umount2(os.fsencode(target), _DETACH), f"unmount {target}")


def copy_tree(path: str) -> int:
    """Return a descriptor for a copy of the mounts at `path`, which another namespace can attach."""
    result = _libc.syscall(_OPEN_TREE, _CURRENT_FOLDER, os.fsencode(path), _CLONE | _WHOLE_TREE | os.O_CLOEXEC)
    return _checked(result, f"copy the mounts at {path}")


def attach_tree(tree: int, target: str) -> None:
    result = _libc.syscall(_MOVE_MOUNT, tree, b"", _CURRENT_FOLDER, os.fsencode(target), _FROM_DESCRIPTOR)
    _checked(result, f"mount on {target}")


def pivot_root(new_root: str, put_old: str) -> None:
    """Change the root of every process in this mount namespace."""
    _checked(_libc.pivot_root(os.fsencode(new_root), os.fsencode(put_old)), "change the root")


def drop_capabilities() -> None:
    """Give up the capabilities that making a user namespace grants."""
    _checked(_capset(_CapabilityHeader(_CAPABILITY_VERSION, 0), _CapabilitySets()), "drop capabilities")


def limit_capabilities(kept: Collection[int]) -> None:
    """Let the programs that this process starts have no capabilities but these, even as root."""
    for capability in range(64):
        if capability not in kept:
            _libc.prctl(_DROP_FROM_BOUNDING_SET, ctypes.c_ulong(capability), 0, 0, 0)
    sets = _CapabilitySets()
    _checked(_libc.capget(_CapabilityHeader(_CAPABILITY_VERSION, 0), sets), "read capabilities")
    sets[2] = sets[5] = 0  # the inheritable set, which root's programs would get in spite of the limit
    _checked(_capset(_CapabilityHeader(_CAPABILITY_VERSION, 0), sets), "drop capabilities")


def replace_command_line(text: str) -> None:
    """Change the command line that `ps` and `pgrep -f` see, by overwriting the process's original arguments."""
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b") ")[2].split()[45:47])
    if size := end - start:
        ctypes.memmove(start, text.encode()[: size - 1].ljust(size, b"\0"), size)
