"""Handles equal requests once: the two clicks of a double click, or the updates of all who follow one log."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable

from starlette.responses import Response


class SharedResponses:
    """Gives equal requests the response to the first of them. Use it on one event loop only."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._responses: dict[Hashable, asyncio.Future[Response]] = {}

    async def respond(self, request: Hashable, handle: Callable[[], Awaitable[Response]]) -> Response:
        """Call `handle`, unless an equal `request` is being handled or was just handled.

        The handler continues even if the browser disconnects.
        """
        if request not in self._responses:
            self._responses[request] = asyncio.ensure_future(handle())
            self._responses[request].add_done_callback(lambda response: self._forget_later(request, response))
        return await asyncio.shield(self._responses[request])

    def _forget_later(self, request: Hashable, response: asyncio.Future[Response]) -> None:
        """Schedule forgetting a request. One that was refused has done nothing, so it may be retried at once."""
        succeeded = not response.cancelled() and not response.exception() and response.result().status_code < 400
        asyncio.get_running_loop().call_later(self._seconds if succeeded else 0, self._responses.pop, request)
