"""The list of runs, and one run."""

import shlex
import time

from markupsafe import Markup
from starlette.responses import FileResponse, Response

from stoker.server.web import graph, logs
from stoker.server.web.causes import causes_of
from stoker.server.web.handling import reading
from stoker.server.web.rendering import WORDS, state
from stoker.server.web.site import Visit
from stoker.store.history.queries import Filter
from stoker.store.history.records import JobRecord, RunRecord, StepRecord
from stoker.store.service.served_runs import Served

_PAGE = 50
_MOST_FAILURES = 10
_LAST_LINES = 5


def listed(visit: Visit, limit: int) -> tuple[list[RunRecord], int | None]:
    """The runs that the query asks for, and the `before` that gives the next ones."""
    if visit.viewer.public and not visit.viewer.public.projects:
        visit.insider()
    visit.choice("state", list(WORDS))
    wanted = Filter(*map(visit.text, Filter.__struct_fields__))
    found = visit.browser.runs(wanted, limit + 1, visit.number("before"))
    return found[:limit], found[limit - 1].id if found[limit:] else None


def _runs(visit: Visit) -> Response:
    runs, older = listed(visit, _PAGE)
    states = visit.browser.job_states(run.id for run in runs)
    waits = visit.browser.first_waits(run.id for run in runs if run.status != "completed")
    workflows, project = visit.browser.workflows(), visit.text("project")
    return visit.page(
        "runs.html",
        runs=runs,
        older=older,
        fetch_problems=visit.fetch_problems(project),
        can_dispatch=bool(visit.site.service.repositories) and not visit.viewer.public,
        tallies={run: graph.tally(counts) for run, counts in states.items()},
        waits={run: visit.wait_of(reason) for run, reason in waits.items()},
        awaiting_approval=visit.browser.awaiting_approval(waits),
        projects=sorted({name for name, _ in workflows}),
        files=sorted({file for name, file in workflows if project in ("", name)}),
    )


def repeat_command(run: RunRecord, job: JobRecord) -> str:
    matrix = (word for value in job.selector for word in ("--matrix", value))
    return shlex.join(["stoker", "run", *(run.command or [run.file]), "--job", job.path, *matrix])


def _span(jobs: list[JobRecord]) -> tuple[float, float]:
    start = min((job.queued_at for job in jobs), default=0)
    return start, max(max((job.finished_at or time.time() for job in jobs), default=0) - start, 0.001)


def _last_words(visit: Visit, job: JobRecord) -> tuple[StepRecord | None, Markup]:
    """The step that a job failed in, and the end of its log."""
    steps = visit.store.runs.steps(job.id)
    step = next((one for one in steps if one.conclusion in ("failure", "cancelled")), None)
    return step, logs.excerpt(visit.store.logs.tail(job, step.number, _LAST_LINES) if step else b"")


def _run(visit: Visit) -> Response:
    run, store = visit.run(), visit.store
    attempt = visit.number("attempt", most=run.attempt) or run.attempt
    tries = list(map(visit.shown, store.runs.jobs(run.id, replaced=True)))
    jobs = [job for job in tries if job.current] if attempt == run.attempt else graph.at_attempt(tries, attempt)
    counted = {job.id for job in jobs}
    columns = graph.columns(graph.outline_of(store.runs.request(run.id)), jobs)
    order = {node.outline.id: place for place, node in enumerate(node for column in columns for node in column)}
    rows = [job for job in tries if job.id in counted or job.attempt == attempt]
    listed_jobs = {job.id for job in rows}
    failed = sorted((job for job in rows if job.failed), key=lambda job: (job.forgiven, job.id not in counted))
    return visit.page(
        "run.html",
        run=run,
        attempt=attempt,
        columns=columns,
        tally=graph.tally(map(state, jobs)),
        counted=counted,
        rows=sorted(rows, key=lambda job: order.get(job.path.partition("/")[0], len(order))),
        span=_span([job for job in rows if job.attempt == attempt]),
        now=time.time(),
        failed=[(job, *_last_words(visit, job)) for job in failed[:_MOST_FAILURES]],
        more_failed=len(failed[_MOST_FAILURES:]),
        causes=causes_of(visit, run, tries),
        annotations=visit.browser.annotations(counted),
        artifacts=[one for one in store.artifacts.ever_uploaded(run.id) if one.job in listed_jobs],
        to_approve=visit.commit_to_approve(run),
        awaiting_approval=[job for job in jobs if job.awaits_approval],
        served=Served(store.database).get(run.id),
        github=f"{visit.site.service.settings.github.server_url}/{run.project}",
    )


def get_artifact(visit: Visit) -> Response:
    run, wanted = visit.run(), visit.request.path_params["artifact"]
    for one in visit.store.artifacts.ever_uploaded(run.id):
        if str(one.id) == wanted and (path := visit.store.artifacts.path(one)).is_file():
            return FileResponse(path, media_type="application/zip", filename=f"{one.name}.zip")
    raise visit.missing(f"artifact {wanted[:30]} in run {run.id}")


ROUTES = [reading("/", _runs), reading("/runs/{run}", _run), reading("/runs/{run}/artifacts/{artifact}", get_artifact)]
