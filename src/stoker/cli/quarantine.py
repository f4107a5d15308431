"""`stoker quarantine`."""

import time
from collections.abc import Sequence

import click
from msgspec.structs import asdict

from stoker.cli import output
from stoker.cli.output import one_line
from stoker.errors import StokerError
from stoker.gpu import quarantine as ledger
from stoker.gpu.inventory import discover
from stoker.gpu.model import Gpu, named
from stoker.gpu.status import quarantine_document
from stoker.wording import plural

_LONGEST_REASON = 1000


def _ids(board: str, gpus: Sequence[Gpu]) -> list[str]:
    return [gpu.id for gpu in gpus if gpu.board == board]


def _title(board: str, gpus: Sequence[Gpu]) -> str:
    first, *others = _ids(board, gpus)
    return f"{first} (with {plural(len(others), 'other partition')})" if others else first


def _finish(gpus: Sequence[Gpu], machine: Sequence[Gpu], as_json: bool, **more: object) -> None:
    if advice := ledger.sharing_advice():
        output.note(f"quarantine holds for this user only; to share it, {advice}")
    if as_json:
        entries = [
            {
                "id": (ids := _ids(one.gpu.board, gpus))[0],
                "ids": ids,
                "board": one.gpu.board,
                "model": one.gpu.model,
            }
            | asdict(quarantine_document(one))
            for one in ledger.of_machine(machine)
        ]
        output.document({"quarantined": entries, "scope": "user" if advice else "machine", **more})


@click.group()
def quarantine() -> None:
    """Keep jobs off a board, or let them back.

    An ID is one from `stoker gpus`, a board id or a PCI address. All partitions of a board go together.
    """


@quarantine.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@click.option("--reason", default="", metavar="TEXT", help="Why, for whoever finds it later.")
@output.json_option
def add(ids: tuple[str, ...], reason: str, as_json: bool) -> None:
    """Give these GPUs no more jobs. One that is running there may finish."""
    if len(reason) > _LONGEST_REASON:
        raise StokerError(f"--reason is longer than {_LONGEST_REASON} characters", "shorten it")
    gpus = ledger.known_gpus(machine := discover().gpus)
    for gpu in {gpu.board: gpu for gpu in (named(name, gpus) for name in ids)}.values():
        is_new = ledger.add(gpu, one_line(reason) or "taken out by hand")
        output.say(f"{_title(gpu.board, gpus)} {'is' if is_new else 'stays'} quarantined", aside=as_json)
    _finish(gpus, machine, as_json)


@quarantine.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--all", "everything", is_flag=True, help="Every quarantined GPU of this machine.")
@output.json_option
def release(ids: tuple[str, ...], everything: bool, as_json: bool) -> None:
    """Let jobs use these GPUs again, unchecked. `stoker doctor --deep` checks them first."""
    if bool(ids) == everything:
        raise StokerError("name the GPUs to release, or give --all, but not both", "see 'stoker quarantine list'")
    gpus = ledger.known_gpus(machine := discover().gpus)
    barred = ledger.current()
    chosen = [named(name, gpus) for name in ids] or [gpu for gpu in gpus if gpu.board in barred]
    released = []
    for gpu in {gpu.board: gpu for gpu in chosen}.values():
        partitions = ledger.release_if_quarantined(gpu, gpus)
        released += partitions
        said = "is released" if partitions else "was not quarantined"
        output.say(one_line(f"{_title(gpu.board, gpus)} {said}"), aside=as_json)
    if not chosen:
        output.say("No GPU is quarantined.", aside=as_json)
    _finish(gpus, machine, as_json, released=released)


@quarantine.command("list")
@output.json_option
def list_quarantined(as_json: bool) -> None:
    """Show the quarantined GPUs, with the evidence."""
    gpus = ledger.known_gpus(machine := discover().gpus)
    entries = ledger.of_machine(machine)
    for entry in () if as_json else entries:
        since = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.at))
        by = f"in '{entry.job}' ({entry.user})" if entry.job else f"by {entry.user}"
        output.say(one_line(f"{_title(entry.gpu.board, gpus)}: {entry.gpu.model}, since {since}, {by}"))
        for one in entry.evidence:
            output.say(f"  {one_line('; '.join(filter(None, (one.message, one.advice))))}")
    if not entries and not as_json:
        output.say("No GPU is quarantined.")
    _finish(gpus, machine, as_json)
