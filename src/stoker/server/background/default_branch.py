"""The finished runs of the default branch, which alerts and automatic bisections look into."""

import asyncio
import time
from collections.abc import AsyncIterator

from stoker.store.history.records import RunRecord
from stoker.store.store import Store

_EVENTS = ("push", "schedule", "workflow_dispatch", "workflow_run")
_RUNS_AT_START = 20
"""So many of the last day's runs are looked at again after a restart, which may have come before their turn."""
_DAY = 86_400


def is_default_branch_run(store: Store, run: RunRecord) -> bool:
    """Return whether the service ran this for a commit of the default branch, and it has passed or failed."""
    has_result = run.conclusion in ("success", "failure")
    if not has_result or run.origin != "served" or run.bisection or run.event not in _EVENTS:
        return False
    default_branch = store.runs.default_branch(run.id)
    return run.ref == f"refs/heads/{default_branch}" and run.branch == default_branch


class DefaultBranchRuns:
    """Hands those runs from the engine to one background task. Unless `is_wanted`, there are none."""

    def __init__(self, store: Store, is_wanted: bool) -> None:
        self._store = store
        self._is_wanted = is_wanted
        self._finished: asyncio.Queue[RunRecord] = asyncio.Queue()

    def run_changed(self, run: RunRecord) -> None:
        if self._is_wanted and run.status == "completed":
            self._finished.put_nowait(run)

    async def follow(self) -> AsyncIterator[RunRecord]:
        for run in reversed(self._store.runs.latest(None, _RUNS_AT_START)):
            if (run.finished_at or 0) > time.time() - _DAY:
                self.run_changed(run)
        while run := await self._finished.get():
            if is_default_branch_run(self._store, run):
                yield run
