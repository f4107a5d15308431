"""Explains why a machine refuses namespaces, and gives the command that enables them."""

import os
from contextlib import suppress
from pathlib import Path

from stoker.errors import MachineError

_SETTINGS = Path("/proc/sys")
_SWITCHES = (
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("user.max_user_namespaces", "0", "15000"),
    ("user.max_mnt_namespaces", "0", "15000"),
    ("user.max_pid_namespaces", "0", "15000"),
    ("user.max_net_namespaces", "0", "15000"),
)
"""Each kernel setting that forbids namespaces, with the value that does so and one that allows them."""
_IN_A_CONTAINER = (
    "if Stoker is in a container, start that with 'docker run --cap-add SYS_ADMIN --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined'"
)


class NoSandboxError(MachineError):
    """This machine cannot make the sandbox. The hint says what would enable it."""


def _has_value(name: str, value: str) -> bool:
    with suppress(OSError):
        return (_SETTINGS / name.replace(".", "/")).read_text().strip() == value
    return False


def explain_refusal(message: str) -> NoSandboxError:
    """Return the error for a system call that failed. Call this on the host, where the kernel's settings apply."""
    for name, forbidding, allowing in _SWITCHES:
        is_about_user_namespaces = "userns" in name or "_user_" in name
        if (os.geteuid() or not is_about_user_namespaces) and _has_value(name, forbidding):
            hint = f"run 'sudo sysctl {name}={allowing}', and put that setting in /etc/sysctl.d to keep it"
            return NoSandboxError(message, hint)
    return NoSandboxError(message, _IN_A_CONTAINER)
