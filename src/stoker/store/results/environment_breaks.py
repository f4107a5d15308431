"""Finds the failures that a change of the environment explains, which statistics would pin on a test or a commit."""

from collections.abc import Iterator
from itertools import takewhile

from stoker.results.environment import describe_changes, environment_changes
from stoker.results.model import EnvironmentBreak, JobObservation, ResultHistory
from stoker.results.queries import failed_tests
from stoker.store.results.bisections import BisectionRecord
from stoker.store.results.experiments import bisection_of
from stoker.store.store import Store
from stoker.verdicts.explanations import join_names, short_commit
from stoker.wording import plural

_OF_THE_MACHINE = ("system", "driver")


def _what_changed(store: Store, before: JobObservation, after: JobObservation) -> str:
    """What differs only because the machine does is left to the search for bad machines."""
    changes = environment_changes(store.environments.of(before), store.environments.of(after))
    is_same_machine = before.machine == after.machine
    return describe_changes([change for change in changes if is_same_machine or change.kind not in _OF_THE_MACHINE])


def _evidence(store: Store, jobs: list[JobObservation], index: int, bisection: BisectionRecord | None) -> str:
    """Return why the environment explains the failure at `index`, which follows a pass, or an empty string."""
    if bisection and (result := bisection.result):
        return f"Bisection {bisection.id} says: {result.sentence}" if result.verdict == "environment" else ""
    passed, failed = jobs[index - 1 : index + 1]
    if not failed.commit or passed.commit != failed.commit or not (changed := _what_changed(store, passed, failed)):
        return ""
    later_passes = (job for job in jobs[index:] if job.commit == failed.commit and job.conclusion == "success")
    if any(not _what_changed(store, failed, job) for job in later_passes):
        return ""
    return f"The environment is the likely cause: the same commit had passed, and then {changed}."


def _breaks_of_one_job(
    store: Store, history: ResultHistory, jobs: list[JobObservation], bisected: set[str]
) -> Iterator[EnvironmentBreak]:
    failed_before: set[int] = set()
    for index, job in enumerate(jobs):
        tests = set(failed_tests(history, job))
        is_new = index and (jobs[index - 1].conclusion, job.conclusion) == ("success", "failure")
        bisection = bisection_of(store, job) if is_new and job.workflow in bisected else None
        is_first_of_its_kind = is_new and not tests & failed_before
        failed_before |= tests
        if (is_first_of_its_kind or bisection) and (evidence := _evidence(store, jobs, index, bisection)):
            failing = list(takewhile(lambda later: later.conclusion == "failure", jobs[index:]))
            alike = [later.id for later in failing if tests.issuperset(failed_tests(history, later))]
            names = sorted(history.names[test] for test in tests)
            yield EnvironmentBreak(
                commit=job.commit,
                job=job.job,
                tests=names,
                observations=alike,
                has_ended=index + len(failing) < len(jobs),
                sentence=(
                    f"{join_names(names) or job.job} failed in {plural(len(alike), 'job')} from "
                    f"{short_commit(job.commit)} on. {evidence}"
                ),
                bisection=bisection.id if bisection else None,
            )


def find_environment_breaks(store: Store, project: str, history: ResultHistory) -> list[EnvironmentBreak]:
    """Return the streaks of failures that began when a commit's environment changed, or that a bisection says did."""
    bisected = {bisection.file for bisection in store.bisections.of_project(project)}
    by_job: dict[tuple[str, ...], list[JobObservation]] = {}
    for job in history.observations:
        if job.conclusion in ("success", "failure") and job.job_id and not (job.sweep or job.machine_fault):
            by_job.setdefault((job.workflow, job.job, job.hardware, job.branch), []).append(job)
    return [found for jobs in by_job.values() for found in _breaks_of_one_job(store, history, jobs, bisected)]
