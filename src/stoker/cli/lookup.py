"""Finds the run and the jobs that a command names."""

import os
from fnmatch import fnmatchcase

import click

from stoker.errors import StokerError
from stoker.project.location import locate
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.scheduling.owners import SERVER
from stoker.store.store import Store

RUN_ID = click.IntRange(1, 2**63 - 1)

run_argument = click.argument("run_id", metavar="[RUN]", type=RUN_ID, required=False)


def current_project() -> str | None:
    project = locate()
    return project.key if project.has_source else None


def project_of_runs(store: Store) -> str | None:
    """A checkout without a remote or a run of its own may be what the server here fetches, under a name."""
    project = current_project()
    is_unknown = project and os.path.isabs(project) and not store.runs.latest(project, 1)
    return None if is_unknown and (store.home / SERVER).exists() else project


def find_runs(store: Store, run_id: int | None) -> list[RunRecord]:
    """With no id, those that the last command started in the project that the user stands in."""
    if run_id:
        return [store.runs.get(run_id)]
    if latest := store.runs.latest(project_of_runs(store), 1):
        return store.runs.started_with(latest[0])
    raise StokerError("this project has no run yet", "start one with 'stoker run'")


def find_run(store: Store, run_id: int | None) -> RunRecord:
    """Of several, the first that did not pass."""
    runs = find_runs(store, run_id)
    return next((run for run in runs if run.conclusion not in ("success", "skipped")), runs[-1])


def split_run(words: tuple[str, ...]) -> tuple[int | None, tuple[str, ...]]:
    """`[RUN] [NAME]...`, where a number comes first or not at all."""
    if words and words[0].isdecimal():
        return RUN_ID.convert(int(words[0][:30]), None, None), words[1:]
    return None, words


def is_named(job: JobRecord, pattern: str) -> bool:
    """By id, by the id of a job that calls it, by name, or by a glob over either."""
    pattern, path = pattern.lower(), job.path.lower()
    names = (path, job.name.lower())
    return path.startswith(f"{pattern}/") or any(name == pattern or fnmatchcase(name, pattern) for name in names)
