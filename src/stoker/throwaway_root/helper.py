"""The process that runs as the machine's root for one sandbox. It ends with the sandbox.

It prints READY, or else why it failed.
"""

import os
import resource
import sys
from contextlib import suppress

import msgspec
from msgspec import Struct

from stoker.processes.forking import in_child
from stoker.sandbox import linux, relay
from stoker.sandbox.layout import SHARED_MEMORY
from stoker.sandbox.mounts import new_shared_memory
from stoker.sandbox.requests import SUDO_SOCKET
from stoker.throwaway_root import commands, overlay
from stoker.unix_sockets import listen_in

READY = "ready"

_NAME = "stoker-sudo"
_CAPABILITIES = {
    "chown": 0,
    "dac_override": 1,
    "fowner": 3,
    "fsetid": 4,
    "kill": 5,
    "setgid": 6,
    "setuid": 7,
    "setpcap": 8,
    "net_bind_service": 10,
    "ipc_lock": 14,
    "sys_chroot": 18,
    "sys_ptrace": 19,
    "sys_nice": 23,
    "audit_write": 29,
    "setfcap": 31,
}
"""Enough to install packages. With none of these can a command mount, reboot, load a module or reconfigure a GPU."""
_NAMESPACES = ("pid", "net", "uts", "ipc", "mnt")
_KERNEL_FILES = ("/dev", "/sys", *(f"/proc/{name}" for name in ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi")))


class RootPlan(Struct, frozen=True):
    pid: int
    """The sandbox's first process, as the host numbers it."""
    folder: str
    """The job's folder on the host."""
    root: str
    """The job's folder in the sandbox."""
    carried: list[str]
    """What stays as it is in the sandbox, so that writes to it last and its sockets work."""
    moved: list[str]
    """Of those, the mounts in which running steps have their working directories."""
    tool_cache: str
    resource_limits: dict[int, tuple[int, int]]
    """The job's soft and hard limits. Root in a container may not ask Linux for those of another user's process."""


def _take_on_limits(plan: RootPlan) -> None:
    """A container engine gives this process its own limits, priority and cores, and commands should have the job's."""
    os.sched_setaffinity(0, os.sched_getaffinity(plan.pid))
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, plan.pid))
    for kind, limits in plan.resource_limits.items():
        with suppress(OSError, ValueError):  # the container's hard limit may be lower
            resource.setrlimit(kind, limits)


def _open_shared_memory_to_root() -> None:
    """Cover a /dev/shm that an ordinary user's namespace has made, since that cannot hold another user's files."""
    if os.stat(SHARED_MEMORY).st_uid:
        new_shared_memory()


def _protect_the_host(tool_cache: str, its_overlay: int) -> None:
    """Keep root's commands from what the job shares with the host. A device still works on a read-only mount."""
    linux.unshare(linux.NEW_MOUNTS)
    for path in filter(os.path.exists, _KERNEL_FILES):
        linux.bind(path, path)
        linux.set_tree_read_only(path)
    for path in filter(os.path.ismount, (SHARED_MEMORY, "/dev/pts", "/dev/mqueue")):
        linux.set_tree_read_only(path, is_read_only=False)
    _open_shared_memory_to_root()  # for root's commands alone, if the job has files there
    if os.path.isdir(tool_cache):  # steps that free disk space remove it
        linux.attach_tree(its_overlay, os.path.realpath(tool_cache))


def _serve_sudo(plan: RootPlan, tools_overlay: int) -> None:
    root = plan.root
    linux.replace_command_line(_NAME)
    _protect_the_host(plan.tool_cache, tools_overlay)
    linux.limit_capabilities(_CAPABILITIES.values())
    listener = listen_in(root, f"{SUDO_SOCKET}.new")
    os.chmod(f"{root}/{SUDO_SOCKET}.new", 0o666)  # the job's folder keeps other users out
    os.rename(f"{root}/{SUDO_SOCKET}.new", f"{root}/{SUDO_SOCKET}")
    print(READY, flush=True)
    relay.serve(listener, commands.run_command)  # until the sandbox ends, which kills this process


def main(encoded_plan: str) -> None:
    plan = msgspec.json.decode(encoded_plan, type=RootPlan)
    os.umask(0o022)
    try:
        namespaces = [os.open(f"/proc/{plan.pid}/ns/{kind}", os.O_RDONLY) for kind in _NAMESPACES]
        _take_on_limits(plan)
        tree = overlay.build(plan.folder)
        tools_overlay = overlay.of_folder(plan.tool_cache, plan.folder)
        for namespace in namespaces:
            linux.enter_namespace(namespace)
        overlay.switch_to(tree, plan.root, plan.carried, plan.moved)
        if not os.listdir(SHARED_MEMORY):
            _open_shared_memory_to_root()
    except OSError as error:
        sys.exit(linux.describe(error))
    if (server := os.fork()) == 0:  # only a child gets into the PID namespace
        in_child(_NAME, lambda: _serve_sudo(plan, tools_overlay))
    os.waitpid(server, 0)
