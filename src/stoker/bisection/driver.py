"""Carries out one bisection: starts its tries on an engine, reads them as they end, and stores the result.

All of its state is in the store, so another process can resume it.
"""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec.structs import replace

from stoker.bisection.commit_range import Commits, left_out_branch
from stoker.bisection.history import StoredHistory
from stoker.bisection.places import find_places, place_of, steer, working_places
from stoker.bisection.progress import Progress
from stoker.bisection.readings import TryReader, bisected_jobs, judge_by_step, observations_of
from stoker.bisection.requests import request_at
from stoker.bisection.verdict import VerdictWriter
from stoker.engine.engine import Engine
from stoker.engine.request import RunRequest
from stoker.engine.threads import in_thread
from stoker.errors import StokerError
from stoker.git.command import Git
from stoker.protocol.choices import SweepTarget
from stoker.store.history.records import JobRecord
from stoker.store.results.bisections import BisectionRecord, BisectionResult, TryRecord
from stoker.verdicts.bisection.belief import Sample
from stoker.verdicts.bisection.search import NextTry, Search, ancestry

MAX_AT_ONCE = 8
"""By default. Each further try beside the others teaches less."""
_MAX_UNCOUNTED = 5
"""After so many tries in a row that do not count, the machines are in no state to go on."""
_POLL = 0.1


class Overseer(Protocol):
    """Whoever started the bisection, and pays for it."""

    def why_stop(self, tries: Sequence[TryRecord]) -> str:
        """Return why no try may start any more, as a clause, or an empty string."""

    def must_wait(self, tries: Sequence[TryRecord]) -> bool:
        """Return whether the next try has to start later."""

    def try_ended(self, record: TryRecord, progress: Progress) -> None: ...


