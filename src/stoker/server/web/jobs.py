"""One job: its log, its summary, its tests and its GPUs."""

from collections.abc import Iterator
from typing import Any

from starlette.responses import PlainTextResponse, Response, StreamingResponse

from stoker.results.model import Observation
from stoker.server.web import logs, questions, summaries, telemetry
from stoker.server.web.causes import causes_of
from stoker.server.web.handling import reading
from stoker.server.web.runs import repeat_command
from stoker.server.web.site import LARGEST, Visit
from stoker.store.history.log_search import lines_of
from stoker.store.history.records import JobRecord, RunRecord, StepRecord
from stoker.store.results.observations import own_source

_MOST_HITS = 200
_MOST_FAILURES = 200
_MOST_OPEN = 3
_FEW_SAMPLES = 3000
"""So many are drawn in the time that a process would take to start."""


def _steps(visit: Visit, job: JobRecord) -> list[StepRecord]:
    """Last comes the job's own log, which tells of its set-up and its clean-up."""
    steps = visit.store.runs.steps(job.id)
    if not visit.store.logs.path(job, 0).exists():
        return steps
    blamed = job.failed and not any(step.outcome in ("failure", "cancelled") for step in steps)
    return [*steps, StepRecord(job.id, 0, "Set-up and clean-up", "failure" if blamed else "skipped")]


def _observation(visit: Visit, run: RunRecord, job: JobRecord) -> Observation | None:
    found = visit.store.observations.find(run.project, own_source(job.id))
    return found if found and visit.store.observations.any_reports([found]) else None


def _page(visit: Visit, tab: str, run: RunRecord, job: JobRecord, steps: list[StepRecord], **values: Any) -> Response:
    tries = visit.store.runs.jobs(run.id, replaced=True)
    seen = _observation(visit, run, job)
    tests = visit.store.results.tests([seen]).get(seen.id) if seen else None
    return visit.page(
        f"job_{tab}.html",
        tab=tab,
        run=run,
        job=job,
        steps=steps,
        siblings=[one for one in tries if one.current],
        tries=[one for one in tries if one.key == job.key],
        cause=causes_of(visit, run, tries).get(job.id) if job.failed else None,
        repeat=repeat_command(run, job),
        annotations=visit.store.runs.annotations(job.id),
        artifacts=[one for one in visit.store.artifacts.ever_uploaded(run.id) if one.job == job.id],
        has_reports=bool(seen),
        failed_tests=sum(bool(failures) for _, failures in tests.tallies.values()) if tests else 0,
        **values,
    )


def _unfolded(job: JobRecord, steps: list[StepRecord]) -> list[int]:
    """Those that a reader has come for: what runs, what failed, or what was cut off."""
    ended = ("failure", "cancelled") if job.timed_out or job.conclusion == "cancelled" else ("failure",)
    return [step.number for step in steps if step.outcome in (None, *ended)][:_MOST_OPEN]


def _log(visit: Visit) -> Response:
    run, job = visit.job()
    steps, asked, line = _steps(visit, job), visit.number("step", least=0), visit.number("line")
    lines = {step.number: lines_of(visit.store.logs.path(job, step.number)) for step in steps}
    counts = {number: one.count for number, one in lines.items()}
    unfolded = _unfolded(job, steps) if asked is None else [asked]
    if not unfolded and job.status == "completed":
        unfolded = sorted(counts, key=counts.__getitem__)[-1:]
    search = visit.text("search")
    is_refresh = "stoker-refresh" in visit.request.headers  # the page keeps the lines that it has
    content = {
        number: logs.fill(job.id, number, lines[number], logs.Gap(1, count), None, line)
        if number in unfolded and not (is_refresh or search)
        else [logs.Gap(1, count)] * bool(count)
        for number, count in counts.items()
    }
    hits: list[tuple[StepRecord, logs.Hit]] = []
    if search and not is_refresh:
        for step in steps:
            hits += ((step, hit) for hit in logs.hits(lines[step.number], search, _MOST_HITS + 1 - len(hits)))
    return _page(
        visit, "log", run, job, steps,
        counts=counts, unfolded=unfolded, content=content, search=search, hits=hits, most_hits=_MOST_HITS,
    )  # fmt: skip


