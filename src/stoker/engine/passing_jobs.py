"""Warns of jobs that passed against the evidence of their reports.

A job is checked when it ends. Tests that it no longer runs may yet turn up in another job, so it is checked again once
the others have ended.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from stoker.protocol.events import Annotation
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store

if TYPE_CHECKING:
    from stoker.store.results.moves import Awaited, MoveFinder, RunSoFar


def _awaited(run: RunRecord) -> "Awaited":
    if run.on_github_runners:  # Stoker does not know which legs GitHub has yet to start
        return "legs"
    if run.status != "completed":
        return "jobs"
    return "legs" if run.selection else "nothing"  # `--matrix` may have left legs out


def _read_run(store: Store, run: RunRecord) -> "RunSoFar":
    from stoker.store.results.moves import RunSoFar

    observations, unfinished = [], []
    for job in store.runs.jobs(run.id):
        observation = store.observations.find(run.project, source_for_job(job.id))
        if observation and observation.conclusion:
            observations.append(observation)
        elif job.conclusion != "skipped":
            unfinished.append((job.path, job.leg_name))
    return RunSoFar(observations, _awaited(run), unfinished)


def _move_finder(store: Store, run: RunRecord) -> "MoveFinder":
    from stoker.store.results.moves import MoveFinder

    return MoveFinder(store.results, store.observations, lambda: _read_run(store, run))


def check_passing_jobs(store: Store, run: RunRecord, default_branch: str, jobs: Iterable[JobRecord]) -> list[JobRecord]:
    """Annotate those of the jobs that passed and have suspicious reports. Return the jobs that got a new warning."""
    finder, warned = None, []
    for job in jobs:
        if job.conclusion != "success" or job.copy or run.bisection:
            continue
        if not (observed := store.observations.find(run.project, source_for_job(job.id))):
            continue
        earlier = store.observations.earlier_runs(observed, default_branch)
        if not store.observations.any_reports([observed, *earlier]):
            continue
        finder = finder or _move_finder(store, run)
        warnings = [f"'{job.name}' passed, but {doubt}" for doubt in finder.warnings(observed, earlier)]
        known = {annotation.message for annotation in store.runs.annotations(job.id)} if warnings else set()
        if new := [warning for warning in warnings if warning not in known]:
            warned.append(job)
            for warning in new:
                store.runs.add_annotation(job.id, Annotation(0, "warning", warning))
    return warned
