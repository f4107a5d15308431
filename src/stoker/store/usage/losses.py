"""Decides which executions were lost to flaky tests, and which to bad machines."""

from typing import TYPE_CHECKING

from stoker.results.selection import select_for_blame
from stoker.store.store import Store
from stoker.store.usage.executions import Execution

if TYPE_CHECKING:
    from stoker.verdicts.failures.losses import LossCause


def _verdicts(store: Store, project: str, since: float, limit: int | None) -> "dict[int | str, LossCause]":
    """Return what the analysis of `stoker blame` finds in the newest jobs, by the execution's id."""
    from stoker.store.results.causes import add_evidence
    from stoker.verdicts.failures.losses import attribute_losses

    history = store.results.history(project, since, limit)
    history.observations = select_for_blame(history.observations)
    if not history.observations:
        return {}
    add_evidence(store, project, history)
    causes = attribute_losses(history)
    return {job.job_id or job.source: causes[job.id] for job in history.observations if job.id in causes}


def find_losses(
    store: Store, project: str, executions: list[Execution], since: float, max_judged: int | None
) -> "dict[int | str, LossCause]":
    """Return the cause of each lost execution, by its id. The statistics see only the newest `max_judged` jobs."""
    losses: dict[int | str, LossCause] = {job.id: "machine" for job in executions if job.machine_fault}
    failed = [job for job in executions if job.conclusion == "failure" and not (job.machine_fault or job.is_experiment)]
    if not failed:
        return losses
    runs = {job.run for job in failed}
    last_pass: dict[tuple[int | str, str], int] = {}
    for job in executions:
        if job.run in runs and job.conclusion == "success":
            last_pass[job.run, job.leg] = max(job.order, last_pass.get((job.run, job.leg), 0))
    verdicts = _verdicts(store, project, since, max_judged)
    for job in failed:
        if job.id in verdicts:
            losses[job.id] = verdicts[job.id]
        elif last_pass.get((job.run, job.leg), 0) > job.order:
            losses[job.id] = "flaky"
    return losses
