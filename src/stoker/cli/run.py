"""`stoker run`."""

from typing import Any

import click

from stoker.cli import output
from stoker.cli.flags import RunFlags, Setting, run_options
from stoker.cli.session import drive
from stoker.cli.starting import prepare
from stoker.config.files import home
from stoker.errors import StokerError
from stoker.pools.fork_server import ForkServer
from stoker.project.choice import Choice
from stoker.store.history.records import JobRecord
from stoker.store.store import Store
from stoker.workflow.selection import Selection, flatten


def _nothing_runs(choice: Choice, as_json: bool) -> None:
    if choice.workflows:
        output.say("Nothing was triggered.", aside=as_json)
        for one in choice.workflows:
            output.say(output.plain(f"  {one.loaded.source.file}: {one.why_not}"), aside=as_json)
        output.say("To run a workflow whatever its filters say, name its file and give no --event.", aside=as_json)
    if as_json:
        output.document({"runs": []})


def _unmatched(selection: Selection, jobs: list[JobRecord]) -> StokerError | None:
    """A matrix that waits on an output cannot be compared with `--matrix` before the run."""
    keys = {key.lower() for job in jobs for key, _ in flatten(job.matrix or {})}
    if absent := [key for key in selection.matrix if key.lower() not in keys]:
        if any(job.skip_cause == "selection" for job in jobs):
            return StokerError("--matrix: no leg has these values", "run without it to see the legs")
        if keys:
            return StokerError(
                f"--matrix: no leg has the key '{absent[0]}'", f"the keys are: {', '.join(sorted(keys))}"
            )
    return None


@click.command()
@run_options
@click.pass_obj
def run(helper: ForkServer | None, /, **given: Any) -> int:
    """Run workflows on the working tree, uncommitted work included.

    With no FILE, the event and its filters pick the workflows. A FILE named without --event runs whatever its
    filters say. Jobs on the host have your own rights.
    """
    flags = RunFlags(**given)
    setting = Setting(flags)
    with Store(home()) as store:
        choice, requests = prepare(setting, store)
        if not requests:
            _nothing_runs(choice, flags.as_json)
            return 2 if choice.broken else 0
        ended = drive(
            store,
            setting.settings,
            helper,
            flags,
            setting.secrets,
            lambda engine: [engine.submit(*one) for one in requests],
        )
        ended.report(store, setting.settings, flags.as_json)
    if flags.jobs and any(job.skip_cause == "condition" and job.path in flags.jobs for job in ended.all_jobs):
        output.note("--force runs a job named with --job whatever its 'if' says")
    mistake = None if ended.status else _unmatched(setting.selection, ended.all_jobs)
    if choice.broken:
        mistake = StokerError(f"{', '.join(choice.broken)} did not run", "the mistakes are at the top of the output")
    if mistake and not ended.interrupted:
        output.error(mistake)
        return mistake.status
    return ended.status
