"""Restarts a background task that fails. No such task holds state that only a restart of the service would repair."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from stoker.store.store import is_corruption_error

_LONGEST_PAUSE = 600

log = logging.getLogger(__name__)


async def restart_on_failure(name: str, task: Callable[[], Awaitable[None]]) -> None:
    """Run `task`, and start it again after a growing pause whenever it raises.

    The cause would probably outlast a restart of the service, so a failure must not stop the service.
    """
    pause = 1
    while True:
        started_at = time.monotonic()
        try:
            return await task()
        except Exception as error:
            if is_corruption_error(error):  # a damaged store affects every part, and the operator has to act
                raise
            pause = 1 if time.monotonic() - started_at > _LONGEST_PAUSE else min(4 * pause, _LONGEST_PAUSE)
            log.exception("%s failed, and starts again in %d s", name, pause)
        await asyncio.sleep(pause)
