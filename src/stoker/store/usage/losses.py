"""Decides which executions were lost to flaky tests, and which to bad machines."""

from typing import TYPE_CHECKING

import msgspec

from stoker.results.model import ResultHistory
from stoker.results.selection import select_for_blame
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store
from stoker.store.usage.executions import FailedExecution

if TYPE_CHECKING:
    from stoker.verdicts.failures.losses import LossCause


def _failed_before(store: Store, project: str, failed: list[FailedExecution], newer: ResultHistory) -> ResultHistory:
    """Return the results of those failed jobs that are older than the history, and of the same kind."""
    sources = [source_for_job(job.id) if isinstance(job.id, int) else job.id for job in failed]
    where = "project = ? AND source IN (SELECT value FROM json_each(?)) AND +time < ? AND (? OR NOT by_hand)"
    has_runs_by_hand = any(job.by_hand and not job.sweep for job in newer.observations)
    values = (project, msgspec.json.encode(sources).decode(), newer.observations[0].time, has_runs_by_hand)
    jobs = store.observations.select(where, *values)
    return ResultHistory(jobs, store.results.tests(jobs), newer.names)


def _verdicts(
    store: Store, project: str, failed: list[FailedExecution], since: float, limit: int | None
) -> "dict[int | str, LossCause]":
    """Return what the analysis of `stoker blame` makes of the failed jobs, by the execution's id. It loads NumPy."""
    from stoker.store.results.causes import add_evidence
    from stoker.verdicts.failures.blame import BlameAnalysis
    from stoker.verdicts.failures.losses import attribute_losses, match_older_failures

    history = store.results.history(project, since, limit)
    history.observations = select_for_blame(history.observations)
    if not history.observations:
        return {}
    add_evidence(store, project, history)
    analysis, older = BlameAnalysis(history), _failed_before(store, project, failed, history)
    causes = attribute_losses(analysis) | match_older_failures(analysis, older)
    jobs = history.observations + older.observations
    return {job.job_id or job.source: causes[job.id] for job in jobs if job.id in causes}


def find_losses(
    store: Store, project: str, failed: list[FailedExecution], since: float, max_judged: int | None
) -> "dict[int | str, LossCause]":
    """Return the cause of each lost execution, by its id. The statistics see only the newest `max_judged` jobs."""
    unexplained = [job for job in failed if not job.machine_fault]
    verdicts = _verdicts(store, project, unexplained, since, max_judged) if unexplained and max_judged != 0 else {}
    losses: dict[int | str, LossCause] = {}
    for job in failed:
        if job.machine_fault:
            losses[job.id] = "machine"
        elif job.id in verdicts:
            losses[job.id] = verdicts[job.id]
        elif job.passed_later:
            losses[job.id] = "flaky"
    return losses
