"""The likely causes of jobs that have just failed."""

from collections import Counter
from collections.abc import Iterable

from stoker.results.origins import for_verdicts
from stoker.store.results.observations import own_source
from stoker.store.store import Store
from stoker.verdicts.findings import Cause, unknown_cause

_RECENT_JOBS = 3000
"""The summary of a run should not keep anyone waiting; `blame` looks further back."""


def likely_causes(store: Store, project: str, job_ids: Iterable[int]) -> dict[int, Cause]:
    """For those of the jobs that are stored as failed. NumPy is loaded only if one of them has run before."""
    found = {job: store.observations.find(project, own_source(job)) for job in job_ids}
    failed = {job: one for job, one in found.items() if one and one.conclusion == "failure"}
    if not failed:
        return {}
    history = store.results.history(project, limit=_RECENT_JOBS)
    if not any(one.by_hand for one in failed.values()):
        history.observations = for_verdicts(history.observations)
    runs = Counter((one.workflow, one.job) for one in history.observations)
    recent = {one.id for one in history.observations}
    causes = {job: unknown_cause(one) for job, one in failed.items()}
    if known := {job: one.id for job, one in failed.items() if one.id in recent and runs[one.workflow, one.job] > 1}:
        from stoker.verdicts.blame import BlameAnalysis
        from stoker.verdicts.failures.causes import find_cause

        analysis = BlameAnalysis(history)
        causes |= {job: find_cause(analysis, observation) for job, observation in known.items()}
    return causes
