"""Tells an engine's waiting jobs when they are expected to start."""

import math
import time
from collections.abc import Callable, Sequence

from stoker.fleet.placers.host_choice import Candidate
from stoker.fleet.queued_job import QueuedJob
from stoker.gpu.leasing.forecast import LOOKAHEAD, Waiter, expected_starts

_MIN_INTERVAL = 0.5
_SHARE_OF_TIME = 0.02
"""Forecasts take no more than this share of the engine's time."""


class StartForecaster:
    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._next_at = -math.inf

    def update(self, jobs: Sequence[QueuedJob], hosts_for: Callable[[QueuedJob], Sequence[Candidate]]) -> None:
        """Make a new forecast, if one is due. The jobs are in order, and one that has no hosts gets no time."""
        if time.monotonic() < self._next_at:
            return
        began = time.thread_time()
        hosts: dict[int, Candidate] = {}
        """By their identity, since two pools may have hosts of one name."""
        own: dict[QueuedJob, set[int]] = {}
        for job in jobs:
            if len(own) < LOOKAHEAD and (found := hosts_for(job)):
                hosts |= {id(host): host for host in found}
                own[job] = set(map(id, found))
        numbers = {key: number for number, key in enumerate(hosts)}
        queue: list[tuple[Waiter, QueuedJob | None]] = [
            (Waiter(request, [numbers[key]]), None) for key, host in hosts.items() for request in host.queued_by_others
        ]
        queue += [(Waiter(job.request, {numbers[key] for key in keys}), job) for job, keys in own.items()]
        queue.sort(key=lambda pair: pair[0].request.turn)
        machines = [host.machine for host in hosts.values()]
        times = expected_starts([waiter for waiter, _ in queue], machines, time.time(), self._engine)
        start_of = {job: start for (_, job), start in zip(queue, times, strict=True)}
        for job in jobs:
            job.expect_start(start_of.get(job))
        if own:
            self._next_at = time.monotonic() + max(_MIN_INTERVAL, (time.thread_time() - began) / _SHARE_OF_TIME)
