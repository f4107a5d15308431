"""The flags with which `exec` and `hook install` request GPUs."""

from pathlib import Path
from typing import Any

import click

from stoker.cli.options import combine_options
from stoker.config.runners import entry_requirements
from stoker.config.settings import RunnerConfig
from stoker.gpu.leasing.placement import GpuRequest


def _parse_count(_: click.Context, __: click.Parameter, text: str) -> int | str:
    if text != "all" and not (text.isdecimal() and len(text) < 5):
        raise click.BadParameter("give a number, or 'all'")
    return text if text == "all" else int(text)


lease_options = combine_options(
    click.option(
        "--gpus", default="1", callback=_parse_count, metavar="N", show_default=True, help="How many GPUs, or 'all'."
    ),
    click.option(
        "--vendor", type=click.Choice(["nvidia", "amd"], case_sensitive=False), help="Only GPUs from this vendor."
    ),
    click.option("--arch", metavar="NAME", help="Only this architecture, such as sm90 or gfx942."),
    click.option("--model", metavar="NAME", help="Only this model, such as h100 or mi300x."),
    click.option("--exclusive", is_flag=True, help="Let no other job run on the machine meanwhile."),
    click.option("--share", is_flag=True, help="Also take GPUs that processes outside Stoker are using."),
    click.option("--config", type=click.Path(path_type=Path), help="A stoker.toml, for its [health] table."),
)


def build_gpu_request(share: bool, **entry: Any) -> GpuRequest:
    return GpuRequest(entry_requirements(RunnerConfig(**entry)), entry["exclusive"], share)
