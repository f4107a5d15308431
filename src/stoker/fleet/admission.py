"""The admission queue, in which every job of an engine waits until one of its pools can take it."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import islice

from msgspec import Struct

from stoker.errors import MachineError
from stoker.fleet import offers
from stoker.fleet.expected_starts import StartForecaster
from stoker.fleet.offers import Busy, Join, Offer, OutOfService, Refusal, Start, Undecided
from stoker.fleet.placers.host_choice import Candidate
from stoker.fleet.placers.placer import Placer
from stoker.fleet.queued_job import QueuedJob
from stoker.gpu.leasing.forecast import LOOKAHEAD
from stoker.pools.pool import WAITING_WHILE_PAUSED
from stoker.protocol.events import Finished, Released, Waiting
from stoker.store.scheduling.withdrawals import WithdrawalStore
from stoker.wording import format_duration

_ROUND_INTERVAL = 0.5
"""Events start a round at once. This notices what has none, such as another process's drain."""
_RECALL_GRACE = 15.0
"""For how many seconds a job that is on its way back keeps those behind it from taking its turn.

It is usually back at once, but its host may have been cut off.
"""

log = logging.getLogger(__name__)


class _Entry(Struct):
    placers: Sequence[Placer]
    """The job's pools, in order of preference."""
    on_placed: Callable[[Placer], None] | None = None
    placed_in: Placer | None = None


class AdmissionQueue:
    """Goes through the jobs that have not started, by priority and then by age, and acts on the best offer for each.

    The jobs that are left may then be backfilled, and are told when they are expected to start.
    """

    def __init__(self, withdrawals: WithdrawalStore) -> None:
        self._withdrawals = withdrawals
        self._jobs: dict[QueuedJob, _Entry] = {}
        self._is_paused = False
        self._is_round_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._engine = os.urandom(8).hex()
        self._forecaster = StartForecaster(self._engine)
        self._last_in_line: QueuedJob | None = None
        """The last job in this round that wants GPUs, and that no pool has yet."""

    @property
    def jobs(self) -> Collection[QueuedJob]:
        return self._jobs.keys()

    def add(self, job: QueuedJob, placers: Sequence[Placer], on_placed: Callable[[Placer], None]) -> None:
        self._jobs[job] = _Entry(placers, on_placed)
        self.schedule_round()

    def take_over(self, job: QueuedJob, placers: Sequence[Placer], placer: Placer) -> None:
        """Add a job that an earlier engine gave to `placer`, which is one of its `placers`."""
        self._jobs[job] = _Entry(placers, placed_in=placer)
        job.hand_to(placer.name, placer.take_over(job), placer.handle_event)
        self.handle_change(job)

    def handle_change(self, job: QueuedJob) -> None:
        if job.has_started or job.has_ended:
            self._jobs.pop(job, None)
        self.schedule_round()

    def schedule_round(self) -> None:
        if self._jobs and not self._is_round_due:
            self._is_round_due = True
            asyncio.get_running_loop().call_soon(self._run_round)

    def pause(self) -> None:
        """Start no more jobs."""
        self._is_paused = True
        self.schedule_round()

    def close(self) -> None:
        self._jobs.clear()

    def _run_round(self) -> None:
        self._is_round_due = False
        if self._timer:
            self._timer.cancel()
        if not self._jobs:
            return
        withdrawals = self._withdrawals.current()
        placers = dict.fromkeys(placer for entry in self._jobs.values() for placer in entry.placers)
        for placer in placers:
            placer.begin_round([one for one in withdrawals if one.pool == placer.name])
        jobs = sorted(self._jobs.items(), key=lambda item: (item[0].request.turn, item[0].order))
        wanting_gpus = [job for job, _ in jobs if job.request.need.count != 0]
        self._last_in_line = next((job for job in reversed(wanting_gpus) if not job.is_placed), None)
        first_in_line: dict[Hashable, Offer] = {}
        for job, entry in jobs:
            try:
                if job.has_ended:  # its run was given up in this round
                    continue
                if entry.placed_in:
                    self._review(job, entry.placed_in, entry.placers, first_in_line)
                elif self._is_paused:
                    job.report_waiting(WAITING_WHILE_PAUSED)
                else:
                    self._admit(job, entry, first_in_line)
            except Exception as error:
                self._give_up(job, error)
        self._timer = asyncio.get_running_loop().call_later(_ROUND_INTERVAL, self.schedule_round)
        busy = (job for job in wanting_gpus if not job.is_placed and isinstance(first_in_line.get(job.group), Busy))
        self._backfill([job for job in islice(busy, LOOKAHEAD) if job.request.seconds and job in self._jobs], placers)
        self._forecaster.update([job for job in wanting_gpus if job in self._jobs], self._hosts_for)

    def _give_up(self, job: QueuedJob, error: Exception) -> None:
        self._jobs.pop(job, None)
        job.fail(error)

    def _backfill(self, jobs: Sequence[QueuedJob], placers: Collection[Placer]) -> None:
        for placer in placers if jobs else ():
            for job, offer in placer.backfill([job for job in jobs if placer.name in job.pools]):
                try:
                    if entry := self._jobs.get(job):
                        self._place(job, entry, placer, offer)
                except Exception as error:
                    self._give_up(job, error)

    def _hosts_for(self, job: QueuedJob) -> list[Candidate]:
        """Return the hosts that a job waits for, or none if its start depends on anything else."""
        entry = self._jobs[job]
        if self._is_paused or (entry.placed_in and not entry.placed_in.waits_on_host(job)):
            return []
        found = [placer.hosts_for(job) for placer in entry.placers]
        return [] if None in found else [host for hosts in found for host in hosts or ()]

    def _place(self, job: QueuedJob, entry: _Entry, placer: Placer, offer: Start | Join) -> None:
        log.debug("the job '%s' goes to the pool '%s': %s", job.spec.name, placer.name, offer)
        for warning in offer.warnings:
            job.warn(warning)
        job.machine, entry.placed_in = offer.machine, placer
        job.name_engine(self._engine, more_follow=job is not self._last_in_line)
        if entry.on_placed:
            entry.on_placed(placer)
        job.hand_to(placer.name, placer.take(job, offer), placer.handle_event)

    def _admit(self, job: QueuedJob, entry: _Entry, first_in_line: dict[Hashable, Offer]) -> None:
        """`first_in_line` has the offer that keeps each group waiting, so that a long queue costs one offer a group."""
        offer = first_in_line.get(job.group)
        if not offer:
            placer, offer = _best_offer(job, entry.placers)
            if isinstance(offer, Start | Join):
                self._place(job, entry, placer, offer)
                return
            first_in_line[job.group] = offers.for_next_in_line(offer)
        match offer:
            case Busy() if offer.waiting:
                job.set_held_up(False)
                job.report_waiting(offer.waiting)
            case OutOfService():
                _hold_up(job, offer)
            case Refusal():
                _fail(job, str(offer.error))

    def _review(
        self, job: QueuedJob, placer: Placer, placers: Sequence[Placer], first_in_line: dict[Hashable, Offer]
    ) -> None:
        """Recall a job that a pool has, if it should not start there or can start sooner elsewhere."""
        if job.recalled_at is not None and time.monotonic() - job.recalled_at >= _RECALL_GRACE:
            return
        if self._is_paused:
            if job.machine:  # it would take the next GPU that comes free there
                job.recall("the service is stopping")
            return
        if placer.must_leave(job):
            job.recall("its machine was taken out of service")
        elif placer.may_move(job):
            if isinstance(first_in_line.get(job.group), Busy):
                job.recall("an earlier job is to have its place")
            else:
                _recall_for_better_offer(job, placer, placers)
        if job.recalled_at is not None:
            first_in_line.setdefault(job.group, Undecided())


