"""Analyses the benchmarks of a served project, with the evidence that the service has."""

from dataclasses import replace
from functools import partial

from stoker.config.health import VerdictsConfig
from stoker.git.clone import clone_folder
from stoker.results.model import JobObservation, commit_order
from stoker.results.selection import follow_branch, select_for_bench
from stoker.store.history.queries import PublicScope
from stoker.store.results.bench_evidence import collect_evidence
from stoker.store.results.experiments import confirm_incident
from stoker.store.service.repositories import default_branch
from stoker.store.store import Store
from stoker.verdicts.benchmarks.analysis import find_changes
from stoker.verdicts.benchmarks.changes import BenchReport
from stoker.verdicts.benchmarks.series import build_series


def analyse_benchmarks(
    store: Store,
    project: str,
    jobs: list[JobObservation],
    settings: VerdictsConfig,
    public: PublicScope | None = None,
    branch: str = "",
) -> BenchReport:
    """Return the report on those of the jobs that are on `branch`, or else on the default branch."""
    jobs = select_for_bench(jobs)
    order = commit_order(jobs)
    for job in jobs:  # a commit keeps its place, even if it was benchmarked long after it was tested
        job.commit_time = order[job.commit] + 1
    series = store.results.series(jobs)
    measured = {job for benchmark in series for job, _ in benchmark.samples}
    jobs = [job for job in jobs if job.id in measured and job.commit]
    if branch:
        jobs = [job for job in jobs if job.branch == branch]
    else:
        branch, jobs = follow_branch(jobs, default_branch(store.database, project))
    clone = clone_folder(store.home, project)
    # Recorded environments name private images and packages, so anonymous viewers get a report without them.
    evidence = collect_evidence(None if public else store, clone if clone.is_dir() else None, settings)
    if public:
        evidence = replace(evidence, review=partial(confirm_incident, store, public=public))
    report = find_changes(build_series(jobs, series), settings.min_change / 100, evidence)
    report.branch = branch
    return report
