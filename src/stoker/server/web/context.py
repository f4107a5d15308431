"""What a handler gets for one request: its parameters, its viewer, and that viewer's view of the store."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import HTMLResponse

from stoker.fleet.fleet import FleetMachine
from stoker.results.model import JobObservation
from stoker.server.web.auth.access import Viewer, limited_token_error, token_required_error
from stoker.server.web.errors import HttpError
from stoker.server.web.queries.cache import QueryCache
from stoker.server.web.queries.messages import Query
from stoker.server.web.rendering import render
from stoker.store.history.queries import HistoryQueries
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.bisections import BisectionRecord, BisectionResult
from stoker.store.results.browsing import ResultQueries
from stoker.store.results.public_bisections import as_seen_by
from stoker.store.scheduling.owners import is_owner_alive
from stoker.store.service.repositories import FetchProblem, fetch_problems
from stoker.store.service.served_runs import ServedRuns
from stoker.store.store import Store

T = TypeVar("T")
MAX_INTEGER = 2**63 - 1
_INTERRUPTED = BisectionResult("unsure", "Its command ended before it had a result. The same command resumes it.")


def _parse_integer(text: str, maximum: int = MAX_INTEGER) -> int | None:
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 20 and int(text) <= maximum else None


class FleetNotReadError(Exception):
    """The handler needs the fleet's machines. It is called again once they have been asked."""


