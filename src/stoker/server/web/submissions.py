"""Acts once on a form that arrives several times, as after a double click, and gives each copy the same answer."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable

from starlette.responses import Response

_REMEMBERED_SECONDS = 10


class Submissions:
    def __init__(self) -> None:
        self._answers: dict[Hashable, asyncio.Future[Response]] = {}

    async def answer(self, form: Hashable, act: Callable[[], Awaitable[Response]]) -> Response:
        """`form` holds all that makes two submissions the same. The action goes on even if its browser hangs up."""
        if form not in self._answers:
            self._answers[form] = asyncio.ensure_future(act())
            self._answers[form].add_done_callback(lambda answer: self._forget_later(form, answer))
        return await asyncio.shield(self._answers[form])

    def _forget_later(self, form: Hashable, answer: asyncio.Future[Response]) -> None:
        """One that was refused has done nothing, and may be tried again at once."""
        has_acted = not answer.cancelled() and not answer.exception() and answer.result().status_code < 400
        asyncio.get_running_loop().call_later(_REMEMBERED_SECONDS if has_acted else 0, self._answers.pop, form)
