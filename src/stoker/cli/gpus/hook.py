"""`stoker hook`: installs and runs the job hooks for GitHub's own runner."""

from pathlib import Path
from typing import Any

import click

from stoker.cli.gpus.flags import build_gpu_request, lease_options
from stoker.cli.terminal import output
from stoker.config import files
from stoker.config.home import private_home
from stoker.gpu.inventory import discover
from stoker.standalone import github_runner_hooks, github_runner_job
from stoker.worker.github_runner.hooks import VARIABLES

_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
_runner_option = click.option("--runner", type=_FOLDER, default=".", help="The runner's folder. Default: this one.")


@click.group()
def hook() -> None:
    """Give each job of GitHub's own runner leased, checked GPUs.

    Several runners can then share one machine, with no workflow edited.
    """


@hook.command()
@_runner_option
@lease_options
@output.json_option
def install(runner: Path, config: Path | None, as_json: bool, **gpu_options: Any) -> None:
    """Add the hooks to a runner, or change what its jobs get.

    \b
    cd actions-runner && stoker hook install --gpus 2
    """
    request = build_gpu_request(**gpu_options)
    files.load(None, config)
    folder = github_runner_hooks.install(runner, private_home(), request, config)
    if not github_runner_hooks.looks_like_a_runner(runner):
        output.note(f"{runner} does not look like a runner's folder: it has no config.sh", "warning")
    inventory = discover()
    if request.need.count != 0 and len(inventory.fitting(request.need)) < (request.need.count or 1):
        output.note(f"every job will fail, since this machine has {inventory.describe()}", "warning")
    if as_json:
        output.print_json({"runner": str(runner), **{stage: str(folder / f"{stage}.sh") for stage in VARIABLES}})
    else:
        output.echo(f"Each job of the runner in {runner} will get {request.need.describe()}. Restart the runner now.")


@hook.command()
@_runner_option
@output.json_option
def uninstall(runner: Path, as_json: bool) -> None:
    """Put a runner's .env file back as it was."""
    github_runner_hooks.uninstall(runner)
    if as_json:
        output.print_json({"runner": str(runner)})
    else:
        output.echo(f"The hooks are removed from {runner}. Restart the runner now.")


@hook.command(hidden=True)
@click.argument("folder", type=_FOLDER)
def started(folder: Path) -> int:
    return github_runner_job.started(folder)


@hook.command(hidden=True)
@click.argument("folder", type=_FOLDER)
def completed(folder: Path) -> int:
    return github_runner_job.completed(folder)
