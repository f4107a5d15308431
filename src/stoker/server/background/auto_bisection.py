"""Confirms and bisects new failures and regressions of the default branch, if the configuration asks for that."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from stoker.bisection.questions import Question, new_failures, new_regressions
from stoker.bisection.repeats import jobs_of_a_try, why_never_repeated
from stoker.config.settings import Settings
from stoker.engine.engine import Engine
from stoker.engine.request import RunRequest
from stoker.errors import StokerError
from stoker.server.background.default_branch import DefaultBranchRuns
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.bisections import BisectionRecord, TryRecord
from stoker.store.store import Store
from stoker.workflow.selection import JobSelection

if TYPE_CHECKING:
    from stoker.bisection.progress import Progress

_DAY = 86_400
_MAX_DAYS = 3
"""A bisection ends after so many days, or with so many days' budget spent. The next ones are waiting for it."""
_MAX_TRIES = 300
_TOO_COSTLY = "a single try takes more GPU time than 'bisect_hours' allows"

log = logging.getLogger(__name__)


class _DailyBudget:
    """The `Overseer` of a bisection that nobody is waiting for."""

    def __init__(self, store: Store, bisection: BisectionRecord, hours: float) -> None:
        self._store = store
        self._bisection = bisection
        self._seconds = 3600 * hours

    def why_stop(self, tries: Sequence[TryRecord]) -> str:
        if not self._seconds:
            return "'bisect_hours' was turned off"
        if len(tries) >= _MAX_TRIES:
            return f"it reached {_MAX_TRIES} tries"
        if any(record.gpu_seconds >= self._seconds for record in tries):
            return _TOO_COSTLY
        is_old = time.time() - self._bisection.created_at > _MAX_DAYS * _DAY
        if is_old or sum(record.gpu_seconds for record in tries) >= _MAX_DAYS * self._seconds:
            return f"it did not fit into {_MAX_DAYS} days of 'bisect_hours'"
        return ""

    def must_wait(self, tries: Sequence[TryRecord]) -> bool:
        """The tries under way, and the next one, are expected to cost what the dearest so far did."""
        unpaid = 1 + sum(record.outcome == "running" for record in tries)
        expected = unpaid * max((record.gpu_seconds for record in tries), default=0)
        return self._store.bisections.served_gpu_seconds(time.time() - _DAY) + expected >= self._seconds

    def try_ended(self, record: TryRecord, progress: "Progress") -> None:
        log.debug("bisection %d: run %d %s", self._bisection.id, record.run, record.describe())


class AutoBisection:
    """Stores a bisection for each question that a run raises, and carries them out one after another."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._finished_runs = DefaultBranchRuns(store, is_wanted=bool(settings.verdicts.bisect_hours))
        self._has_work = asyncio.Event()

    def run_changed(self, run: RunRecord) -> None:
        self._finished_runs.run_changed(run)

    def _request(self, run_id: int) -> RunRequest:
        return msgspec.json.decode(self._store.runs.request(run_id), type=RunRequest)

    async def find_questions(self) -> None:
        async for run in self._finished_runs.follow():
            if run.on_github_runners:  # only GitHub can run its workflow
                continue
            for question in await asyncio.to_thread(self._questions, run):
                self._add(question)

    def _questions(self, run: RunRecord) -> list[Question]:
        with Store(self._store.home) as store:
            return [*new_failures(store, run), *new_regressions(store, run, self._settings.verdicts)]

    def _why_not_bisected(self, request: RunRequest, selection: JobSelection, job: JobRecord) -> str:
        if job.gpu_seconds >= 3600 * self._settings.verdicts.bisect_hours:
            return _TOO_COSTLY
        reasons = (why_never_repeated(*each, self._settings) for each in jobs_of_a_try(request.workflow(), selection))
        return next(filter(None, reasons), "")

    def _add(self, question: Question) -> None:
        """Store a bisection, unless the job has had one from the same good commit, as its other legs may have."""
        job, request = question.job, self._request(question.job.run)
        record = BisectionRecord(
            project=request.project,
            file=request.source.file,
            job=job.path,
            matrix=job.matrix_values,
            test=question.test,
            benchmark=question.benchmark,
            good=question.good,
            bad=request.sha,
            first_parent=True,  # the commits of a merged branch were never on the default branch
            served=True,
        )
        if request.origin != "served" or any(map(record.repeats, self._store.bisections.of_project(record.project))):
            return
        selection = JobSelection.of_leg(job.path, record.matrix)
        if reason := self._why_not_bisected(request, selection, job):
            log.info("%s: '%s' of run %d is not bisected, since %s", record.project, job.name, job.run, reason)
            return
        configured = (priority for repo in self._settings.repos.values() for priority in repo.priorities.values())
        request = replace(request, selection=selection, priority=min([0, *configured]) - 1)
        self._store.bisections.create(record, msgspec.json.encode(request))
        log.info("%s: bisection %d is of %s in run %d", record.project, record.id, record.subject, job.run)
        self._has_work.set()

    async def bisect(self, engine: Engine, on_result: Callable[[BisectionRecord], None]) -> None:
        """Also resume the bisections that were under way when the service stopped."""
        while True:
            self._has_work.clear()
            for record in self._store.bisections.unfinished_served():
                from stoker.bisection.driver import BisectionDriver  # which loads NumPy

                budget = _DailyBudget(self._store, record, self._settings.verdicts.bisect_hours)
                with suppress(StokerError):  # it is stored as the result
                    await BisectionDriver(engine, record, budget).run()
                on_result(record)
                log.info("%s: bisection %d: %s", record.project, record.id, record.result and record.result.sentence)
            await self._has_work.wait()
