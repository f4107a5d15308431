"""Quarantines the physical GPUs to which failed jobs are attributed, if the configuration asks for that."""

import asyncio
import logging
from pathlib import Path

from stoker.config.settings import Settings
from stoker.pools.auto_quarantine import quarantine_on_machine
from stoker.store.history.records import RunRecord
from stoker.store.results.causes import likely_causes
from stoker.store.store import Store
from stoker.verdicts.failures.findings import FailureCause

log = logging.getLogger(__name__)


class AutoQuarantine:
    """Works out why each failed run failed, in a thread, and quarantines the GPUs that are to blame."""

    def __init__(self, home: Path, settings: Settings) -> None:
        self._home = home
        self._settings = settings
        self._failed_runs: asyncio.Queue[RunRecord] = asyncio.Queue()
        self._judged_jobs: set[int] = set()
        """A run on GitHub's runners can end several times, and must not quarantine a GPU again that was released."""

    def run_changed(self, run: RunRecord) -> None:
        if run.conclusion == "failure" and not run.bisection and self._settings.verdicts.quarantine:
            self._failed_runs.put_nowait(run)

    def _find_gpu_causes(self, run: RunRecord) -> list[FailureCause]:
        with Store(self._home) as store:
            failed = {job.id for job in store.runs.jobs(run.id) if job.failed and not job.machine_fault}
            failed -= self._judged_jobs
            self._judged_jobs |= failed
            return [cause for cause in likely_causes(store, run.project, sorted(failed)).values() if cause.boards]

    async def run(self) -> None:
        while run := await self._failed_runs.get():
            for cause in await asyncio.to_thread(self._find_gpu_causes, run):
                for message in await quarantine_on_machine(
                    self._settings, self._home, cause.machine, cause.boards, cause.sentence
                ):
                    log.warning("run %d: %s", run.id, message)
