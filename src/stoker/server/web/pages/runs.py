"""The list of runs, and the page of one run."""

import time
from functools import partial

from markupsafe import Markup
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from stoker.errors import MachineError
from stoker.protocol.events import Annotation
from stoker.server.web.context import RequestContext
from stoker.server.web.queries.messages import CausesQuery
from stoker.server.web.rendering import STATE_LABELS, display_state
from stoker.server.web.routing import RouteFactory
from stoker.server.web.views import job_graph, logs
from stoker.server.web.views.links import Link, ResultLinks, log_address
from stoker.store.history.github_runs import GitHubRunStore
from stoker.store.history.queries import RunFilter
from stoker.store.history.records import JobRecord, RunRecord, StepRecord
from stoker.store.results.bisections import BisectionRecord
from stoker.store.results.observations import source_for_job
from stoker.store.service.served_runs import ServedRuns
from stoker.verdicts.failures.findings import FailureCause

_PAGE_SIZE = 50
_MAX_FAILURES = 10
_EXCERPT_LINES = 5
_CAUSES_REFRESH_SECONDS = 600
"""Causes are computed again after this long, because later jobs add evidence."""


def failure_causes(context: RequestContext, run: RunRecord, tries: list[JobRecord]) -> dict[int, FailureCause]:
    """Return the likely cause of each failed job, by job id. A job with a hardware failure already states its cause.

    An anonymous viewer gets none, because causes draw on all of the project's jobs, including those of `stoker run`.
    """
    failed = tuple(job.id for job in tries if job.started_at and job.failed and not job.machine_fault)
    if not failed or context.viewer.public:
        return {}
    experiments = [(bisection.id, bisection.result) for bisection in context.store.bisections.about(run)]
    version = (time.time() // _CAUSES_REFRESH_SECONDS, experiments)
    try:
        return context.query(CausesQuery(run.project, failed), dict[int, FailureCause], version) or {}
    except MachineError as error:
        return dict.fromkeys(failed, FailureCause("unknown", f"The cause could not be determined: {error}"))


def cause_links(context: RequestContext, run: RunRecord, job: JobRecord, cause: FailureCause) -> list[Link]:
    """Return the links from a verdict to its evidence."""
    if not (failed := context.store.observations.find(run.project, source_for_job(job.id))):
        return []
    links, logged = [], cause.log
    if cause.bisection:
        links.append(Link(f"Bisection {cause.bisection}", f"/bisections/{cause.bisection}"))
    if logged and logged.line_number:
        links.append(Link("The line in the log", log_address(job.id, logged.step, logged.line_number)))
    elif logged and logged.step:
        links.append(Link("The step's log", log_address(job.id, logged.step)))
    if context.store.results.failed_test_numbers(failed):
        links.append(Link("The failed tests", f"/jobs/{job.id}/tests"))
    if cause.last_pass_run and (passed := context.results.pass_in_run(failed, cause.last_pass_run)):
        if stored := context.store.runs.find_job(passed.job_id or 0):
            sides = f"before={stored.run}&before_attempt={stored.attempt}&after={run.id}&after_attempt={job.attempt}"
            links += [Link("The last pass", f"/jobs/{stored.id}"), Link("What changed since", f"/diff?{sides}")]
        else:
            links.append(Link("The last pass", f"/results/{passed.id}"))
    results = ResultLinks(run.project)
    if cause.base:
        links.append(Link(f"On {cause.base.branch}", results.jobs(commit=cause.base.commit, job=failed.job)))
    if cause.similar_jobs and logged:
        links.append(Link("Jobs that failed alike", results.jobs(signature=logged.signature)))
    if cause.machine:
        links.append(Link(f"Failures on {cause.machine}", results.jobs(machine=cause.machine, failed=True)))
    return links


def bisections_of(context: RequestContext, run: RunRecord, job: JobRecord | None = None) -> list[BisectionRecord]:
    """Return the bisections of a run or of one of its jobs, or the one of which the run is a try."""
    if not run.bisection:
        return context.visible_bisections(context.store.bisections.about(run, job))
    return context.visible_bisections(filter(None, [context.store.bisections.find(run.bisection)]))


def select_runs(context: RequestContext, limit: int) -> tuple[list[RunRecord], int | None]:
    """Return the runs that the query asks for, and the `before` of the next page if there is one."""
    if context.viewer.public and not context.viewer.public.projects:
        context.refuse_anonymous()
    context.choice("state", list(STATE_LABELS))
    wanted = RunFilter(*map(context.text, RunFilter.__struct_fields__))
    found = context.history.runs(wanted, limit + 1, context.number("before"))
    return found[:limit], found[limit - 1].id if found[limit:] else None


def _run_list_page(has_repositories: bool, context: RequestContext) -> Response:
    runs, older = select_runs(context, _PAGE_SIZE)
    states = context.history.job_states(run.id for run in runs)
    waits = context.history.wait_reasons(run.id for run in runs if run.status != "completed")
    workflows, project = context.history.workflows(), context.text("project")
    with_results = [] if runs or context.viewer.public else context.history.projects_with_results()
    return context.render(
        "runs.html",
        runs=runs,
        older=older,
        fetch_problems=context.fetch_problems(project),
        can_dispatch=has_repositories and not context.viewer.public,
        tallies={run: job_graph.count_states(counts) for run, counts in states.items()},
        waits=waits,
        has_results=any(project in ("", name) for name in with_results),
        awaiting_approval=context.history.awaiting_approval(waits),
        projects=sorted({name for name, _ in workflows} | {project} - {""}),
        branches=sorted({*context.history.recent_branches(project), context.text("branch")} - {""}),
        files=sorted({file for name, file in workflows if project in ("", name)}),
    )


def _time_span(jobs: list[JobRecord]) -> tuple[float, float]:
    """Return the start and the length of the timeline that holds these jobs."""
    start = min((job.queued_at for job in jobs), default=0)
    end = max((job.finished_at or time.time() for job in jobs), default=0)
    return start, max(end - start, 0.001)


def _failure_excerpt(context: RequestContext, job: JobRecord) -> tuple[StepRecord | None, Markup]:
    """Return the step in which a job failed, and the end of that step's log."""
    steps = context.store.runs.steps(job.id)
    step = next((step for step in steps if step.conclusion in ("failure", "cancelled")), None)
    return step, logs.render_excerpt(context.store.logs.tail(job, step.number, _EXCERPT_LINES) if step else b"")


def _numbered_annotations(context: RequestContext, jobs: set[int]) -> list[tuple[int, int, int, Annotation]]:
    """Return each distinct annotation after its first job, its number in that job, and how often it was made."""
    distinct = context.history.annotations(jobs)
    of_job = {job: context.store.runs.annotations(job) for job in {job for job, _, _ in distinct}}
    return [(job, of_job[job].index(remark) + 1, times, remark) for job, times, remark in distinct]


def head_commit(context: RequestContext, run: RunRecord) -> str:
    """Return the commit that GitHub shows for a run, or "" for a run that a command started."""
    if run.on_github_runners:
        return GitHubRunStore(context.store).head(run)
    served = ServedRuns(context.store.database).get(run.id)
    return served.head if served else ""


def commit_files(github_url: str, run: RunRecord, head: str) -> str:
    """Return the address of the files of a run's head commit on GitHub, or "" if it has none there."""
    return f"{github_url}/{run.project}/blob/{head}" if head else ""


def _run_page(github_url: str, context: RequestContext) -> Response:
    latest, store = context.run(), context.store
    attempt = context.number("attempt", maximum=latest.attempt) or latest.attempt
    run, counted = store.runs.at_attempt(latest, attempt)
    tries = list(map(context.redact_job, store.runs.jobs(run.id, replaced=True)))
    jobs = [job for job in tries if job.id in counted]
    columns = []
    if not run.on_github_runners:  # only GitHub knows what their jobs need
        columns = job_graph.lay_out_columns(job_graph.workflow_outline(store.runs.request(run.id)), jobs)
    nodes = [node for column in columns for node in column]
    order = {node.outline.id: index for index, node in enumerate(nodes)}
    rows = [job for job in tries if job.id in counted or job.attempt == attempt]
    listed_jobs = {job.id for job in rows}
    failed = sorted((job for job in rows if job.failed), key=lambda job: (job.forgiven, job.id not in counted))
    causes, shown_failures = failure_causes(context, run, tries), failed[:_MAX_FAILURES]
    head = head_commit(context, run)
    return context.render(
        "run.html",
        run=run,
        latest=latest,
        inputs={} if context.viewer.public else store.runs.inputs(run.id),
        is_uncommitted=bool(run.sha) and (store.home / "snapshots" / run.sha).is_dir(),
        columns=columns,
        tally=job_graph.count_states(map(display_state, jobs)),
        counted=counted,
        rows=sorted(rows, key=lambda job: order.get(job.path.partition("/")[0], len(order))),
        span=_time_span([job for job in rows if job.attempt == attempt]),
        now=time.time(),
        failed=[(job, *_failure_excerpt(context, job)) for job in shown_failures],
        more_failed=len(failed[_MAX_FAILURES:]),
        causes=causes,
        evidence={job.id: cause_links(context, run, job, causes[job.id]) for job in shown_failures if job.id in causes},
        bisections=bisections_of(context, run),
        annotations=_numbered_annotations(context, counted),
        artifacts=[artifact for artifact in store.artifacts.list_all(run.id) if artifact.job in listed_jobs],
        to_approve=context.commit_to_approve(run),
        awaiting_approval=[job for job in jobs if job.awaits_approval],
        served=ServedRuns(store.database).get(run.id),
        head=head,
        commit_files=commit_files(github_url, run, head),
        github=f"{github_url}/{run.project}",
    )


def get_artifact(context: RequestContext) -> Response:
    run, wanted = context.run(), context.request.path_params["artifact"]
    for artifact in context.store.artifacts.list_all(run.id):
        if str(artifact.id) == wanted and (path := context.store.artifacts.path(artifact)).is_file():
            return FileResponse(path, media_type="application/zip", filename=f"{artifact.name}.zip")
    raise context.not_found(f"artifact {wanted[:30]} in run {run.id}")


def routes(factory: RouteFactory, github_url: str, has_repositories: bool) -> list[Route]:
    return [
        factory.read_only("/", partial(_run_list_page, has_repositories)),
        factory.read_only("/runs/{run}", partial(_run_page, github_url)),
        factory.read_only("/runs/{run}/artifacts/{artifact}", get_artifact),
    ]
