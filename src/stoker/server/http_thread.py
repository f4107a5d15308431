"""HTTP, on an event loop of its own, so that it is answered whatever holds up the engine."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from typing import Any

import uvicorn
from starlette.types import ASGIApp

_LAST_REQUESTS = 2


def _log_fault(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Neither a peer that hangs up nor too many open connections are a fault. Asyncio takes the next one later."""
    if "socket" not in context and not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)


class HttpThread:
    """Starts at once. Outside the main thread, uvicorn leaves the signals alone."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_graceful_shutdown=_LAST_REQUESTS,
        )
        self._server = uvicorn.Server(config)
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()
        threading.Thread(target=self._serve, args=(listener,), name="http", daemon=True).start()

    def _serve(self, listener: socket.socket) -> None:
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(_log_fault)
        try:
            loop.run_until_complete(self._server.serve([listener]))
        except Exception as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    def stop(self) -> None:
        """Requests that are under way get a moment to finish."""
        self._server.should_exit = True

    async def wait(self) -> None:
        """Returns once it has stopped, and raises what made it fail."""
        await asyncio.wrap_future(self._ended)