def _lines(visit: Visit) -> Response:
    _, job = visit.job()
    step = visit.number("step", least=0) or 0
    gap = logs.Gap(visit.number("first") or 1, visit.number("last") or LARGEST)
    lines = lines_of(visit.store.logs.path(job, step))
    parts = logs.fill(job.id, step, lines, gap, visit.number("start"), visit.number("line"))
    return visit.page("lines.html", job=job, step=step, parts=parts)


def get_log(visit: Visit) -> Response:
    _, job = visit.job()
    steps, asked, files = _steps(visit, job), visit.number("step", least=0), visit.store.logs
    offset = visit.number("offset", least=0, most=2**50) or 0
    if asked is not None and asked not in (0, *(step.number for step in steps)):
        raise visit.missing(f"step {asked} in job {job.id}")

    def whole() -> Iterator[bytes]:
        for step in steps:
            if step.started_at or not step.number:
                yield f"##[step]{' '.join(step.name.split())}\n".encode(errors="replace")
                yield from files.read(job, step.number)

    name = f"job-{job.id}{'' if asked is None else f'-step-{asked}'}.log"
    return StreamingResponse(
        whole() if asked is None else files.read(job, asked, offset),
        media_type=PlainTextResponse.media_type,
        headers={"Content-Disposition": f'attachment; filename="{name}"'},
    )


def _summary(visit: Visit) -> Response:
    run, job = visit.job()
    steps = _steps(visit, job)
    written = [(step, *summaries.to_html(step.summary)) for step in steps if step.summary]
    return _page(visit, "summary", run, job, steps, summaries=written)


def tests_of(visit: Visit, run: RunRecord, job: JobRecord) -> dict[str, Any]:
    """As `stoker tests --json` has a job."""
    if not (seen := _observation(visit, run, job)):
        return {"passed": 0, "failed": 0, "skipped": 0, "reports": [], "failures": []}
    results = visit.store.results
    tests = results.tests([seen]).get(seen.id)
    failed = {test: counts for test, counts in sorted(tests.tallies.items()) if counts[1]} if tests else {}
    names, messages = (results.names(run.project), results.messages(seen)) if failed else ([], {})
    return {
        "passed": len(tests.ran) - len(failed) if tests else 0,
        "failed": len(failed),
        "skipped": len(tests.skipped) if tests else 0,
        "reports": [{"file": one.file, "format": one.format, "problem": one.problem} for one in results.reports(seen)],
        "failures": [
            {"test": names[test], "passed": passes, "failed": failures, "message": messages.get(test, "")}
            for test, (passes, failures) in failed.items()
        ],
    }


def _tests(visit: Visit) -> Response:
    run, job = visit.job()
    return _page(visit, "tests", run, job, _steps(visit, job), tests=tests_of(visit, run, job), most=_MOST_FAILURES)


def _gpus(visit: Visit) -> Response:
    run, job = visit.job()
    if (count := visit.store.health.count(job.id)) > _FEW_SAMPLES:
        seen = visit.ask(telemetry.Telemetry, questions.Telemetry(job.id), count)
    else:
        seen = telemetry.of_job(visit.store, job.id)
    checks, incidents = visit.browser.checkups(job.id), visit.browser.incidents([job.id])
    return _page(visit, "gpus", run, job, _steps(visit, job), seen=seen, checks=checks, incidents=incidents)


ROUTES = [
    reading("/jobs/{job}", _log),
    reading("/jobs/{job}/lines", _lines),
    reading("/jobs/{job}/log", get_log),
    reading("/jobs/{job}/summary", _summary),
    reading("/jobs/{job}/tests", _tests),
    reading("/jobs/{job}/gpus", _gpus),
]
