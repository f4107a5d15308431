"""`stoker runs`, `show`, `cancel` and `gc`."""

import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click
import msgspec

from stoker.cli.options import RUN_ID
from stoker.cli.runs import failure_causes
from stoker.cli.runs.arguments import find_run, project_filter, run_argument
from stoker.cli.terminal import gpu_summary, output, summary
from stoker.cli.terminal.output import dim
from stoker.config.files import home, load
from stoker.errors import StokerError
from stoker.project.location import find_root
from stoker.protocol.storage_rules import RETENTION_DAYS
from stoker.protocol.wire import Cancel
from stoker.results.environment import describe_environment
from stoker.store.history import documents
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.maintenance.retention import remove_expired
from stoker.store.store import Store
from stoker.transport.cancel_notes import CancelNote
from stoker.wording import format_local_time, format_size, one_line, plural, strip_escapes

if TYPE_CHECKING:
    from stoker.verdicts.failures.findings import FailureCause


def _run_row(run: RunRecord, with_project: bool) -> list[str]:
    started = format_local_time(run.created_at)
    about = [run.event, run.branch, started, summary.elapsed(run.created_at, run.finished_at)]
    if with_project:
        about.append(run.project)
    status = f"{output.mark(run.state)} {summary.status_word(run)}"
    return [str(run.id), status, one_line(run.workflow)[:30], one_line(run.display_title)[:50], *map(one_line, about)]


@click.command()
@click.option("--all", "everywhere", is_flag=True, help="List the runs of every project, not just this one.")
@click.option("--limit", type=RUN_ID, metavar="N", help="How many runs to list.  [default: 20, or 1,000 with --json]")
@output.json_option
def runs(everywhere: bool, limit: int | None, as_json: bool) -> None:
    """List runs, newest first."""
    with Store(home()) as store:
        project = None if everywhere else project_filter(store)
        found = store.runs.latest(project, limit or (1000 if as_json else 20), with_holding=True)
        if as_json:
            output.print_json({"runs": [documents.run_document(store, run, {}) for run in found]})
            return
    titles = ["RUN", "RESULT", "WORKFLOW", "TITLE", "EVENT", "BRANCH", "STARTED", "TOOK"]
    if project is None:
        titles.append("PROJECT")
    rows = [list(map(dim, titles)), *(_run_row(run, project is None) for run in found)]
    nothing = "This project has no runs yet." if project else "There are no runs yet."
    output.echo(output.table(rows) if found else nothing)


def _about(run: RunRecord) -> Iterator[str]:
    if not run.is_holding:
        commit = f" on {run.ref} at {run.sha[:12]}" if run.sha else ""
        yield one_line(f"{run.file}, {run.event}{commit}, attempt {run.attempt}")
    if run.url:
        yield f"These are its jobs on Stoker's machines. The whole run is at {run.url}"


def _job_lines(store: Store, job: JobRecord, cause: "FailureCause | None") -> Iterator[str]:
    health = store.gpu_health.summarize_job(job.id)
    name, took, remark = summary.job_row(job, gpu_summary.overview(job, health))
    place = dim(f"on {job.identity.host}, kernel {job.identity.kernel}") if job.identity else ""
    replaced = dim(f"(attempt {job.attempt}, replaced)") if not job.current else ""
    yield "\n" + "  ".join(filter(None, [name, replaced, took, place, remark]))
    yield from (f"  {line}" for line in gpu_summary.details(job, health))
    if environment := store.environments.of_job(job.id):
        yield dim(f"  Ran with {'; '.join(describe_environment(environment))}")
    steps = store.runs.steps(job.id)
    rows = [
        [
            dim(f"{step.number:>3}"),
            f"{output.mark(step.outcome or 'in_progress')} {one_line(step.name)}",
            dim(summary.elapsed(step.started_at, step.finished_at)),
            dim(health.by_step[step.number].describe()) if step.number in health.by_step else "",
        ]
        for step in steps
    ]
    yield output.table(rows, "  ")
    if cause:
        yield f"  {dim('Likely cause:')} {one_line(cause.sentence)}"
    for annotation in store.runs.annotations(job.id):
        yield f"  {summary.format_annotation(annotation)}"
    for step in steps:
        yield "\n".join(f"  {dim('|')} {line}" for line in strip_escapes(step.summary).splitlines())


