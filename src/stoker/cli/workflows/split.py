"""`stoker split`: prints one shard's items."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from stoker import files
from stoker.cli.options import times_option
from stoker.cli.terminal import output
from stoker.errors import StokerError
from stoker.items.shards import split_items
from stoker.items.times import has_shared_times, read_times, settle_shard
from stoker.protocol.job_api import MAX_ITEMS
from stoker.wording import format_duration, plural

_MAX_SHARDS = 10_000


def _listed_in(name: str) -> list[str]:
    text = files.decode(sys.stdin.buffer.read(), "stdin") if name == "-" else files.read_text(Path(name))
    if "\0" in text:
        raise StokerError(f"{name} holds a NUL character", "save it as UTF-8, with one item on each line")
    return [line.strip() for line in text.split("\n") if line.strip()]


def _check_items(items: Sequence[str], as_json: bool) -> None:
    if not items:
        raise StokerError("there are no items to split", "name them as arguments, or with --items FILE")
    if len(items) > MAX_ITEMS:
        raise StokerError(f"there are more than {MAX_ITEMS:,} items", "split files or classes, and not single tests")
    if "" in items:
        raise StokerError("an item is empty", "check for a variable that is not set")
    if not as_json and (broken := next((item for item in items if "\n" in item), None)):
        hint = "if it is a list, remove the quotes around it or use --items; --json can print it as it is"
        raise StokerError(f"the item {broken[:100]!r} has a line break", hint)


def _explain(share: str, own: list[str], times: Mapping[str, float], file: Path | None) -> None:
    """Say on standard error what the shard is based on, which is how two legs' logs can be compared."""
    if not own:
        output.note(f"{share}. Given no item, a command such as pytest runs all tests; 'xargs -r' skips it", "warning")
    elif times:
        unknown = sum(item not in times for item in own)
        seconds = format_duration(sum(times.get(item, 0) for item in own))
        output.note(f"{share}: {seconds}" + (f", and {unknown} with no known time" if unknown else ""))
    elif file:
        output.note(f"{share}. {file} names none of the items, so they are dealt out in turn", "warning")
    elif has_shared_times():
        output.note(f"{share}. No times are known yet, so the items are dealt out in turn")
    else:
        output.note(f"{share}, dealt out in turn. This job has no times that all legs share; pass --times", "warning")


@click.command()
@click.option("--index", required=True, type=click.IntRange(0), metavar="I", help="The shard to print, from 0.")
@click.option("--total", required=True, type=click.IntRange(1, _MAX_SHARDS), metavar="N", help="How many shards.")
@times_option
@click.option("--items", "items_file", metavar="FILE", help="Read more items, one a line; - is standard input.")
@output.json_option
@click.argument("items", metavar="ITEM...", nargs=-1)
def split(
    index: int, total: int, times_file: Path | None, items_file: str | None, as_json: bool, items: tuple[str, ...]
) -> None:
    """Print one shard of the items, balanced by measured time.

    An item is a test file, a folder, a test's id or name, or any other text. All legs of a run see the same times, so
    each item is in exactly one shard. Items whose time is not known are spread evenly.
    """
    if index >= total:
        raise StokerError(f"there is no shard {index} of {total}", f"--index counts from 0, so the last is {total - 1}")
    distinct = list(dict.fromkeys([*items, *(_listed_in(items_file) if items_file else ())]))
    _check_items(distinct, as_json)
    times = read_times(distinct, times_file)
    own = settle_shard(distinct, split_items(distinct, times, total)[index])
    _explain(f"shard {index} of {total} has {len(own)} of {plural(len(distinct), 'item')}", own, times, times_file)
    if as_json:
        seconds = round(sum(times.get(item, 0.0) for item in own), 3)
        output.print_json({"items": own, "seconds": seconds, "unknown": [item for item in own if item not in times]})
    elif own:
        output.echo("\n".join(own).encode())  # as bytes, which are printed unchanged
