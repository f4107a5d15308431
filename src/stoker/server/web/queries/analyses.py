"""The query worker's analyses of a project's tests and benchmarks. They load NumPy only when they are called."""

import time

from stoker.results.model import JobObservation, ResultHistory
from stoker.results.selection import select_for_bench, select_for_blame
from stoker.server.web.queries.messages import ResultsQuery
from stoker.server.web.views.charts import BenchmarkPage
from stoker.server.web.views.failure_findings import FindingWriter
from stoker.server.web.views.heatmap import TestsPage, build_heatmaps
from stoker.server.web.views.links import ResultLinks
from stoker.store.history.queries import HistoryQueries
from stoker.store.results.observations import source_for_job
from stoker.store.service.repositories import default_branch
from stoker.store.store import Store

_MAX_JOBS = 100_000
_MAX_BRANCHES = 200


def _select_jobs(store: Store, query: ResultsQuery) -> list[JobObservation]:
    since = time.time() - query.days * 86_400 if query.days else 0
    jobs = store.observations.latest(query.project, since, _MAX_JOBS)
    if query.by_hand:
        jobs = [job for job in jobs if job.by_hand]
    if not query.public:
        return jobs
    # An anonymous viewer gets the results of the runs that they may open: none ingested, imported or run by hand.
    visible = set(map(source_for_job, HistoryQueries(store.database, query.public).visible_jobs(query.project)))
    return [job for job in jobs if job.source in visible]


def _branches(jobs: list[JobObservation], default: str) -> list[str]:
    """Return the branches to choose from: the default one, and then those with the latest results."""
    latest_first = dict.fromkeys(job.branch for job in reversed(select_for_bench(jobs)) if job.branch)
    return sorted(latest_first, key=lambda branch: branch != default)[:_MAX_BRANCHES]


def _links(query: ResultsQuery) -> ResultLinks:
    return ResultLinks(query.project, query.days, query.by_hand, query.branch)


def analyse_tests(store: Store, query: ResultsQuery) -> object:
    from stoker.store.results.blame_history import analyse_failures

    project, all_jobs = query.project, _select_jobs(store, query)
    jobs = [job for job in select_for_blame(all_jobs) if query.branch in ("", job.branch)]
    history = ResultHistory(jobs, store.results.tests(jobs), store.results.names(project))
    report = analyse_failures(store, project, history, query.public)
    if query.view == "blame":
        return report
    findings = FindingWriter(history, _links(query)).sections(report)
    default = default_branch(store.database, project)
    branches, heatmaps = _branches(all_jobs, default), build_heatmaps(history, report, default)
    return TestsPage(report.jobs, report.commits, report.machines, report.notes, branches, findings, *heatmaps)


def analyse_benchmarks(store: Store, query: ResultsQuery) -> object:
    from stoker.server.web.views.benchmark_charts import draw_figures
    from stoker.server.web.views.benchmark_findings import benchmark_findings
    from stoker.store.results import benchmark_history

    jobs = _select_jobs(store, query)
    report = benchmark_history.analyse_benchmarks(
        store, query.project, jobs, query.verdicts, query.public, query.branch
    )
    if query.view == "trends":
        return report
    links, branches = _links(query), _branches(jobs, default_branch(store.database, query.project))
    findings = benchmark_findings(report, links, {job.commit for job in jobs if job.uncommitted})
    figures = draw_figures(report, links)
    return BenchmarkPage(findings, figures, report.branch, branches, report.notes, report.has_long_series)
