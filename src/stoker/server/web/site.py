"""What all requests share, and what a handler is given."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.requests import Request
from starlette.responses import HTMLResponse

from stoker.errors import MachineError
from stoker.server.web import questions
from stoker.server.web.access import Access, Viewer, need_token
from stoker.server.web.errands import Errands
from stoker.server.web.refusal import RefusalError
from stoker.server.web.rendering import render
from stoker.server.web.submissions import Submissions
from stoker.store.history.queries import Browser
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.service.repositories import FetchProblem, fetch_problems
from stoker.store.service.served_runs import Served
from stoker.store.store import Store

if TYPE_CHECKING:
    from stoker.server.service import Service

T = TypeVar("T")
LARGEST = 2**63 - 1

log = logging.getLogger(__name__)


class Site:
    def __init__(self, service: "Service") -> None:
        self.service = service
        self.access = Access(service.settings, service.engine.owner.name)
        self.errands = Errands(service.store.home)
        self.submissions = Submissions()
        self._threads = ThreadPoolExecutor(4, "pages")
        self._own = threading.local()
        self._swept = -inf

    def _store(self) -> Store:
        if not hasattr(self._own, "store"):
            self._own.store = Store(self.service.store.home)
        store: Store = self._own.store
        if time.monotonic() > self._swept + 2:  # a `stoker run` that was killed would seem to go on for ever
            self._swept = time.monotonic()
            store.close_abandoned()
        return store

    async def aside(self, work: Callable[[Store], T]) -> T:
        """In a thread, with that thread's connection: the loop runs no query and no template for a page."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._with_store, work)

    def _with_store(self, work: Callable[[Store], T]) -> T:
        store = self._store()
        try:
            return work(store)
        except Exception as error:
            if not (fault := store.explain(error)):
                raise
            log.error("%s", fault)
            raise MachineError("the store is damaged, or cannot be read", "see the service's log") from None


def whole_number(text: str, most: int = LARGEST) -> int | None:
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 20 and int(text) <= most else None


class Visit:
    """One request. Its `store` belongs to the thread that it is handled in."""

    def __init__(self, site: Site, request: Request, viewer: Viewer, store: Store, as_of: float | None = None) -> None:
        self.site = site
        self.request = request
        self.viewer = viewer
        self.store = store
        self.browser = Browser(store.database, viewer.public)
        self.as_of = as_of
        """A program waits for answers as of this monotonic time. A page has none, and shows what it has."""
        self.pending = False
        """Something on the page is still being worked out."""
        self.outdated = False
        """The page shows an earlier answer meanwhile."""

    def text(self, name: str) -> str:
        if len(value := self.request.query_params.get(name, "").strip()) > 500:
            raise RefusalError(400, f"'{name}' is longer than 500 characters", "shorten it")
        return value

    def number(self, name: str, least: int = 1, most: int = LARGEST) -> int | None:
        if not (text := self.text(name)):
            return None
        if (value := whole_number(text, most)) is None or value < least:
            hint = f"give a whole number from {least}" + f" to {most}" * (most < LARGEST)
            raise RefusalError(400, f"'{name}' cannot be '{text}'", hint)
        return value

    def choice(self, name: str, options: Sequence[str]) -> str:
        if (text := self.text(name)) and text not in options:
            raise RefusalError(400, f"'{name}' cannot be '{text}'", f"choose from: {', '.join(options)}")
        return text

    def missing(self, what: str) -> RefusalError:
        """A stranger is not told what exists."""
        return need_token() if self.viewer.public else RefusalError(404, f"there is no {what}")

    def insider(self) -> None:
        if self.viewer.public:
            raise need_token()

    def _named(self, name: str, find: Callable[[list[int]], dict[int, T]]) -> T:
        text = self.request.path_params[name]
        if (number := whole_number(text)) and (found := find([number])):
            return found[number]
        raise self.missing(f"{name} {text[:30]}")

    def run(self) -> RunRecord:
        return self._named("run", self.browser.runs_by_id)

    def job(self) -> tuple[RunRecord, JobRecord]:
        job = self._named("job", self.browser.jobs_by_id)
        if not (runs := self.browser.runs_by_id([job.run])):
            raise self.missing(f"job {job.id}")
        return runs[job.run], self.shown(job)

    def wait_of(self, reason: str) -> str:
        """After its colon, a wait for GPUs names the jobs that hold them, whoever's those are."""
        return reason.partition(": ")[0] if self.viewer.public else reason

    def shown(self, job: JobRecord) -> JobRecord:
        if job.status == "queued":
            job.reason = self.wait_of(job.reason)
        if self.viewer.public:
            job.outputs = {}
        return job

    def commit_to_approve(self, run: RunRecord) -> str:
        waits = run.status != "completed" and (run.held or self.browser.awaiting_approval([run.id]))
        served = Served(self.store.database).get(run.id) if waits else None
        return served.head if served else ""

    def fetch_problems(self, repository: str = "") -> list[FetchProblem]:
        """A stranger gets none, since they name URLs and paths."""
        return [] if self.viewer.public else fetch_problems(self.store.database, repository)

    def ask(self, kind: type[T], question: questions.Question, version: object) -> T | None:
        answer, is_current = self.site.errands.answer(kind, questions.command(question), version, as_of=self.as_of)
        self.pending |= not is_current
        self.outdated |= answer is not None and not is_current
        return answer

    def page(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        text = render(
            template, self.request, viewer=self.viewer, pending=self.pending, outdated=self.outdated, **values
        )
        return HTMLResponse(text, status)
