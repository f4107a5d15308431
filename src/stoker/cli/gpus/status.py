"""`stoker gpus`: lists this machine's GPUs and the jobs that wait for them."""

import time

import click

from stoker.cli.terminal import output
from stoker.cli.terminal.output import styled
from stoker.gpu.inventory import discover
from stoker.gpu.leasing.forecast import expected_starts_on_machine
from stoker.gpu.leasing.shares import machine_size
from stoker.gpu.leasing.states import GpuState
from stoker.gpu.leasing.table import read_gpu_states
from stoker.gpu.status import machine_status
from stoker.wording import format_size, format_time_until, one_line

_COLORS = {"free": "green", "leased": "cyan", "busy": "yellow", "quarantined": "red"}


def _row(status: GpuState) -> list[str]:
    gpu = status.gpu
    links = [gpu.island, f"NUMA {gpu.numa}" if gpu.numa >= 0 else ""]
    user = ", ".join(map(str, status.holders or gpu.processes))
    if status.quarantine:
        user = f"{user}; quarantined: {status.quarantine.reason}" if user else status.quarantine.reason
    about = [
        gpu.id,
        gpu.model,
        gpu.arch,
        format_size(gpu.memory) if gpu.memory else "",
        ", ".join(filter(None, links)),
    ]
    return [*map(one_line, about), styled(status.state, _COLORS[status.state]), one_line(user)]


@click.command()
@output.json_option
def gpus(as_json: bool) -> None:
    """Show this machine's GPUs, who holds them, and who is waiting."""
    inventory = discover()
    states, waiters = read_gpu_states(inventory)
    for note in inventory.notes:
        output.note(note, "warning")
    if as_json:
        output.print_json(machine_status(states, waiters, inventory.notes, machine_size(), time.time()))
        return
    header = [output.dim(title) for title in ("ID", "MODEL", "ARCH", "MEMORY", "LINKS", "STATE", "DETAILS")]
    output.echo(
        output.table([header, *map(_row, states)]) if states else "This machine has no GPU that Stoker can use."
    )
    starts = expected_starts_on_machine(states, waiters, machine_size(), time.time())
    for waiter, start in zip(waiters, starts, strict=True):
        expected = f"; expected to start {format_time_until(start)}" if start else ""
        output.echo(one_line(f"Waiting: {waiter.holder}, for {waiter.request.need.describe()}{expected}"))
