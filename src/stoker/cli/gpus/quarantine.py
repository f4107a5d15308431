"""`stoker quarantine`: adds, releases and lists quarantined GPUs."""

from collections.abc import Sequence

import click
from msgspec.structs import asdict

from stoker.cli.terminal import output
from stoker.errors import StokerError
from stoker.gpu.health import quarantine as ledger
from stoker.gpu.inventory import discover
from stoker.gpu.model import Gpu, find_gpu
from stoker.gpu.status import quarantine_document
from stoker.wording import format_local_time, one_line, plural

_MAX_REASON_LENGTH = 1000


def _partition_ids(board: str, gpus: Sequence[Gpu]) -> list[str]:
    return [gpu.id for gpu in gpus if gpu.board == board]


def _title(board: str, gpus: Sequence[Gpu]) -> str:
    first, *others = _partition_ids(board, gpus)
    return f"{first} (with {plural(len(others), 'other partition')})" if others else first


def _print_state(gpus: Sequence[Gpu], machine: Sequence[Gpu], as_json: bool, **more: object) -> None:
    """Say if the quarantine applies only to this user and, with --json, print the quarantined GPUs."""
    if advice := ledger.sharing_advice():
        output.note(f"quarantine holds for this user only; to share it, {advice}")
    if as_json:
        entries = []
        for record in ledger.records_for_machine(machine):
            ids = _partition_ids(record.gpu.board, gpus)
            about = {"id": ids[0], "ids": ids, "board": record.gpu.board, "model": record.gpu.model}
            entries.append(about | asdict(quarantine_document(record)))
        output.print_json({"quarantined": entries, "scope": "user" if advice else "machine", **more})


@click.group()
def quarantine() -> None:
    """Take GPUs out of service, or put them back.

    An ID is one from `stoker gpus`, a board id or a PCI address. It applies to all partitions of a physical GPU.
    """


@quarantine.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--all", "everything", is_flag=True, help="Every GPU of this machine.")
@click.option("--reason", default="", metavar="TEXT", help="The reason, which is shown with the GPU.")
@output.json_option
def add(ids: tuple[str, ...], everything: bool, reason: str, as_json: bool) -> None:
    """Stop giving these GPUs to jobs. A job that is running on one may finish."""
    if bool(ids) == everything:
        raise StokerError("name the GPUs to quarantine, or give --all, but not both", "see 'stoker gpus'")
    if len(reason) > _MAX_REASON_LENGTH:
        raise StokerError(f"--reason is longer than {_MAX_REASON_LENGTH} characters", "shorten it")
    machine = discover().gpus
    gpus = ledger.known_gpus(machine)
    if not (chosen := [find_gpu(name, gpus) for name in ids] or machine):
        raise StokerError("this machine has no GPU to quarantine", "'stoker fleet drain' keeps all jobs off it")
    for gpu in {gpu.board: gpu for gpu in chosen}.values():
        is_new = ledger.add(gpu, one_line(reason) or "taken out by hand")
        output.echo(f"{_title(gpu.board, gpus)} {'is' if is_new else 'stays'} quarantined", to_stderr=as_json)
    _print_state(gpus, machine, as_json)


@quarantine.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--all", "everything", is_flag=True, help="Every quarantined GPU of this machine.")
@output.json_option
def release(ids: tuple[str, ...], everything: bool, as_json: bool) -> None:
    """Let jobs use these GPUs again, unchecked. `stoker doctor --deep` checks them first."""
    if bool(ids) == everything:
        raise StokerError("name the GPUs to release, or give --all, but not both", "see 'stoker quarantine list'")
    machine = discover().gpus
    gpus = ledger.known_gpus(machine)
    quarantined = ledger.active_records()
    chosen = [find_gpu(name, gpus) for name in ids] or [gpu for gpu in gpus if gpu.board in quarantined]
    released = []
    for gpu in {gpu.board: gpu for gpu in chosen}.values():
        partitions = ledger.release_if_quarantined(gpu, gpus)
        released += partitions
        result = "is released" if partitions else "was not quarantined"
        output.echo(one_line(f"{_title(gpu.board, gpus)} {result}"), to_stderr=as_json)
    if not chosen:
        output.echo("No GPU is quarantined.", to_stderr=as_json)
    _print_state(gpus, machine, as_json, released=released)


@quarantine.command("list")
@output.json_option
def list_quarantined(as_json: bool) -> None:
    """Show the quarantined GPUs, with the evidence."""
    machine = discover().gpus
    gpus = ledger.known_gpus(machine)
    entries = ledger.records_for_machine(machine)
    for entry in () if as_json else entries:
        since = format_local_time(entry.at)
        by = f"in '{entry.job}' ({entry.user})" if entry.job else f"by {entry.user}"
        output.echo(one_line(f"{_title(entry.gpu.board, gpus)}: {entry.gpu.model}, since {since}, {by}"))
        for finding in entry.evidence:
            output.echo(f"  {one_line('; '.join(filter(None, (finding.message, finding.advice))))}")
    if not entries and not as_json:
        output.echo("No GPU is quarantined.")
    _print_state(gpus, machine, as_json)
