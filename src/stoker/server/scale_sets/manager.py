"""All scale sets of the service."""

import asyncio
from contextlib import suppress

from stoker.config import runners
from stoker.config.scale_sets import ScaleSetConfig, name_of_runner
from stoker.config.settings import Settings
from stoker.engine.interfaces import EngineConfig
from stoker.engine.specs import private_paths
from stoker.github.access import GitHubAccess
from stoker.protocol.choices import Options
from stoker.protocol.spec import GitHubRunnerSpec
from stoker.server.background.restart import restart_on_failure
from stoker.server.scale_sets.records import RunnerRecords
from stoker.server.scale_sets.runner import Runner
from stoker.server.scale_sets.scale_set import ScaleSet
from stoker.store.service.scale_sets import ScaleSetKey, ScaleSetStore

_CANCEL_POLL_SECONDS = 0.5
_CLOSING_SECONDS = 3


def runner_spec(label: str, entry: ScaleSetConfig, settings: Settings) -> GitHubRunnerSpec:
    return GitHubRunnerSpec(
        name=name_of_runner(label),
        runner=runners.resolve([label], settings),
        timeout=3600 * entry.timeout_hours,
        health=settings.health,
        containers=settings.containers,
        options=Options(served=True),
        inherited_variables=settings.server.inherit,
        private_paths=private_paths(settings),
        scale_set=entry,
        warm_caches=settings.warm_caches,
    )


class ScaleSets:
    def __init__(self, engine: EngineConfig, records: RunnerRecords, access: GitHubAccess | None) -> None:
        """Besides the configured sets there are those that an earlier configuration has left runners of."""
        settings = engine.settings
        self._records = records
        configured = {ScaleSetKey(label, entry.url): entry for label, entry in settings.scale_sets.items()}
        former = {key: ScaleSetConfig(key.url) for key in ScaleSetStore(engine.store.database).sets_in_use()}
        self._sets = [
            ScaleSet(
                key,
                runner_spec(key.label, entry, settings),
                engine,
                records,
                access or GitHubAccess(settings.github),
                is_configured=key in configured,
            )
            for key, entry in (former | configured).items()
        ]

    @property
    def _runners(self) -> list[Runner]:
        return [runner for scale_set in self._sets for runner in scale_set.scaler.runners]

    @property
    def runners_left(self) -> int:
        """How many runners hold GPUs or wait for them, or have a job that is not recorded yet."""
        return sum(not runner.state.is_recorded for runner in self._runners)

    @property
    def disconnected(self) -> int:
        """How many sets can start no runner, because a request to GitHub fails."""
        return sum(scale_set.is_disconnected for scale_set in self._sets)

    def resume(self) -> None:
        for scale_set in self._sets:
            scale_set.scaler.resume()

    def pause(self) -> None:
        for scale_set in self._sets:
            scale_set.pause()

    async def run(self) -> None:
        if self._sets:
            cancelling = restart_on_failure("cancelling jobs on GitHub's runners", self._pass_on_cancels)
            await asyncio.gather(cancelling, *(scale_set.run() for scale_set in self._sets))

    async def _pass_on_cancels(self) -> None:
        while True:
            for run_id, reason, force in self._records.cancel_requests():
                for runner in self._runners:
                    if runner.job and runner.job.run == run_id:
                        runner.cancel(reason, force)
            await asyncio.sleep(_CANCEL_POLL_SECONDS)

    async def close(self) -> None:
        """End the sessions. One that GitHub does not end in time stays in the store, for the next start."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                await asyncio.gather(*(scale_set.listener.close_session() for scale_set in self._sets))
