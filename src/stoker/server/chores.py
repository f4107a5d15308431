"""Keeps the service's side jobs going. None of them holds state that only a restart would mend."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from stoker.store.store import is_damage

_LONGEST_PAUSE = 600

log = logging.getLogger(__name__)


async def keep_going(what: str, chore: Callable[[], Awaitable[None]]) -> None:
    """What made it fail is likely still there after a restart, so it must not take the service with it."""
    pause = 1
    while True:
        began = time.monotonic()
        try:
            return await chore()
        except Exception as error:
            if is_damage(error):  # every part would meet it in the end, and the operator has to act
                raise
            pause = 1 if time.monotonic() - began > _LONGEST_PAUSE else min(4 * pause, _LONGEST_PAUSE)
            log.exception("%s failed, and starts again in %d s", what, pause)
        await asyncio.sleep(pause)
