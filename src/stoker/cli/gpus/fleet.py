"""`stoker fleet`: shows every pool's machines, and takes them out of service or puts them back."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import click

from stoker.cli.terminal import output
from stoker.cli.terminal.output import dim, styled
from stoker.config import files
from stoker.config.settings import Settings
from stoker.fleet.changes import Action, FleetChange
from stoker.fleet.documents import FleetDocument, FleetGpu, FleetJob, Machine, WaitingJob
from stoker.fleet.fleet import Fleet
from stoker.fleet.operator import FleetAnswer, act_and_look
from stoker.gpu.health.quarantine import current_user
from stoker.gpu.status import HolderDocument
from stoker.pools import registry
from stoker.project.location import find_project
from stoker.server import control
from stoker.store.store import Store
from stoker.wording import format_time_until, one_line, plural

Command = TypeVar("Command", bound=Callable[..., Any])
_COLORS = {
    **dict.fromkeys(("ready", "free"), "green"),
    **dict.fromkeys(("draining", "drained", "busy"), "yellow"),
    **dict.fromkeys(("unreachable", "quarantined"), "red"),
    "leased": "cyan",
}


async def _ask_pools(store: Store, settings: Settings, change: FleetChange | None, looks: bool) -> FleetAnswer:
    local = registry.open_local_agents(store.home, os.environ, patience=0) if sys.platform == "linux" else None
    fleet = Fleet(store, settings, local)
    try:
        return await act_and_look(fleet, change, current_user(), looks)
    finally:
        await fleet.close()


def _ask(config: Path | None, change: FleetChange | None, looks: bool) -> FleetAnswer:
    """Have the service answer, if it runs and has all the pools of this configuration. Otherwise ask the pools."""
    settings = files.load(find_project().tree.root, config)
    request = control.FleetRequest(current_user(), list(settings.pools), change, looks)
    if control.is_served(files.home()) and (answer := control.send_request(files.home(), request).fleet):
        return answer
    with Store(files.home()) as store:
        return asyncio.run(_ask_pools(store, settings, change, looks))


def _describe_job(name: str, job: FleetJob | HolderDocument) -> str:
    details = ", ".join(filter(None, [job.repository, f"run {job.run}" if job.run else job.user]))
    return f"{name} ({details})" if details else name


def _gpu_row(gpu: FleetGpu) -> list[str]:
    details = [_describe_job(holder.job, holder) for holder in gpu.holders]
    if gpu.processes and not details:
        details.append(", ".join(map(str, gpu.processes)))
    state = styled(gpu.state, _COLORS[gpu.state])
    if gpu.quarantine:
        details.append(gpu.quarantine.reason)
        state = f"{styled('leased', _COLORS['leased'])}, {state}" if gpu.leased else state
    return [f"  {one_line(gpu.id)}", one_line(gpu.model), state, one_line("; ".join(details))]


def _machine_rows(machine: Machine) -> Iterator[list[str]]:
    state = styled(machine.state, _COLORS[machine.state])
    if machine.state == "ready" and machine.reason:
        state = styled("quarantined", _COLORS["quarantined"])
    running = f"runs {plural(len(machine.jobs), 'job')}" if machine.jobs else ""
    details = "; ".join(filter(None, [machine.reason, running, *machine.notes]))
    yield [one_line(machine.name), one_line(machine.pool), state, one_line(details)]
    yield from map(_gpu_row, machine.gpus)


def _describe_start(job: WaitingJob) -> str:
    return format_time_until(datetime.fromisoformat(job.expected_start).timestamp()) if job.expected_start else ""


def _print_fleet(document: FleetDocument) -> None:
    header = [dim(title) for title in ("MACHINE, GPU", "POOL, MODEL", "STATE", "DETAILS")]
    output.echo(output.table([header, *(row for machine in document.machines for row in _machine_rows(machine))]))
    if document.queue:
        header = [dim(title) for title in ("QUEUE", "PRIORITY", "STARTS", "WAITS FOR")]
        rows = (
            [one_line(_describe_job(job.name, job)), str(job.priority), _describe_start(job), one_line(job.waits_for)]
            for job in document.queue
        )
        output.echo("\n" + output.table([header, *rows]))
    if unlisted := document.queue_length - len(document.queue):
        output.echo(dim(f"and {unlisted} more"))


def _common_options(command: Command) -> Command:
    config = click.Path(path_type=Path, readable=False)
    return output.json_option(click.option("--config", type=config, help="A stoker.toml, for its pools.")(command))


def _change_options(command: Command) -> Command:
    pool_help = "Only in this pool, if several have a machine of that name."
    command = click.option("--pool", default="", metavar="NAME", help=pool_help)(_common_options(command))
    return click.argument("machine")(command)


_reason_option = click.option("--reason", default="", metavar="TEXT", help="The reason, which everybody is shown.")
_gpus_argument = click.argument("gpus", nargs=-1, metavar="[GPU]...")


def _change(action: Action, config: Path | None, as_json: bool, **target: Any) -> None:
    before_command = click.get_current_context().parent
    assert before_command
    as_json = as_json or before_command.params["as_json"]
    answer = _ask(config or before_command.params["config"], FleetChange(action, **target), looks=as_json)
    for message in answer.messages:
        output.echo(one_line(message), to_stderr=as_json)
    if as_json:
        output.print_json(answer.document)


@click.group(invoke_without_command=True)
@_common_options
@click.pass_context
def fleet(context: click.Context, config: Path | None, as_json: bool) -> None:
    """Show every pool's machines and GPUs, and the queue.

    A MACHINE is a name from that list. The machine that Stoker runs on is also called `local`.
    """
    if context.invoked_subcommand:
        return
    document = _ask(config, None, looks=True).document
    assert document
    if as_json:
        output.print_json(document)
    else:
        _print_fleet(document)


@fleet.command()
@_change_options
@_reason_option
def drain(**options: Any) -> None:
    """Send no new jobs to a machine. Those that it has may finish."""
    _change("drain", **options)


@fleet.command()
@_change_options
def resume(**options: Any) -> None:
    """Send jobs to a drained machine again."""
    _change("resume", **options)


@fleet.command()
@_change_options
@_gpus_argument
@_reason_option
def quarantine(**options: Any) -> None:
    """Stop giving these GPUs of a machine to jobs, or all of them if none is named."""
    _change("quarantine", **options)


@fleet.command()
@_change_options
@_gpus_argument
def release(**options: Any) -> None:
    """Let jobs use these GPUs of a machine again, or all of them if none is named."""
    _change("release", **options)
