"""`stoker runs`, `show`, `cancel` and `gc`."""

import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click
import msgspec

from stoker.cli import gpu_report, output, summary, verdicts
from stoker.cli.lookup import RUN_ID, find_run, project_of_runs, run_argument
from stoker.cli.output import faint, one_line
from stoker.config.files import home, load
from stoker.errors import StokerError
from stoker.project.location import find_root
from stoker.protocol.storage_rules import RETENTION_DAYS
from stoker.protocol.wire import Cancel
from stoker.store.history import documents
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.maintenance.retention import collect
from stoker.store.store import Store
from stoker.transport.cancel_notes import CancelNote
from stoker.wording import plural

if TYPE_CHECKING:
    from stoker.verdicts.findings import Cause


def _run_row(run: RunRecord, with_project: bool) -> list[str]:
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.created_at))
    about = [
        run.event,
        run.branch,
        started,
        summary.elapsed(run.created_at, run.finished_at),
        *[run.project] * with_project,
    ]
    status = f"{output.mark(summary.state(run))} {summary.word(run)}"
    return [str(run.id), status, one_line(run.title or run.workflow)[:60], *map(one_line, about)]


@click.command()
@click.option("--all", "everywhere", is_flag=True, help="Of every project, not just this one.")
@click.option("--limit", type=RUN_ID, metavar="N", help="How many.  [default: 20, or 1,000 with --json]")
@output.json_option
def runs(everywhere: bool, limit: int | None, as_json: bool) -> None:
    """List runs, newest first."""
    with Store(home()) as store:
        project = None if everywhere else project_of_runs(store)
        found = store.runs.latest(project, limit or (1000 if as_json else 20))
        if as_json:
            output.document({"runs": [documents.of_run(store, run, {}) for run in found]})
            return
    titles = ["RUN", "RESULT", "WORKFLOW", "EVENT", "BRANCH", "STARTED", "TOOK", *["PROJECT"] * (project is None)]
    rows = [list(map(faint, titles)), *(_run_row(run, project is None) for run in found)]
    output.say(output.table(rows) if found else "There is no run yet" + (" in this project." if project else "."))


def _job_lines(store: Store, job: JobRecord, cause: "Cause | None") -> Iterator[str]:
    health = store.health.of_job(job.id)
    name, took, remark = summary.job_row(job, gpu_report.overview(job, health))
    place = faint(f"on {job.identity.host}, kernel {job.identity.kernel}") if job.identity else ""
    replaced = faint(f"(attempt {job.attempt}, replaced)") if not job.current else ""
    yield "\n" + "  ".join(filter(None, [name, replaced, took, place, remark]))
    yield from (f"  {line}" for line in gpu_report.details(job, health))
    steps = store.runs.steps(job.id)
    rows = [
        [
            faint(f"{step.number:>3}"),
            f"{output.mark(step.outcome or 'in_progress')} {one_line(step.name)}",
            faint(summary.elapsed(step.started_at, step.finished_at)),
            faint(health.by_step[step.number].describe()) if step.number in health.by_step else "",
        ]
        for step in steps
    ]
    yield output.table(rows, "  ")
    if cause:
        yield f"  {faint('Likely cause:')} {one_line(cause.sentence)}"
    for one in store.runs.annotations(job.id):
        yield f"  {summary.annotation(one)}"
    for step in steps:
        yield "\n".join(f"  {faint('|')} {line}" for line in output.plain(step.summary).splitlines())


@click.command()
@run_argument
@click.option("--all", "replaced", is_flag=True, help="Also the tries that a rerun or a retry replaced.")
@output.json_option
def show(run_id: int | None, replaced: bool, as_json: bool) -> None:
    """Show a run's jobs, steps, annotations and summaries.

    RUN defaults to this project's last.
    """
    with Store(home()) as store:
        run = find_run(store, run_id)
        jobs, artifacts = store.runs.jobs(run.id, replaced), store.artifacts.of_run(run.id)
        causes = verdicts.causes(store, run, jobs)
        if as_json:
            details = documents.extend(
                documents.of_run(store, run, {}),
                documents.RunDetails,
                jobs=[documents.job_details(store, job, causes.get(job.id)) for job in jobs],
                artifacts=[documents.artifact_document(artifact) for artifact in artifacts],
            )
            output.document(details)
            return
        lines = [summary.headline(run, [job for job in jobs if job.current])]
        lines.append(faint(f"{run.file}, {run.event} on {run.ref} at {run.sha[:12]}, attempt {run.attempt}"))
        lines += (
            line
            for job in (jobs if replaced else summary.with_retried(store, run, jobs))
            for line in _job_lines(store, job, causes.get(job.id))
        )
        lines += (f"Artifact {one_line(one.name)} {faint(output.size(one.size))}" for one in artifacts)
        output.say("\n".join(filter(None, lines)))


@click.command()
@run_argument
@click.option("--force", is_flag=True, help="Skip the steps that would run after a cancel.")
@output.json_option
def cancel(run_id: int | None, force: bool, as_json: bool) -> None:
    """Cancel a run, from any terminal.

    RUN can be left out if just one run of this project is going.
    """
    with Store(home()) as store:
        if run_id is None:
            project = project_of_runs(store)
            going = [run.id for run in store.runs.unfinished() if project in (None, run.project)]
            if len(going) != 1:
                hint = f"name one: {', '.join(map(str, going))}" if going else "'stoker runs --all' lists all runs"
                raise StokerError(f"{plural(len(going), 'run')} of this project are going", hint)
            run_id = going[0]
        run = store.runs.get(run_id)
        reason, note = "it was cancelled with 'stoker cancel'", CancelNote(store.home / "work", run.id, run.attempt)
        note.leave(Cancel(reason, force))
        if not (asked := store.runs.ask_to_cancel(run.id, reason, force)):
            note.remove()
    if as_json:
        output.document({"id": run.id, "cancelling": asked})
    else:
        output.say(f"Cancelling run {run.id}." if asked else f"Run {run.id} has already ended.")


@click.command()
@click.option(
    "--days", type=click.FloatRange(0, 1e6), default=RETENTION_DAYS, show_default=True, help="Keep what is younger."
)
@click.option(
    "--results-days", type=click.FloatRange(0, 1e6), help="Also remove test and benchmark results older than this."
)
@output.json_option
def gc(days: float, results_days: float | None, as_json: bool) -> None:
    """Remove old runs, and what only they needed.

    Expired artifacts, unused caches and the workspaces of killed jobs go too. Unfinished runs are left alone.
    """
    from stoker.supervisor.workspaces import recover_abandoned

    if math.isnan(days) or math.isnan(results_days or 0):
        raise StokerError("a count of days must be a number")
    with Store(home()) as store:
        cache_days = load(find_root(), None).actions.cache_days
        removed = msgspec.structs.asdict(collect(store, time.time(), days, cache_days, results_days))
        recover_abandoned(store.work_folder)
    if as_json:
        output.document({"removed": removed})
    else:
        output.say(f"Removed {', '.join(plural(count, name[:-1]) for name, count in removed.items())}.")
