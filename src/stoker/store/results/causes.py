"""Finds the likely causes of jobs that have just failed, from their logs and the stored history."""

from collections import Counter
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

from stoker.git.command import Git
from stoker.results.model import JobObservation, ResultHistory
from stoker.results.selection import select_for_blame
from stoker.store.results.base_branch import compare_with_base, job_on_base
from stoker.store.results.environment_breaks import find_environment_breaks
from stoker.store.results.experiments import confirm_cause
from stoker.store.results.last_pass import since_last_pass
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store
from stoker.verdicts.failures.findings import Attribution, FailureCause
from stoker.verdicts.failures.verdict import FailedJob, LastPass, explain
from stoker.verdicts.logs.setup import setup_advice

_RECENT_JOBS = 3000
"""The summary of a run should not keep anyone waiting; `blame` looks further back."""


def _request_text(store: Store, run: str, *paths: str) -> str:
    """Return the first of these values that the run's stored request holds, or an empty string."""
    values = (store.runs.request_value(int(run), f"$.{path}") for path in paths if run.isdecimal())
    return next(filter(None, values), "")


def is_parent(store: Store, run: str, good: str, bad: str) -> bool:
    """Return whether the repository of a run shows `good` to be the first parent of `bad`."""
    folder = _request_text(store, run, "folder")
    return bool(folder) and Git(Path(folder)).resolve_commit(f"{bad}^") == good


def _last_pass(store: Store, job: JobObservation) -> LastPass | None:
    since = since_last_pass(store, job)
    if not since:
        return None
    return LastPass(since.last_pass, since.environment_known, since.changes, since.sentence, since.unpaired)


def _gather(store: Store, job: JobObservation) -> FailedJob:
    failure, has_failed_tests = store.failures.of(job), bool(store.results.failed_test_numbers(job))
    pull, group = "event.payload.pull_request.base", "event.payload.merge_group"
    # The request of a run on GitHub's runners has no event, and names the base itself.
    base_ref = _request_text(store, job.run, f"{pull}.ref", f"{group}.base_ref", "base_branch")
    base_commit = _request_text(store, job.run, f"{pull}.sha", f"{group}.base_sha", "base_sha")
    folder = _request_text(store, job.run, "folder")
    base = job_on_base(store, job, base_ref.removeprefix("refs/heads/"), base_commit, folder)
    return FailedJob(
        job=job,
        failure=failure,
        advice=setup_advice(job, failure, has_failed_tests),
        last_pass=_last_pass(store, job),
        base=compare_with_base(store, job, failure, base),
        similar_jobs=store.failures.count_similar(job, failure) if failure else 0,
        has_failed_tests=has_failed_tests,
    )


def add_evidence(store: Store, project: str, history: ResultHistory) -> None:
    """Add to a history what the logs and the environments of its jobs say."""
    history.failures = store.failures.of_all(history.observations)
    history.environment_breaks = find_environment_breaks(store, project, history)


def _attribute(store: Store, project: str, failed: list[FailedJob]) -> dict[int, Attribution]:
    """Return what the statistics say of each job that has run before, by the observation's id."""
    history = store.results.history(project, limit=_RECENT_JOBS)
    if not any(each.job.by_hand for each in failed):
        history.observations = select_for_blame(history.observations)
    add_evidence(store, project, history)
    runs = Counter((observation.workflow, observation.job) for observation in history.observations)
    recent = {observation.id for observation in history.observations}
    recent.difference_update(*(found.observations for found in history.environment_breaks))
    with_history = [each for each in failed if each.job.id in recent and runs[each.job.workflow, each.job.job] > 1]
    if not with_history:
        return {}
    from stoker.verdicts.failures.blame import BlameAnalysis
    from stoker.verdicts.failures.causes import attribute

    analysis = BlameAnalysis(history)
    return {
        each.job.id: attribute(analysis, each.job.id, each.last_pass.job.time if each.last_pass else each.job.time)
        for each in with_history
    }


def likely_causes(store: Store, project: str, job_ids: Iterable[int]) -> dict[int, FailureCause]:
    """Return a cause for each of the jobs that is stored as failed. NumPy is imported only if one has run before."""
    found = {job_id: store.observations.find(project, source_for_job(job_id)) for job_id in job_ids}
    failed = {job_id: _gather(store, job) for job_id, job in found.items() if job and job.conclusion == "failure"}
    if not failed:
        return {}
    attributions = _attribute(store, project, list(failed.values()))
    has_parent = cache(partial(is_parent, store))
    return {
        job_id: confirm_cause(
            store,
            each.job,
            explain(each, attributions.get(each.job.id, Attribution()), partial(has_parent, each.job.run)),
        )
        for job_id, each in failed.items()
    }


def is_worth_retrying(store: Store, project: str, job_id: int) -> bool:
    """Return whether only known flaky tests or an infrastructure error failed a job that has ended."""
    job = store.observations.find(project, source_for_job(job_id))
    failure = store.failures.of(job) if job else None
    if not job or not store.results.failed_tests(job):  # the statistics, which are slow, have nothing to add
        return failure is not None and failure.infrastructure
    cause = likely_causes(store, project, [job_id]).get(job_id)
    return cause is not None and cause.worth_retrying
