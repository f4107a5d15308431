"""Auto-quarantine: has the machine that a verdict names quarantine its GPUs."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from stoker.config.settings import Settings
from stoker.errors import MachineError
from stoker.pools.ssh.login import run_module, ssh_addresses
from stoker.wording import one_line


async def quarantine_on_machine(
    settings: Settings, home: Path, machine: str, boards: Sequence[str], reason: str
) -> list[str]:
    """Quarantine these physical GPUs, or all of the machine's if none is named. Return messages for the user."""
    command, output = ["stoker.agent.quarantine", reason, *boards], bytearray()
    address = ssh_addresses(settings).get(machine)
    if address:
        try:
            status, errors = await run_module(address, home, command, output.extend)
        except MachineError as error:
            status, errors = error.status, str(error)
    elif machine == os.uname().nodename:
        result = await asyncio.to_thread(subprocess.run, [sys.executable, "-Pm", *command], capture_output=True)
        status, errors = result.returncode, result.stderr.decode(errors="replace")
        output += result.stdout
    else:
        return []
    if status:
        messages = [f"nothing is quarantined: {one_line(errors)}"]
    else:
        messages = [line for line in output.decode(errors="replace").splitlines() if line]
    if address:  # a command that a message suggests must be run on that host
        return [f"{machine}: " + message.replace("'stoker ", f"'stoker host {machine} ") for message in messages]
    return messages
