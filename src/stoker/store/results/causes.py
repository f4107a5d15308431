"""Finds the likely causes of jobs that have just failed, from the stored history."""

from collections import Counter
from collections.abc import Iterable

from stoker.results.selection import select_for_blame
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store
from stoker.verdicts.failures.findings import FailureCause, unknown_cause

_RECENT_JOBS = 3000
"""The summary of a run should not keep anyone waiting; `blame` looks further back."""


def likely_causes(store: Store, project: str, job_ids: Iterable[int]) -> dict[int, FailureCause]:
    """Return a cause for each of the jobs that is stored as failed. NumPy is imported only if one has run before."""
    found = {job_id: store.observations.find(project, source_for_job(job_id)) for job_id in job_ids}
    failed = {
        job_id: observation
        for job_id, observation in found.items()
        if observation and observation.conclusion == "failure"
    }
    if not failed:
        return {}
    history = store.results.history(project, limit=_RECENT_JOBS)
    if not any(observation.by_hand for observation in failed.values()):
        history.observations = select_for_blame(history.observations)
    runs = Counter((observation.workflow, observation.job) for observation in history.observations)
    recent = {observation.id for observation in history.observations}
    causes = {job_id: unknown_cause(observation) for job_id, observation in failed.items()}
    with_history = {
        job_id: observation.id
        for job_id, observation in failed.items()
        if observation.id in recent and runs[observation.workflow, observation.job] > 1
    }
    if with_history:
        from stoker.verdicts.failures.blame import BlameAnalysis
        from stoker.verdicts.failures.causes import find_cause

        analysis = BlameAnalysis(history)
        causes |= {job_id: find_cause(analysis, observation_id) for job_id, observation_id in with_history.items()}
    return causes
