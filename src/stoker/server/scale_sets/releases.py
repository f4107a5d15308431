"""Keeps up with the releases of GitHub's runner. One that is out of date for 30 days gets no more jobs."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from stoker.errors import StokerError
from stoker.github.scale_sets.client import ScaleSetClient
from stoker.protocol.github_runner import RunnerDownload
from stoker.retry import backoff

_INTERVAL = 3600
_LONGEST_PAUSE_AFTER_FAILURE = 60

log = logging.getLogger(__name__)


class RunnerReleases:
    def __init__(self, label: str, client: ScaleSetClient, on_release: Callable[[], None]) -> None:
        self.downloads: tuple[RunnerDownload, ...] = ()
        """Empty until GitHub has answered."""
        self.failures = 0
        """How many requests in a row have failed."""
        self._label = label
        self._client = client
        self._on_release = on_release
        self._is_outdated = asyncio.Event()

    def ask_again(self) -> None:
        self._is_outdated.set()

    async def run(self) -> None:
        while True:
            self._is_outdated.clear()
            try:
                downloads, self.failures = await self._client.downloads(), 0
            except StokerError as error:
                if not self.failures:
                    log.warning("%s: cannot find the runner's latest release: %s", self._label, error)
                downloads, self.failures = self.downloads, self.failures + 1
            if downloads != self.downloads:
                versions = ", ".join(sorted({download.version for download in downloads}))
                log.info("%s: new runners have the version %s", self._label, versions)
                self.downloads = downloads
                self._on_release()
            pause = backoff(self.failures, _LONGEST_PAUSE_AFTER_FAILURE) if self.failures else _INTERVAL
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._is_outdated.wait()
