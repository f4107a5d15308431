"""Finds out whether this machine can give jobs a sandbox and a throwaway root, and if not, what would enable them."""

import os
import subprocess

from stoker.containers import engine as engines
from stoker.errors import MachineError


def sandbox_obstacle() -> MachineError | None:
    """Try to make the namespaces. Return why that fails, with what to do as the hint, or None."""
    user = ["--map-current-user"] if os.geteuid() else []
    done = subprocess.run(["unshare", *user, "--pid", "--fork", "--mount-proc", "true"], capture_output=True, text=True)
    return MachineError(done.stderr.strip(), "allow user namespaces") if done.returncode else None


def throwaway_root_obstacle() -> MachineError | None:
    """Return why a sandbox cannot get a throwaway root here, or None."""
    if os.geteuid() == 0 or (engines.find_program("docker") and not engines.find("docker").is_down()):
        return None
    return MachineError("Stoker does not run as root, and this user has no Docker", "join the group 'docker'")
