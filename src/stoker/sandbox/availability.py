"""Finds out whether this machine can give jobs a sandbox, by making one."""

import os
import tempfile
from pathlib import Path

from stoker.errors import MachineError
from stoker.sandbox.layout import SandboxRequest, plan_layout
from stoker.sandbox.namespaces import FirstProcess


def sandbox_obstacle() -> MachineError | None:
    """Return why no sandbox can be made, with what would enable it as the hint, or None."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "job")
        folder.mkdir()
        try:
            first = FirstProcess(plan_layout(SandboxRequest(folder, Path(scratch), [])), "stoker", lambda: None, int)
        except MachineError as error:
            return error
        first.close()
        os.waitpid(first.pid, 0)
    return None
