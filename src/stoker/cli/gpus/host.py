"""`stoker host`: runs one of Stoker's commands on a host of an SSH pool."""

import asyncio
import sys
from functools import partial
from pathlib import Path

import click

from stoker.cli.terminal import output
from stoker.config import files
from stoker.config.home import private_home
from stoker.errors import MachineError, StokerError, suggest
from stoker.pools.ssh.login import run_module, ssh_addresses
from stoker.project.location import find_project
from stoker.wording import strip_escapes

_COMMANDS = ("gpus", "doctor", "quarantine")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--config", type=click.Path(path_type=Path, readable=False), help="A stoker.toml, for its pools.")
@click.argument("name", metavar="HOST")
@click.argument("command", type=click.Choice(_COMMANDS))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def host(config: Path | None, name: str, command: str, arguments: tuple[str, ...]) -> int:
    """Run gpus, doctor or quarantine on a host of an SSH pool."""
    known = ssh_addresses(files.load(find_project().tree.root, config))
    if name not in known:
        raise StokerError(f"no SSH pool has the host '{name}'", suggest(name, known) or "add one to stoker.toml")
    show = partial(output.write_all, sys.stdout)
    try:
        status, errors = asyncio.run(run_module(known[name], private_home(), ["stoker", command, *arguments], show))
    except MachineError as error:
        raise MachineError(f"{name}: {error.message}", error.hint) from None
    if errors:
        output.echo(strip_escapes(errors.rstrip()), to_stderr=True)
    return status
