"""The pages of one job: its log, its summary, its tests and its GPUs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from markupsafe import Markup
from starlette.responses import PlainTextResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route

from stoker.results.environment import describe_environment
from stoker.results.model import JobObservation
from stoker.server.web.api.schemas import FailedTest, JobTestResults, ReportFile
from stoker.server.web.context import MAX_INTEGER, RequestContext
from stoker.server.web.pages.runs import bisections_of, cause_links, commit_files, failure_causes, head_commit
from stoker.server.web.queries.messages import TelemetryQuery
from stoker.server.web.routing import RouteFactory, is_update
from stoker.server.web.views import logs, summaries, telemetry
from stoker.server.web.views.links import ResultLinks, log_address
from stoker.store.history.log_search import LineIndex, index_lines
from stoker.store.history.records import JobRecord, RunRecord, StepRecord
from stoker.store.results.observations import source_for_job

_HITS_PER_PAGE = 200
_MAX_FAILURES = 200
_MAX_EXPANDED = 3
_MAX_INLINE_SAMPLES = 3000
"""This many samples can be charted in the time that a query worker would take to start."""


def _steps_with_job_log(context: RequestContext, job: JobRecord) -> list[StepRecord]:
    """Return a job's steps, followed by step 0: the job's own log of its set-up and clean-up."""
    steps = context.store.runs.steps(job.id)
    if not context.store.logs.path(job, 0).exists():
        return steps
    is_at_fault = job.failed and not any(step.outcome in ("failure", "cancelled") for step in steps)
    return [*steps, StepRecord(job.id, 0, "Set-up and clean-up", "failure" if is_at_fault else "skipped")]


def _reported_observation(context: RequestContext, run: RunRecord, job: JobRecord) -> JobObservation | None:
    """Return the job's entry in the results, if the job left any report."""
    found = context.store.observations.find(run.project, source_for_job(job.id))
    return found if found and context.store.observations.any_reports([found]) else None


def _render_tab(
    context: RequestContext, tab: str, run: RunRecord, job: JobRecord, steps: list[StepRecord], **values: Any
) -> Response:
    tries = context.store.runs.jobs(run.id, replaced=True)
    attempt = context.number("attempt", job.attempt, run.attempt) or (run.attempt if job.current else job.attempt)
    shown_run, counted = context.store.runs.at_attempt(run, attempt)
    observation = _reported_observation(context, run, job)
    tests = context.store.results.tests([observation]).get(observation.id) if observation else None
    cause = failure_causes(context, run, tries).get(job.id) if job.failed else None
    environment = None if context.viewer.public else context.store.environments.of_job(job.id)
    return context.render(
        f"job_{tab}.html",
        tab=tab,
        run=shown_run,
        latest=run,
        job=job,
        steps=steps,
        siblings=[other for other in tries if other.id in counted],
        tries=[other for other in tries if other.key == job.key],
        cause=cause,
        evidence=cause_links(context, run, job, cause) if cause else [],
        bisections=bisections_of(context, run, job),
        ran_with=describe_environment(environment) if environment else [],
        result=context.store.observations.find(run.project, source_for_job(job.id)),
        links=ResultLinks(run.project),
        repeat=run.repeat_command(job) if job.path else "",
        annotations=context.store.runs.annotations(job.id),
        artifacts=[artifact for artifact in context.store.artifacts.list_all(run.id) if artifact.job == job.id],
        has_reports=bool(observation),
        failed_tests=sum(bool(failures) for _, failures in tests.tallies.values()) if tests else 0,
        **values,
    )


def _steps_to_expand(job: JobRecord, steps: list[StepRecord]) -> list[int]:
    """Return the numbers of the steps that a reader wants first: those that run, failed or were cut off."""
    ended = ("failure", "cancelled") if job.timed_out or job.conclusion == "cancelled" else ("failure",)
    return [step.number for step in steps if step.outcome in (None, *ended)][:_MAX_EXPANDED]


def _step_to_follow(job: JobRecord, steps: list[StepRecord], lines: dict[int, LineIndex]) -> int | None:
    """Return the number of the step with the newest output or, once the job has ended, of the one that failed it."""
    printed = [step for step in steps if step.number and (lines[step.number].count or lines[step.number].progress)]
    running = [step for step in printed if step.outcome is None]
    failed = [step for step in printed if step.conclusion == "failure" and job.status == "completed"]
    return next((step.number for step in (*failed, *reversed(running), *reversed(printed))), None)


def _search_results(context: RequestContext, steps: list[StepRecord], lines: dict[int, LineIndex]) -> dict[str, Any]:
    """Return the template's values for one page of the lines that the query searches for."""
    search, page = context.text("search"), context.number("page", maximum=10**9) or 1
    start, total = (page - 1) * _HITS_PER_PAGE, 0
    hits: list[tuple[StepRecord, logs.SearchHit]] = []
    for step in steps if search else ():
        found = logs.search_log(lines[step.number], search)
        shown = found[max(0, start - total) :][: _HITS_PER_PAGE - len(hits)]
        hits += ((step, logs.describe_hit(lines[step.number], number, search)) for number in shown)
        total += len(found)
    return {"search": search, "hits": hits, "hits_before": start, "total_hits": total, "page": page}