class BisectionDriver:
    def __init__(self, engine: Engine, record: BisectionRecord, overseer: Overseer, at_once: int | None = None) -> None:
        """By default, a test is tried in every place at once, and a benchmark alone, so that nothing disturbs it."""
        self._engine = engine
        self._store = store = engine.config.store
        self._record = record
        self._overseer = overseer
        self._at_once = at_once or (1 if record.benchmark else None)
        self._template = msgspec.json.decode(store.bisections.request(record), type=RunRequest)
        self._min_change = engine.config.settings.verdicts.min_change / 100
        self._git = Git(Path(self._template.folder))
        self._reader = TryReader(store, record)
        self._tries = store.bisections.tries(record)
        self._earlier_tries = len(self._tries)
        self._places: list[SweepTarget] | None = None
        self._history: StoredHistory | None = None
        self._first_seen_on: SweepTarget | None = None

    @property
    def _running(self) -> list[TryRecord]:
        return [record for record in self._tries if record.outcome == "running"]

    @property
    def _own_tries(self) -> list[TryRecord]:
        """The tries since the bisection began or was resumed."""
        return self._tries[self._earlier_tries :]

    async def run(self) -> BisectionResult:
        """Raise StokerError, once that is stored as the result, if the question turns out to be a wrong one."""
        record = self._record
        try:
            record.result = await self._look_into_merges(await self._search_range(record))
        except StokerError as error:
            record.result = BisectionResult("unsure", f"The bisection could not go on: {error}")
            await self._finish()
            raise
        await self._finish()
        return record.result

    async def _look_into_merges(self, result: BisectionResult) -> BisectionResult:
        """If the culprit merged a branch that the range left out, search that too. The merge stays if none is found."""
        while result.commit and not self._record.first_parent:
            if not (ends := await in_thread(left_out_branch, self._git, self._range.good, result.commit)):
                break
            await self._cancel_tries()
            try:
                inner = await self._search_range(replace(self._record, good=ends[0], bad=ends[1]))
            except StokerError:  # the branch does not have the test
                break
            if not inner.commit:
                return replace(
                    result,
                    sentence=f"{result.sentence} No commit of the branch that it merged was found at fault.",
                    may_resume=inner.may_resume,
                )
            result = inner
        return result

    async def _search_range(self, ends: BisectionRecord) -> BisectionResult:
        """`ends` is the bisection's record, or a copy that has the ends of a merged branch."""
        self._range, self._reader, self._history = ends, TryReader(self._store, ends), None
        self._commits = await in_thread(Commits, self._git, ends.good, ends.bad, ends.first_parent)
        self._search = self._new_search(())
        return await self._find_result()

    def _new_search(self, history: Sequence[Sample]) -> Search:
        return Search(ancestry(self._commits.parents), self._min_change if self._record.benchmark else None, history)

    async def _finish(self) -> None:
        await self._cancel_tries()
        self._store.caches.remove_of_bisection(self._record.id)
        self._store.bisections.save(self._record)

    async def _cancel_tries(self) -> None:
        for record in self._running:
            self._engine.cancel(record.run, "its bisection no longer needs it")
        while self._running:
            for record in await self._wait_for_tries():
                self._reader.read_cost(record)
                record.outcome, record.reason = "cancelled", "it was no longer needed"
                self._store.bisections.save_try(record)

    async def _find_result(self) -> BisectionResult:
        ended: list[TryRecord] = []
        while True:
            await self._learn_from_first_try()
            progress = await asyncio.to_thread(self._progress)
            for record in ended:
                self._overseer.try_ended(record, progress)
            writer = VerdictWriter(self._store, self._range, progress, self._history, self._min_change)
            if result := writer.result():
                return result
            while not self._running and not self._why_stop() and self._overseer.must_wait(self._tries):
                await asyncio.sleep(10 * _POLL)
            ended = await self._start_tries(progress)
            if not ended and not self._running and (reason := self._why_stop()):
                return writer.stopped_early(reason)
            if not ended and self._running:
                ended = await self._wait_for_tries()
                await self._read(ended)

    def _why_stop(self) -> str:
        if reason := self._overseer.why_stop(self._tries):
            return reason
        last = [record for record in self._own_tries if record.outcome not in ("running", "cancelled")][
            -_MAX_UNCOUNTED:
        ]
        if len(last) == _MAX_UNCOUNTED and all(record.outcome == "not_counted" for record in last):
            return f"{_MAX_UNCOUNTED} tries in a row did not count ({last[-1].reason})"
        return ""

    def _progress(self) -> Progress:
        places = working_places(self._places or (), self._tries)
        return Progress(self._search, self._commits, self._tries, places, self._first_seen_on)

    def _legs(self, record: TryRecord) -> list[JobRecord]:
        return [job for job in bisected_jobs(self._record, self._store.runs.jobs(record.run)) if job.started_at]

    async def _learn_from_first_try(self) -> None:
        """Only a try shows the job's runner, its name and its hardware, since expressions may decide them."""
        if self._history:
            return
        for record in self._tries:
            legs = self._legs(record) if record.outcome not in ("running", "not_counted", "cancelled") else []
            if like := observations_of(self._store, self._record.project, legs):
                await self._find_places(legs)
                self._history = history = StoredHistory(self._store, self._record, self._commits, like[0])
                self._search = await asyncio.to_thread(self._new_search, history.samples)
                failure = None if self._record.benchmark else history.last_failure(self._range.bad)
                if failure and failure.job_id and (job := self._store.runs.find_job(failure.job_id)):
                    self._first_seen_on = place_of(job, self._places or ())
                return

    async def _find_places(self, legs: list[JobRecord]) -> list[SweepTarget]:
        """Legs may need different hardware, so a try of several is never sent to one place."""
        if self._places is None and legs:
            config = self._engine.config
            is_single = len(legs) == 1
            found = await find_places(config.fleet, config.settings, self._template.pool, legs[0]) if is_single else []
            self._places = found
        return self._places or []

    async def _start_tries(self, progress: Progress) -> list[TryRecord]:
        """Start as many as are worthwhile. Return a try that has ended at once, if there is one."""
        at_once = self._at_once or min(MAX_AT_ONCE, len(self._places or ()))
        while len(running := self._running) < (max(1, at_once) if progress.counted else 1):
            positions = self._commits.positions  # a resumed bisection's tries may be of a merged branch
            pending = [NextTry(positions[one.sha], one.pinned) for one in running if one.sha in positions]
            wanted = await asyncio.to_thread(progress.state.next_try, pending)
            if not wanted or self._why_stop() or self._overseer.must_wait(self._tries):
                break
            if (record := await self._start(wanted)) and record.outcome != "running":
                return [record]
        return []

    async def _start(self, wanted: NextTry) -> TryRecord | None:
        sha = self._commits.shas[wanted.commit]
        place = steer(sha, wanted.place, self._places or (), self._tries)
        record = TryRecord(bisection=self._record.id, sha=sha, pinned=place)
        try:
            open_sources = self._engine.config.open_sources
            request, workflow = await in_thread(request_at, self._template, record.sha, self._range.good, open_sources)
        except StokerError as error:
            record.outcome, record.reason = "no_result", f"its workflow does not load: {error.message}"
            self._store.bisections.save_try(record)
        else:
            if self._why_stop():  # as when it was interrupted meanwhile
                return None
            # The caches that the builds of an earlier command handed on are gone.
            built = (other.run for other in self._own_tries if other.sha == sha and other.executions)
            request = replace(request, bisection=self._record.id, place=place, reuse=next(built, 0))
            with self._store.database.transaction():
                record.run = self._engine.submit(request, workflow).id
                self._store.bisections.save_try(record)
        self._tries.append(record)
        return record

    async def _wait_for_tries(self) -> list[TryRecord]:
        """Return the running tries whose runs have ended, as soon as there is one."""
        while not (ended := [record for record in self._running if not self._engine.is_running(record.run)]):
            await asyncio.sleep(_POLL)
        return ended

    async def _read(self, ended: list[TryRecord]) -> None:
        for record in ended:
            legs = self._legs(record)
            places = await self._find_places(legs)
            record.place = place_of(legs[0], places) if legs else None
            self._reader.read(record)
        with self._store.database.transaction():
            for record in (*ended, *judge_by_step(self._tries, self._record.bad)):
                self._store.bisections.save_try(record)
            self._store.bisections.save(self._record)
