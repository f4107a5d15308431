"""Runs one of Stoker's modules on a host that keeps its own GPU records: this machine, or one of an SSH pool."""

import asyncio
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from stoker.pools.ssh.login import SshAddress, run_module


class CommandResult(NamedTuple):
    status: int
    output: str
    errors: str


async def run_on_host(address: SshAddress | None, home: Path, command: Sequence[str]) -> CommandResult:
    """With no address, the module runs on this machine. Raise MachineError if the host is out of reach."""
    if address:
        output = bytearray()
        status, errors = await run_module(address, home, command, output.extend)
        return CommandResult(status, output.decode(errors="replace"), errors)
    result = await asyncio.to_thread(
        subprocess.run, [sys.executable, "-Pm", *command], capture_output=True, encoding="utf-8", errors="replace"
    )
    return CommandResult(result.returncode, result.stdout, result.stderr)
