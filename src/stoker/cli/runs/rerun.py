"""`stoker rerun`: starts a new attempt of a finished run."""

import os
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from stoker.cli.runs.arguments import find_runs, run_argument
from stoker.cli.terminal import output
from stoker.cli.workflows.flags import SessionFlags, session_options
from stoker.cli.workflows.foreground import run_in_foreground
from stoker.config import files as config
from stoker.engine.engine import Engine
from stoker.engine.request import RunRequest
from stoker.errors import StokerError
from stoker.git import snapshot
from stoker.pools.local.fork_server import ForkServer
from stoker.project.events import NO_COMMIT
from stoker.project.location import find_project
from stoker.store.history.records import RunRecord
from stoker.store.service.served_runs import ServedRuns
from stoker.store.store import Store


def _request_for_rerun(store: Store, run: RunRecord, flags: SessionFlags, secrets: dict[str, str]) -> RunRequest:
    """Return a run's request for another attempt. It raises StokerError before the last attempt is replaced."""
    request = msgspec.json.decode(store.runs.request(run.id), type=RunRequest)
    if run.status != "completed":
        raise StokerError(f"run {run.id} is still going", f"wait for it, or use 'stoker cancel {run.id}'")
    if request.sweep:
        raise StokerError(f"run {run.id} is a sweep", "repeat the 'stoker sweep' command")
    if missing := [name for name in request.secret_names if name not in secrets]:
        hint = f"add {' '.join(f'--secret {name}' for name in missing)}; NAME= leaves one empty"
        raise StokerError(f"run {run.id} was given secrets, which are never stored", hint)
    if request.sha != NO_COMMIT and not snapshot.is_complete(
        Path(request.folder), store.home / "snapshots", request.sha
    ):
        message = f"{request.folder} no longer holds the commit that run {run.id} tested"
        raise StokerError(message, "start a new one with 'stoker run'")
    before = request.options
    options = replace(
        before,
        share=before.share or flags.share,
        allow_sudo=before.allow_sudo or flags.allow_sudo,
        shell_on_failure=flags.shell_on_failure,
        keep_workspace=flags.keep_workspace,
    )
    return replace(request, options=options, github=request.github | {"triggering_actor": find_project().actor})


def _rerun_on_server(store: Store, run: RunRecord, failed: bool, as_json: bool) -> int:
    from stoker.cli.service import server_runs
    from stoker.server import control

    return server_runs.report(
        store,
        control.send_request(store.home, control.RerunRequest(find_project().actor, run.id, failed)),
        True,
        as_json,
    )


@click.command()
@run_argument
@click.option("--failed", is_flag=True, help="Keep the jobs that passed, with their outputs and artifacts.")
@session_options
@click.pass_obj
def rerun(fork_server: ForkServer | None, /, run_id: int | None, failed: bool, **options: Any) -> int:
    """Repeat a run, on the same snapshot and with the same event.

    RUN defaults to all the runs that this project's last command started. Secrets are never stored, so give them again.
    A run of 'stoker serve' is repeated by the server.
    """
    flags = SessionFlags(**options)
    secrets = flags.read_secrets()
    with Store(config.home()) as store:
        runs = find_runs(store, run_id)
        if failed:
            results = {run.id: {run.conclusion, *(job.conclusion for job in store.runs.jobs(run.id))} for run in runs}
            runs = [run for run in runs if results[run.id] - {"success", "skipped"}]
        if not runs:
            output.echo("No job failed, so nothing runs again.", to_stderr=flags.as_json)
            if flags.as_json:
                output.print_json({"runs": []})
            return 0
        runs[0].check_may_be_repeated()
        if ServedRuns(store.database).get(runs[0].id):
            if secrets:
                raise StokerError(f"run {runs[0].id} is the server's, and takes stored secrets", "see 'stoker secret'")
            return _rerun_on_server(store, runs[0], failed, flags.as_json)
        requests = [(run.id, _request_for_rerun(store, run, flags, secrets)) for run in runs]
        first = requests[0][1]
        earlier = Path(first.config) if os.path.isfile(first.config) else None
        settings = config.load(Path(first.folder), flags.config or earlier)

        def start(engine: Engine) -> list[RunRecord]:
            return [engine.repeat(number, request, failed) for number, request in requests]

        finished = run_in_foreground(store, settings, fork_server, flags, secrets, start)
        finished.report(store, settings, flags.as_json)
    return finished.status
