"""`stoker exec`: runs one command on leased GPUs."""

import os
from pathlib import Path
from typing import Any

import click

from stoker.cli.gpus.flags import build_gpu_request, lease_options
from stoker.cli.terminal import output
from stoker.config import files
from stoker.config.home import private_home, work_folder
from stoker.config.settings import Settings
from stoker.errors import MachineError
from stoker.gpu.leasing.placement import GpuRequest
from stoker.protocol.events import MessageLevel
from stoker.sandbox.view import current_view
from stoker.standalone import leased_command as standalone
from stoker.standalone.command_payload import exec_command
from stoker.standalone.leased_command import LeasedCommand
from stoker.supervisor.event_printer import EventPrinter


def event_printer(quiet: bool) -> EventPrinter:
    """Return a printer of the supervisor's messages to standard error."""

    def print_message(level: MessageLevel, message: str) -> None:
        if level != "plain":
            output.note(message, level)
        elif not quiet:
            output.echo(output.dim(f"stoker: {message}"), to_stderr=True)

    return EventPrinter(print_message)


def run_leased(command: LeasedCommand, request: GpuRequest, settings: Settings, printer: EventPrinter) -> int:
    health = settings.health.with_container_settings(settings.containers)
    return standalone.run(command, request, health, work_folder(private_home()), printer)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@lease_options
@click.option("--name", default="", metavar="TEXT", help="The name that other users see. Default: the program's name.")
@click.option("--sandbox", is_flag=True, help="Give the command a job's sandbox: its own GPUs, processes and /tmp.")
@click.option("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
@click.argument("command", nargs=-1, required=True)
def execute(
    command: tuple[str, ...], name: str, sandbox: bool, quiet: bool, config: Path | None, **gpu_options: Any
) -> int:
    """Run one command on leased, checked GPUs, and stop any processes that it leaves behind.

    The status is the command's own, or 3 if the machine is at fault.
    """
    request, printer = build_gpu_request(**gpu_options), event_printer(quiet)
    if held := os.environ.get("STOKER_GPUS"):  # waiting for more GPUs while holding some could deadlock
        if (request.need.count or 0) > len(held.split(",")):
            raise MachineError(f"this runs inside a job that holds only {held}", "give that job more GPUs")
        if sandbox and not current_view():
            raise MachineError("this runs inside a job that has no sandbox", "give that job one, or drop --sandbox")
        exec_command(command, dict(os.environ), printer)
    settings = files.load(None, config)
    leased = LeasedCommand(command, name or os.path.basename(command[0]), settings.sandbox if sandbox else None)
    return run_leased(leased, request, settings, printer)
