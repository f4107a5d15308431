"""Auto-quarantine: has the machine that a verdict names quarantine its GPUs."""

import os
from collections.abc import Sequence
from pathlib import Path

from stoker.config.settings import Settings
from stoker.errors import MachineError
from stoker.pools.host_commands import run_on_host
from stoker.pools.ssh.login import ssh_addresses
from stoker.wording import one_line


async def quarantine_on_machine(
    settings: Settings, home: Path, machine: str, boards: Sequence[str], reason: str
) -> list[str]:
    """Quarantine these physical GPUs, or all of the machine's if none is named. Return messages for the user."""
    address = ssh_addresses(settings).get(machine)
    if not address and machine != os.uname().nodename:
        return []
    try:
        status, output, errors = await run_on_host(address, home, ["stoker.agent.quarantine", reason, *boards])
    except MachineError as error:
        status, errors = error.status, str(error)
    messages = [f"nothing is quarantined: {one_line(errors)}"] if status else list(filter(None, output.splitlines()))
    if address:  # a command that a message suggests must be run on that host
        return [f"{machine}: " + message.replace("'stoker ", f"'stoker host {machine} ") for message in messages]
    return messages
