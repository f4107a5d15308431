"""Acts once on a form that arrives several times, as after a double click, and gives each copy the same response."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable

from starlette.responses import Response

_REMEMBERED_SECONDS = 10


class FormDeduplicator:
    """Remembers the response to each recent submission."""

    def __init__(self) -> None:
        self._responses: dict[Hashable, asyncio.Future[Response]] = {}

    async def handle_once(self, submission: Hashable, act: Callable[[], Awaitable[Response]]) -> Response:
        """Call `act`, unless an equal `submission` was just handled.

        The action continues even if the browser disconnects.
        """
        if submission not in self._responses:
            self._responses[submission] = asyncio.ensure_future(act())
            self._responses[submission].add_done_callback(lambda response: self._forget_later(submission, response))
        return await asyncio.shield(self._responses[submission])

    def _forget_later(self, submission: Hashable, response: asyncio.Future[Response]) -> None:
        """Schedule forgetting a submission. One that was refused has done nothing, so it may be retried at once."""
        has_acted = not response.cancelled() and not response.exception() and response.result().status_code < 400
        asyncio.get_running_loop().call_later(_REMEMBERED_SECONDS if has_acted else 0, self._responses.pop, submission)
