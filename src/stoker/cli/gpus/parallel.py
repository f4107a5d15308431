"""`stoker parallel`: runs one command for each item, across GPUs."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from msgspec.structs import replace

from stoker.cli.gpus.flags import build_gpu_request, lease_options
from stoker.cli.options import times_option
from stoker.cli.terminal import output
from stoker.cli.terminal.item_display import ItemDisplay
from stoker.errors import MachineError, StokerError
from stoker.gpu.inventory import discover
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.visibility import split_devices
from stoker.items.parallel.held_gpus import HELD, HeldGpu, held_gpus
from stoker.items.parallel.runner import run_items
from stoker.items.parallel.template import has_placeholder
from stoker.items.times import read_times
from stoker.wording import plural

_SEPARATOR = ":::"
_EXAMPLE = "write it like this: stoker parallel -- pytest {} ::: tests/test_*.py"


def _command_and_items(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    if words.count(_SEPARATOR) != 1:
        raise StokerError(f"exactly one '{_SEPARATOR}' must stand between the command and its items", _EXAMPLE)
    position = words.index(_SEPARATOR)
    command, items = words[:position], words[position + 1 :]
    if not command:
        raise StokerError(f"there is no command before '{_SEPARATOR}'", _EXAMPLE)
    program, space, _ = command[0].partition(" ")
    if space and not has_placeholder(program) and shutil.which(program) and not shutil.which(command[0]):
        hint = "remove the quotes around it, or put 'sh -c' before it"
        raise StokerError(f"'{command[0]}' is not a program, and no shell runs the command", hint)
    if re.match(r"\w+=", command[0]):
        raise StokerError(f"'{command[0]}' is not a program, and no shell runs the command", "put 'env' before it")
    return command, items


def _gpus_of_this_job(count: int | None) -> list[HeldGpu]:
    """Return so many of the GPUs that are held already, or all of them. Waiting for more could deadlock."""
    holds_any = bool(split_devices(os.environ[HELD]))
    gpus = held_gpus(os.environ, discover().gpus if holds_any else [])
    if (count or 0) > len(gpus):
        raise MachineError(
            f"this runs inside a job that has only {plural(len(gpus), 'GPU')}", "give that job more GPUs"
        )
    return gpus[:count]


def _default_request(request: GpuRequest, items: int) -> GpuRequest:
    """Without --gpus, take all of the machine's GPUs, if it has any. But never wait for more than there are items."""
    from stoker.gpu.leasing.table import read_gpu_states

    need, inventory = request.need, discover()
    one_each = replace(need, count=items)
    usable = {state.gpu.id for state in read_gpu_states(inventory)[0] if state.state in ("free", "leased")}
    if items < sum(gpu.id in usable for gpu in inventory.fitting(one_each)):
        return replace(request, need=one_each)
    return replace(request, need=replace(need, optional=not (need.vendor or need.arch or need.model)))


def _lease_and_start_again(
    arguments: Sequence[str], name: str, request: GpuRequest, config: Path | None, as_json: bool, quiet: bool
) -> int:
    """Lease GPUs, and run `stoker parallel` with these arguments under the lease."""
    from stoker.cli.gpus.execute import event_printer, run_leased
    from stoker.config import files
    from stoker.standalone.leased_command import LeasedCommand

    def report_error(error: StokerError) -> None:
        output.print_error(error)
        if as_json:
            output.print_json_error(error)

    words = [sys.executable, "-P", "-m", "stoker", "parallel", *arguments]
    command = LeasedCommand(words, name, handles_faults=True, report_error=report_error)
    return run_leased(command, request, files.load(None, config), event_printer(quiet))


@click.command("parallel", context_settings={"allow_interspersed_args": False, "default_map": {"gpus": "all"}})
@click.option(
    "--per-gpu",
    type=click.IntRange(1, 256),
    default=1,
    metavar="K",
    show_default=True,
    help="How many items run on each GPU at a time.",
)
@times_option
@lease_options
@click.option("--name", default="", metavar="TEXT", help="The name that other users see. Default: the program's name.")
@click.option("--quiet", "-q", is_flag=True, help="Print only the items' output, warnings and failures.")
@output.json_option
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND... ::: ITEM...")
def parallel(
    words: tuple[str, ...],
    per_gpu: int,
    times_file: Path | None,
    name: str,
    quiet: bool,
    as_json: bool,
    config: Path | None,
    **gpu_options: Any,
) -> int:
    """Run one command for each item, across GPUs, longest first, and merge their reports.

    In the command, {} is the item, {/} its file name, {.} and {/.} the same without the suffix, and {#} its number.
    Inside a job this uses the job's GPUs. Anywhere else it leases and checks them, as 'stoker exec' does.
    """
    command, items = _command_and_items(words)
    request = build_gpu_request(**gpu_options)
    if not items:  # as when 'stoker split' has left this leg none
        output.note("there are no items to run")
        if as_json:
            output.print_json({"items": [], "reports": []})
        return 0
    if HELD not in os.environ:
        if click.get_current_context().get_parameter_source("gpus") is ParameterSource.DEFAULT_MAP:
            request = _default_request(request, len(items))
        flags = [f"--per-gpu={per_gpu}", *(flag for flag, on in {"--json": as_json, "--quiet": quiet}.items() if on)]
        holder = name or os.path.basename(command[0])
        with ExitStack() as stack:
            if times_file:  # it is read now, so a bad one is refused at once, and only once, since it may be a pipe
                copy = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="stoker-times-"))
                print(json.dumps(read_times(items, times_file)), file=copy, flush=True)
                flags.append(f"--times={copy.name}")
            return _lease_and_start_again([*flags, "--", *words], holder, request, config, as_json, quiet)
    gpus = _gpus_of_this_job(request.need.count)
    display = ItemDisplay(len(items), as_json, quiet)
    if gpus:
        display.note(f"Running {plural(len(items), 'item')} on {plural(len(gpus), 'GPU')}, {per_gpu} at a time on each")
    else:
        display.note(f"Running {plural(len(items), 'item')} with no GPU, {per_gpu} at a time")
    summary = run_items(command, items, gpus, per_gpu, times_file, display)
    display.show_summary(summary)
    if as_json:
        output.print_json({"items": summary.items, "reports": list(map(str, summary.reports))})
    return summary.exit_status
