"""`stoker run`: runs workflows on the working tree."""

import importlib
from typing import Any

import click

from stoker import fast_imports
from stoker.cli.terminal import output
from stoker.cli.workflows.flags import RunFlags, RunSetup, run_options
from stoker.config.files import home
from stoker.engine.left_out import was_left_out
from stoker.errors import StokerError
from stoker.pools.local.fork_server import ForkServer
from stoker.project.triggering import TriggerResult
from stoker.store.history.records import JobRecord
from stoker.wording import strip_escapes
from stoker.workflow.selection import JobSelection, flatten_matrix


def _print_nothing_triggered(result: TriggerResult, as_json: bool) -> None:
    if result.workflows:
        output.echo("Nothing was triggered.", to_stderr=as_json)
        for decision in result.workflows:
            output.echo(strip_escapes(f"  {decision.loaded.source.file}: {decision.why_not}"), to_stderr=as_json)
        output.echo("To run a workflow whatever its filters say, name its file and give no --event.", to_stderr=as_json)
    if as_json:
        output.print_json({"runs": []})


def _matrix_error(selection: JobSelection, jobs: list[JobRecord]) -> StokerError | None:
    """Return an error if `--matrix` matched no leg of the finished run.

    A matrix that depends on a job's output cannot be compared with `--matrix` before the run.
    """
    keys = {key.lower() for job in jobs for key, _ in flatten_matrix(job.matrix or {})}
    if absent := [key for key in selection.matrix if key.lower() not in keys]:
        if any(job.skip_cause == "selection" and not was_left_out(job) for job in jobs):
            return StokerError("--matrix: no leg has these values", "run without it to see the legs")
        if keys:
            return StokerError(
                f"--matrix: no leg has the key '{absent[0]}'", f"the keys are: {', '.join(sorted(keys))}"
            )
    return None


def _load_engine() -> None:
    with fast_imports.lazy_patterns():
        fast_imports.import_asyncio()
        importlib.import_module("stoker.cli.workflows.foreground")


@click.command()
@run_options
@click.pass_obj
def run(fork_server: ForkServer | None, /, **options: Any) -> int:
    """Run workflows on the working tree, uncommitted work included.

    With no FILE, the event and its filters pick the workflows. A FILE named without --event runs whatever its
    filters say. Jobs on the host run with your user's permissions.
    """
    flags = RunFlags(**options)
    setup = RunSetup(flags, while_git_works=_load_engine)
    from stoker.cli.workflows.foreground import run_in_foreground
    from stoker.cli.workflows.run_requests import prepare_requests
    from stoker.store.store import Store

    with Store(home()) as store:
        result, requests = prepare_requests(setup, store)
        if not requests:
            _print_nothing_triggered(result, flags.as_json)
            return 2 if result.broken else 0
        finished = run_in_foreground(
            store,
            setup.settings,
            fork_server,
            flags,
            setup.secrets,
            lambda engine: [engine.submit(request, workflow) for request, workflow in requests],
        )
        if fork_server:
            fork_server.stop()  # it ends while the summary is printed and the store is closed
        finished.report(store, setup.settings, flags.as_json)
    if flags.jobs and any(job.skip_cause == "condition" and job.path in flags.jobs for job in finished.all_jobs):
        output.note("--force runs a job named with --job whatever its 'if' says")
    error = None if finished.status else _matrix_error(setup.selection, finished.all_jobs)
    if result.broken:
        error = StokerError(f"{', '.join(result.broken)} did not run", "the mistakes are at the top of the output")
    if error and not finished.interrupted:
        output.print_error(error)
        return error.status
    return finished.status
