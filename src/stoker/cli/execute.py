"""`stoker exec`."""

import os
from pathlib import Path
from typing import Any

import click

from stoker.cli import output
from stoker.cli.lease_flags import lease_options, request_of
from stoker.config import files
from stoker.config.home import private_home, work_folder
from stoker.errors import MachineError
from stoker.standalone import command as leased
from stoker.standalone.event_printer import EventPrinter, MessageLevel


@click.command("exec", context_settings={"allow_interspersed_args": False})
@lease_options
@click.option("--name", default="", metavar="TEXT", help="What others see it as. Default: the program's name.")
@click.option("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
@click.argument("command", nargs=-1, required=True)
def execute(command: tuple[str, ...], name: str, quiet: bool, config: Path | None, **wanted: Any) -> int:
    """Run one command on leased, checked GPUs, and end all that it leaves behind.

    The status is the command's own, or 3 if the machine is at fault.
    """

    def say(level: MessageLevel, message: str) -> None:
        if level != "plain":
            output.note(message, level)
        elif not quiet:
            output.say(output.faint(f"stoker: {message}"), aside=True)

    request, printer = request_of(**wanted), EventPrinter(say)
    if held := os.environ.get("STOKER_GPUS"):  # waiting for more, while holding some, could be for ever
        if (request.need.count or 0) > len(held.split(",")):
            raise MachineError(f"this runs inside a job that holds only {held}", "give that job more GPUs")
        leased.exec_command(command, dict(os.environ), printer)
    settings = files.load(None, config)
    health = settings.health.under(settings.containers)
    return leased.run(
        command, name or os.path.basename(command[0]), request, health, work_folder(private_home()), printer
    )