def _recall_for_better_offer(job: QueuedJob, placer: Placer, placers: Sequence[Placer]) -> None:
    other, offer = _best_offer(job, placers)
    if isinstance(offer, Start) and not offer.is_second_best and (other, offer.machine) != (placer, job.machine):
        other.reserve(job, offer)
        job.recall("it can start sooner elsewhere")


def _best_offer(job: QueuedJob, placers: Sequence[Placer]) -> tuple[Placer, Offer]:
    """Of equal offers, the first wins. A job that cannot start is given each pool's reason."""
    found: list[tuple[Placer, Offer]] = []
    for placer in placers:
        found.append((placer, offer := placer.offer(job)))
        if offers.rank(offer) == (0, 0):
            break
    placer, best = min(found, key=lambda pair: offers.rank(pair[1]))
    if isinstance(best, Busy) and best.waiting:
        waits = (offer.waiting for _, offer in found if isinstance(offer, Busy | OutOfService))
        details = "; ".join(waiting.detail for waiting in waits if waiting and waiting.detail)
        return placer, Busy(Waiting(best.waiting.reason, details), best.is_second_best)
    errors = [offer.error for _, offer in found if isinstance(offer, OutOfService | Refusal)]
    if len(found) == 1 or len(errors) < len(found):
        return placer, best
    error = MachineError("; ".join(error.message for error in errors), errors[0].hint)
    if isinstance(best, OutOfService):
        held_up = [offer for _, offer in found if isinstance(offer, OutOfService)]
        waiting = Waiting(best.waiting.reason, ". ".join(offer.waiting.detail for offer in held_up))
        boards = tuple(board for offer in held_up for board in offer.quarantined_boards)
        return placer, OutOfService(waiting, error, boards)
    return placer, Refusal(error)


def _hold_up(job: QueuedJob, offer: OutOfService) -> None:
    if not job.wait_limit:
        _fail(job, str(offer.error))
    elif job.is_overdue:
        _fail(job, f"it waited {format_duration(job.wait_limit)} for a machine, and {offer.error}")
    else:
        job.set_held_up(True)
        job.stop_avoiding(offer.quarantined_boards)
        job.report_waiting(offer.waiting)


def _fail(job: QueuedJob, reason: str) -> None:
    job.end(Finished("failure", reason=reason, machine_fault=True), Released())