@click.command()
@run_argument
@click.option("--all", "replaced", is_flag=True, help="Also the tries that a rerun or a retry replaced.")
@output.json_option
def show(run_id: int | None, replaced: bool, as_json: bool) -> None:
    """Show a run's jobs, steps, annotations and summaries.

    RUN defaults to this project's latest run.
    """
    with Store(home()) as store:
        run = find_run(store, run_id)
        jobs, artifacts = store.runs.jobs(run.id, replaced), store.artifacts.list_current(run.id)
        causes = failure_causes.causes(store, run, jobs)
        if as_json:
            details = documents.extend(
                documents.run_document(store, run, {}),
                documents.RunDetails,
                jobs=[documents.job_details(store, job, causes.get(job.id)) for job in jobs],
                artifacts=[documents.artifact_document(artifact) for artifact in artifacts],
            )
            output.print_json(details)
            return
        lines = [summary.headline(run, [job for job in jobs if job.current])]
        lines += map(dim, _about(run))
        lines += (
            line
            for job in (jobs if replaced else summary.with_retried(store, run, jobs))
            for line in _job_lines(store, job, causes.get(job.id))
        )
        lines += (f"Artifact {one_line(artifact.name)} {dim(format_size(artifact.size))}" for artifact in artifacts)
        output.echo("\n".join(filter(None, lines)))


@click.command()
@run_argument
@click.option("--force", is_flag=True, help="Skip the steps that would run after a cancel.")
@output.json_option
def cancel(run_id: int | None, force: bool, as_json: bool) -> None:
    """Cancel a run, from any terminal.

    RUN can be left out if exactly one run of this project is in progress.
    """
    with Store(home()) as store:
        if run_id is None:
            project = project_filter(store)
            unfinished = (run for run in store.runs.unfinished() if not run.is_holding)
            active = [run.id for run in unfinished if project in (None, run.project)]
            if len(active) != 1:
                hint = f"name one: {', '.join(map(str, active))}" if active else "'stoker runs --all' lists all runs"
                raise StokerError(f"{plural(len(active), 'run')} of this project are in progress", hint)
            run_id = active[0]
        run = store.runs.get(run_id)
        reason, note = "it was cancelled with 'stoker cancel'", CancelNote(store.work_folder, run.id, run.attempt)
        if not run.on_github_runners:  # a runner's supervisor knows of no run
            note.write(Cancel(reason, force))
        if not (requested := store.runs.request_cancel(run.id, reason, force)):
            note.remove()
    if as_json:
        output.print_json({"id": run.id, "cancelling": requested})
    else:
        output.echo(f"Cancelling run {run.id}." if requested else f"Run {run.id} has already ended.")
    if run.url:
        output.note(f"this reaches only the jobs that run on Stoker's machines now; cancel the whole run at {run.url}")


@click.command()
@click.option(
    "--days",
    type=click.FloatRange(0, 1e6),
    default=RETENTION_DAYS,
    show_default=True,
    help="Keep runs for this many days.",
)
@click.option(
    "--results-days", type=click.FloatRange(0, 1e6), help="Also remove test and benchmark results older than this."
)
@click.option("--keep-warm-caches", is_flag=True, help="Do not empty the warm caches of pip, uv and the other tools.")
@output.json_option
def gc(days: float, results_days: float | None, keep_warm_caches: bool, as_json: bool) -> None:
    """Remove old runs, and the files that only they use.

    Expired artifacts, unused caches and the workspaces of killed jobs are removed too, and this machine's warm caches
    are emptied. Unfinished runs are left alone.
    """
    from stoker.supervisor import kept_workspaces
    from stoker.supervisor.workspaces import recover_abandoned
    from stoker.worker.warm_caches import eviction

    if math.isnan(days) or math.isnan(results_days or 0):
        raise StokerError("the number of days must be a number")
    with Store(home()) as store:
        cache_days = load(find_root(), None).actions.cache_days
        removed = msgspec.structs.asdict(remove_expired(store, time.time(), days, cache_days, results_days))
        recover_abandoned(store.work_folder)
        removed["workspaces"] = kept_workspaces.remove_older(store.work_folder, time.time() - 86_400 * days)
        removed["warm_caches"] = 0 if keep_warm_caches else eviction.clear(store.home)
    if as_json:
        output.print_json({"removed": removed})
    else:
        output.echo(
            f"Removed {', '.join(plural(count, name[:-1].replace('_', ' ')) for name, count in removed.items())}."
        )
