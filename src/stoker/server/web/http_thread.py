"""Serves HTTP on its own thread and event loop, so that requests are answered even while the engine is blocked."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

_SHUTDOWN_GRACE_SECONDS = 2


def _handle_loop_exception(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log an error, unless a peer disconnected or too many connections are open. Asyncio retries accepting later."""
    if "socket" not in context and not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)


class _Connection(H11Protocol):
    """Gives all the requests of one connection the same dictionary, as `request.state.connection`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.app_state = {"connection": {}}
        super().connection_made(transport)


class HttpThread:
    """Runs uvicorn, starting at once. Outside the main thread, uvicorn leaves the signals alone."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            http=_Connection,
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()
        threading.Thread(target=self._serve, args=(listener,), name="http", daemon=True).start()

    def _serve(self, listener: socket.socket) -> None:
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(_handle_loop_exception)
        try:
            loop.run_until_complete(self._server.serve([listener]))
        except Exception as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    def stop(self) -> None:
        """Ask the server to stop. Requests in progress get a short time to finish."""
        self._server.should_exit = True

    async def wait(self) -> None:
        """Wait until the server has stopped, and raise the error that stopped it, if any."""
        await asyncio.wrap_future(self._ended)
