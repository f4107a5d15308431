"""Finds the runs and jobs that a command's arguments refer to."""

import os
from fnmatch import fnmatchcase

import click

from stoker.cli.options import RUN_ID
from stoker.errors import StokerError
from stoker.project.location import find_project
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.scheduling.owners import SERVICE_OWNER
from stoker.store.store import Store

run_argument = click.argument("run_id", metavar="[RUN]", type=RUN_ID, required=False)


def current_project() -> str | None:
    project = find_project()
    return project.key if project.has_source else None


def project_filter(store: Store) -> str | None:
    """Return the project whose runs a command should consider, or None for all projects.

    A checkout with no remote and no runs of its own may be one that the local server fetches under another name.
    """
    project = current_project()
    is_unknown = project and os.path.isabs(project) and not store.runs.latest(project, 1)
    return None if is_unknown and (store.home / SERVICE_OWNER).exists() else project


def find_runs(store: Store, run_id: int | None) -> list[RunRecord]:
    """Return the run with this id or, by default, the runs that the current project's last command started."""
    if run_id:
        return [store.runs.get(run_id)]
    if latest := store.runs.latest(project_filter(store), 1):
        return store.runs.in_same_batch(latest[0])
    raise StokerError("this project has no run yet", "start one with 'stoker run'")


def find_run(store: Store, run_id: int | None) -> RunRecord:
    """Return the run with this id or, by default, the first of the last command's runs that did not pass."""
    runs = find_runs(store, run_id)
    return next((run for run in runs if run.conclusion not in ("success", "skipped")), runs[-1])


def split_run_id(words: tuple[str, ...]) -> tuple[int | None, tuple[str, ...]]:
    """Split the arguments `[RUN] [NAME]...`. The first is a run id if it is a number."""
    if words and words[0].isdecimal():
        return RUN_ID.convert(int(words[0][:30]), None, None), words[1:]
    return None, words


def job_matches(job: JobRecord, pattern: str) -> bool:
    """Return whether `pattern` is the job's id, its name, a glob for either, or the id of a job that calls it."""
    pattern, path = pattern.lower(), job.path.lower()
    names = (path, job.name.lower())
    return path.startswith(f"{pattern}/") or any(name == pattern or fnmatchcase(name, pattern) for name in names)
