"""`stoker gpus`."""

import click

from stoker.cli import output
from stoker.cli.output import one_line, styled
from stoker.gpu.inventory import discover
from stoker.gpu.leases import GpuState, survey
from stoker.gpu.status import machine_status

_COLORS = {"free": "green", "leased": "cyan", "busy": "yellow", "quarantined": "red"}


def _row(one: GpuState) -> list[str]:
    gpu = one.gpu
    links = [gpu.island, f"NUMA {gpu.numa}" * (gpu.numa >= 0)]
    user = str(one.holder or "") or ", ".join(map(str, gpu.processes))
    if one.quarantine:
        user = "; ".join(
            filter(None, [user, f"quarantined: {one.quarantine.reason}" if user else one.quarantine.reason])
        )
    about = [
        gpu.id,
        gpu.model,
        gpu.arch,
        output.size(gpu.memory) if gpu.memory else "",
        ", ".join(filter(None, links)),
    ]
    return [*map(one_line, about), styled(one.state, _COLORS[one.state]), one_line(user)]


@click.command()
@output.json_option
def gpus(as_json: bool) -> None:
    """Show this machine's GPUs, who has them, and who waits."""
    inventory = discover()
    states, tickets = survey(inventory)
    for note in inventory.notes:
        output.note(note, "warning")
    if as_json:
        output.document(machine_status(states, tickets, inventory.notes))
        return
    header = [output.faint(title) for title in ("ID", "MODEL", "ARCH", "MEMORY", "LINKS", "STATE", "DETAILS")]
    output.say(output.table([header, *map(_row, states)]) if states else "This machine has no GPU that Stoker can use.")
    for ticket in tickets:
        output.say(one_line(f"Waiting: {ticket.holder}, for {ticket.request.need.describe()}"))
