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
from stoker.sandbox.requests import SUDO_SOCKET, listen_in
from stoker.throwaway_root import commands, overlay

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
_LIMITS = 16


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


def _take_on_limits(pid: int) -> None:
    """A container engine gives this process its own limits and cores, and commands should have the job's."""
    os.sched_setaffinity(0, os.sched_getaffinity(pid))
    for limit in range(_LIMITS):
        with suppress(OSError, ValueError):
            resource.setrlimit(limit, resource.prlimit(pid, limit))


def _serve_sudo(root: str) -> None:
    linux.replace_command_line(_NAME)
    linux.unshare(linux.NEW_MOUNTS)
    for settings in ("/proc/sys", "/sys"):
        linux.bind(settings, settings)
        linux.make_read_only(settings)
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
        namespaces = [os.open(f"/proc/{plan.pid}/ns/{kind}", os.O_RDONLY) for kind in ("pid", "net", "mnt")]
        _take_on_limits(plan.pid)
        tree = overlay.build(plan.folder)
        for namespace in namespaces:
            linux.enter_namespace(namespace)
        overlay.switch_to(tree, plan.root, plan.carried, plan.moved)
    except OSError as error:
        sys.exit(linux.describe(error))
    if (server := os.fork()) == 0:  # only a child gets into the PID namespace
        in_child(_NAME, lambda: _serve_sudo(plan.root))
    os.waitpid(server, 0)
