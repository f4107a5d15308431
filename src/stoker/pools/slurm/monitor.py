"""Spares Slurm's controller: one squeue serves all of a pool's jobs, and one scancel ends many."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from stoker.errors import MachineError
from stoker.pools.slurm import commands
from stoker.pools.slurm.commands import SlurmJob

_CLOSE_TIMEOUT = 20
_CANCEL_BATCH_SIZE = 500


class QueueMonitor:
    """Polls Slurm's queue while any job waits for news, and cancels jobs in batches."""

    def __init__(self, interval: float) -> None:
        self.error = ""
        """Why the last poll failed. Empty if it succeeded."""
        self._interval = interval
        self._jobs: dict[str, list[SlurmJob]] = {}
        """By the key of their launch. A submission whose answer was lost may have left a second job."""
        self._next_poll: asyncio.Future[None] | None = None
        self._poller: asyncio.Task[None] | None = None
        self._awaited: set[str] = set()
        self._to_cancel: set[str] = set()
        self._canceller: asyncio.Task[None] | None = None

    def next_poll(self) -> asyncio.Future[None]:
        """Return a shared future that is done once a poll that has not yet begun has ended, even with an error."""
        self._next_poll = self._next_poll or asyncio.get_running_loop().create_future()
        if not self._poller or self._poller.done():
            self._poller = asyncio.create_task(self._poll())
        return self._next_poll

    def jobs_of(self, key: str) -> list[SlurmJob]:
        return self._jobs.get(key, [])

    async def _poll(self) -> None:
        while self._next_poll:
            await asyncio.sleep(self._interval - 1)
            answered, self._next_poll = self._next_poll, None
            try:
                by_key, ending = defaultdict(list), self._awaited - self._to_cancel
                for job in await asyncio.to_thread(commands.list_jobs):
                    by_key[job.key].append(job)
                self._jobs, self.error = by_key, ""
                active = {job.id for jobs in by_key.values() for job in jobs if not job.has_ended}
                self._awaited -= ending - active
            except MachineError as error:
                self.error = error.message
            answered.set_result(None)

    def await_on_close(self, ids: set[str]) -> None:
        """Make `close` wait until these jobs have left the queue."""
        self._awaited |= ids

    def cancel(self, ids: set[str]) -> None:
        self._to_cancel |= ids
        if ids and (not self._canceller or self._canceller.done()):
            self._canceller = asyncio.create_task(self._cancel())

    async def _cancel(self) -> None:
        while self._to_cancel:
            await asyncio.sleep(0.05)  # a cancelled run gives up its jobs one by one
            ids = sorted(self._to_cancel)[:_CANCEL_BATCH_SIZE]
            try:
                await asyncio.to_thread(commands.call, "scancel", "--quiet", *ids)
            except commands.ControllerUnavailableError:
                await asyncio.sleep(self._interval)
                continue
            except MachineError:  # some had ended; any other will find its registration token void
                pass
            self._to_cancel -= {*ids}

    async def close(self) -> None:
        self._interval = 1
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                if self._canceller:
                    await self._canceller
                while self._awaited:
                    await asyncio.shield(self.next_poll())
        for task in filter(None, (self._poller, self._canceller)):
            task.cancel()