class RequestContext:
    """One request and its viewer. `store` is the connection of the thread that handles the request."""

    def __init__(
        self, request: Request, viewer: Viewer, store: Store, queries: QueryCache, as_of: float | None = None
    ) -> None:
        self.request = request
        self.viewer = viewer
        self.store = store
        self.history = HistoryQueries(store.database, viewer.public, viewer.repositories)
        self.results = ResultQueries(store, viewer.public, viewer.repositories)
        self._queries = queries
        self._as_of = as_of
        """An API request waits for query results as of this monotonic time. A page has None, and never waits."""
        self.pending = False
        """Something on the page is still being computed."""
        self.outdated = False
        """The page shows an earlier result in the meantime."""

    def text(self, name: str) -> str:
        """Return a query parameter, or "" if it is absent."""
        if len(value := self.request.query_params.get(name, "").strip()) > 500:
            raise HttpError(400, f"'{name}' is longer than 500 characters", "shorten it")
        return value

    def name(self, parameter: str) -> str:
        """Return a query parameter that names something stored. Such a name may be long, and may end in a space."""
        return self.request.query_params.get(parameter, "")

    def flag(self, name: str) -> bool:
        return self.choice(name, ("true", "false")) == "true"

    def number(self, name: str, minimum: int = 1, maximum: int = MAX_INTEGER) -> int | None:
        """Return a query parameter that is a whole number, or None if it is absent."""
        if not (text := self.text(name)):
            return None
        if (value := _parse_integer(text, maximum)) is None or value < minimum:
            hint = f"give a whole number from {minimum}"
            if maximum < MAX_INTEGER:
                hint += f" to {maximum}"
            raise HttpError(400, f"'{name}' cannot be '{text}'", hint)
        return value

    def choice(self, name: str, options: Sequence[str]) -> str:
        """Return a query parameter that must be one of `options`, or "" if it is absent."""
        if (text := self.text(name)) and text not in options:
            raise HttpError(400, f"'{name}' cannot be '{text}'", f"choose from: {', '.join(options)}")
        return text

    def not_found(self, what: str) -> HttpError:
        """Return a 404 error, or a 401 for an anonymous viewer, who must not learn what exists."""
        return token_required_error(self.viewer) if self.viewer.public else HttpError(404, f"there is no {what}")

    def refuse_anonymous(self) -> None:
        """Refuse a viewer who may see only the public repositories."""
        if self.viewer.public:
            raise token_required_error(self.viewer)

    def require_private_access(self) -> None:
        """Guard what belongs to no repository: refuse an anonymous viewer, and a token that is limited to some."""
        self.refuse_anonymous()
        if self.viewer.repositories:
            raise limited_token_error(self.viewer)

    def _record_from_path(self, name: str, find: Callable[[list[int]], dict[int, T]]) -> T:
        text = self.request.path_params[name]
        number = _parse_integer(text)
        if number and (found := find([number])):
            return found[number]
        raise self.not_found(f"{name} {text[:30]}")

    def run(self) -> RunRecord:
        """Return the run that the path names, if the viewer may see it."""
        return self._record_from_path("run", self.history.runs_by_id)

    def job(self) -> tuple[RunRecord, JobRecord]:
        """Return the job that the path names, redacted for the viewer, and its run."""
        job = self._record_from_path("job", self.history.jobs_by_id)
        if not (runs := self.history.runs_by_id([job.run])):
            raise self.not_found(f"job {job.id}")
        return runs[job.run], self.redact_job(job)

    def observation(self) -> JobObservation:
        """Return the stored result of a job that the path names, if the viewer may see it."""
        return self._record_from_path("result", self.results.by_id)

    def test(self, project: str) -> tuple[int, str]:
        """Return the number and the name of the project's test that the path names, if the viewer may know of it."""
        text = self.request.path_params["test"]
        number = _parse_integer(text)
        if number is None or (name := self.results.test_name(project, number)) is None:
            raise self.not_found(f"test {text[:30]}")
        return number, name

    def bisection(self) -> BisectionRecord:
        """Return the bisection that the path names, as the viewer may see it."""

        def find(ids: list[int]) -> dict[int, BisectionRecord]:
            return {one.id: one for one in self.visible_bisections(filter(None, map(self.store.bisections.find, ids)))}

        return self._record_from_path("bisection", find)

    def visible_bisections(self, bisections: Iterable[BisectionRecord]) -> list[BisectionRecord]:
        """Return the bisections as the viewer may see them. One whose command was killed counts as ended."""
        visible = []
        allowed = (one for one in bisections if self.viewer.is_within_limit(one.project))
        for bisection in filter(None, (as_seen_by(self.viewer.public, one) for one in allowed)):
            is_running = bisection.served or is_owner_alive(self.store.home / "owners" / bisection.owner)
            visible.append(bisection if bisection.result or is_running else replace(bisection, result=_INTERRUPTED))
        return visible

    def redact_job(self, job: JobRecord) -> JobRecord:
        """Hide a job's outputs from an anonymous viewer, and whose jobs it waits behind from a limited token too."""
        if self.viewer.public:
            job.outputs = {}
        if job.status == "queued" and not self.viewer.sees_everything:
            job.reason = job.public_reason
        return job

    def commit_to_approve(self, run: RunRecord) -> str:
        """Return the run's commit while the run or one of its jobs waits for approval, and "" otherwise."""
        waits = run.status != "completed" and (run.held or self.history.awaiting_approval([run.id]))
        served = ServedRuns(self.store.database).get(run.id) if waits else None
        return served.head if served else ""

    def fetch_problems(self, repository: str = "") -> list[FetchProblem]:
        """Return the failing fetches. An anonymous viewer gets none, because they name URLs and paths."""
        problems = [] if self.viewer.public else fetch_problems(self.store.database, repository)
        return [problem for problem in problems if self.viewer.is_within_limit(problem.repository)]

    def machines(self) -> list[FleetMachine]:
        """Return the machines of all pools, as they are now."""
        self.require_private_access()
        if not hasattr(self.request.state, "machines"):
            raise FleetNotReadError
        machines: list[FleetMachine] = self.request.state.machines
        return machines

    def query(self, query: Query, kind: type[T], version: object) -> T | None:
        """Return a query's cached result, or None if there is none yet. See `QueryCache.get`."""
        result, is_current = self._queries.get(query, kind, version, as_of=self._as_of)
        if result is None:
            self.pending = True
        elif not is_current:
            self.pending = self.outdated = True
        return result

    def render(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        text = render(
            template, self.request, viewer=self.viewer, pending=self.pending, outdated=self.outdated, **values
        )
        return HTMLResponse(text, status)