def _log_page(context: RequestContext) -> Response:
    run, job = context.job()
    steps, step_number, line = (
        _steps_with_job_log(context, job),
        context.number("step", minimum=0),
        context.number("line"),
    )
    lines = {step.number: index_lines(context.store.logs.path(job, step.number)) for step in steps}
    counts = {number: step_lines.count for number, step_lines in lines.items()}
    expanded = _steps_to_expand(job, steps) if step_number is None else [step_number]
    if not expanded and job.status == "completed":
        expanded = sorted(counts, key=counts.__getitem__)[-1:]
    search = context.text("search")
    is_refresh = is_update(context.request)  # the page keeps the lines that it has
    content: dict[int, list[logs.Gap | Markup]] = {}
    for number, count in counts.items():
        whole_log = logs.Gap(1, count)
        if number in expanded and not (is_refresh or search):
            content[number] = logs.fill_gap(job.id, number, lines[number], whole_log, None, line)
        else:
            content[number] = [whole_log] if count else []
    return _render_tab(
        context, "log", run, job, steps,
        counts=counts, expanded=expanded, content=content, followed=_step_to_follow(job, steps, lines),
        progress={number: logs.render_progress(step_lines) for number, step_lines in lines.items()},
        **_search_results(context, steps, lines),
    )  # fmt: skip


def _annotation_line(context: RequestContext) -> Response:
    """Lead to the line of the log that made one of the job's annotations, which count from 1, or else to its step."""
    _, job = context.job()
    annotations, wanted = context.store.runs.annotations(job.id), context.request.path_params["annotation"]
    for index, annotation in enumerate(annotations):
        if str(index + 1) == wanted:
            lines = index_lines(context.store.logs.path(job, annotation.step))
            line = logs.line_of_annotation(lines, annotation, annotations[:index])
            return RedirectResponse(log_address(job.id, annotation.step, line), 303)
    raise context.not_found(f"annotation {wanted[:30]} in job {job.id}")


def _log_lines(context: RequestContext) -> Response:
    _, job = context.job()
    step = context.number("step", minimum=0) or 0
    gap = logs.Gap(context.number("first") or 1, context.number("last") or MAX_INTEGER)
    lines = index_lines(context.store.logs.path(job, step))
    parts = logs.fill_gap(job.id, step, lines, gap, context.number("start"), context.number("line"))
    return context.render("lines.html", job=job, step=step, parts=parts)


def get_log(context: RequestContext) -> Response:
    _, job = context.job()
    steps, step_number, files = _steps_with_job_log(context, job), context.number("step", minimum=0), context.store.logs
    offset = context.number("offset", minimum=0, maximum=2**50) or 0
    if step_number is not None and step_number not in (0, *(step.number for step in steps)):
        raise context.not_found(f"step {step_number} in job {job.id}")

    def whole() -> Iterator[bytes]:
        for step in steps:
            if step.started_at or not step.number:
                yield f"##[step]{' '.join(step.name.split())}\n".encode(errors="replace")
                yield from files.read(job, step.number)

    name = f"job-{job.id}.log" if step_number is None else f"job-{job.id}-step-{step_number}.log"
    return StreamingResponse(
        whole() if step_number is None else files.read(job, step_number, offset),
        media_type=PlainTextResponse.media_type,
        headers={"Content-Disposition": f'attachment; filename="{name}"'},
    )


def _summary_page(github_url: str, context: RequestContext) -> Response:
    run, job = context.job()
    steps = _steps_with_job_log(context, job)
    written = [(step, *summaries.to_html(step.summary)) for step in steps if step.summary]
    files = commit_files(github_url, run, head_commit(context, run))
    return _render_tab(context, "summary", run, job, steps, summaries=written, commit_files=files)


def job_test_results(context: RequestContext, run: RunRecord, job: JobRecord) -> JobTestResults:
    """Return a job's test counts, report files and failed tests."""
    if not (observation := _reported_observation(context, run, job)):
        return JobTestResults(0, 0, 0, [], [])
    results = context.store.results
    reports = [ReportFile(report.file, report.format, report.problem) for report in results.reports(observation)]
    if not (tests := results.tests([observation]).get(observation.id)):
        return JobTestResults(0, 0, 0, reports, [])
    failed = [(test, passes, failures) for test, (passes, failures) in sorted(tests.tallies.items()) if failures]
    names = results.names(run.project) if failed else []
    messages = results.messages(observation) if failed else {}
    failed_tests = [
        FailedTest(names[test], passes, failures, messages.get(test, ""), test) for test, passes, failures in failed
    ]
    return JobTestResults(len(tests.ran) - len(failed), len(failed), len(tests.skipped), reports, failed_tests)


def _tests_page(context: RequestContext) -> Response:
    run, job = context.job()
    return _render_tab(
        context,
        "tests",
        run,
        job,
        _steps_with_job_log(context, job),
        tests=job_test_results(context, run, job),
        max_failures=_MAX_FAILURES,
    )


def _gpus_page(context: RequestContext) -> Response:
    run, job = context.job()
    if (count := context.store.gpu_health.count(job.id)) > _MAX_INLINE_SAMPLES:
        measured = context.query(TelemetryQuery(job.id), telemetry.JobTelemetry, count)
    else:
        measured = telemetry.job_telemetry(context.store, job.id)
    checks, incidents = context.history.checkups(job.id), context.history.incidents([job.id])
    return _render_tab(
        context,
        "gpus",
        run,
        job,
        _steps_with_job_log(context, job),
        measured=measured,
        checks=checks,
        incidents=incidents,
    )


def routes(factory: RouteFactory, github_url: str) -> list[Route]:
    return [
        factory.followed("/jobs/{job}", _log_page),
        factory.followed("/jobs/{job}/lines", _log_lines, always=True),
        factory.read_only("/jobs/{job}/annotations/{annotation}", _annotation_line),
        factory.read_only("/jobs/{job}/log", get_log),
        factory.followed("/jobs/{job}/summary", partial(_summary_page, github_url)),
        factory.followed("/jobs/{job}/tests", _tests_page),
        factory.followed("/jobs/{job}/gpus", _gpus_page),
    ]
