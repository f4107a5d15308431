"""Serves HTTP on its own thread and event loop, so that requests are answered even while the engine is blocked."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

_SHUTDOWN_GRACE_SECONDS = 2
_LAST_REQUEST_SECONDS = 0.5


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
    """Runs uvicorn. Outside the main thread, uvicorn leaves the signals alone."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        self._app = app
        self._listener = listener
        self._is_leaving = False
        config = uvicorn.Config(
            self._handle,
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
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_handle_loop_exception)
        self._thread = threading.Thread(target=self._serve, name="http", daemon=True)

    def start(self) -> None:
        """Accept connections from now on, unless that is already so."""
        if self._thread.ident is None:
            self._thread.start()

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_message(message: Message) -> None:
            if self._is_leaving and message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await send(message)

        await self._app(scope, receive, send_message)

    def _serve(self) -> None:
        try:
            self._loop.run_until_complete(self._server.serve([self._listener]))
        except Exception as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    async def hand_over(self) -> None:
        """Leave new connections to the listener's next owner, and let those that are open make a last request.

        `stop` closes a connection whose request is still on its way, and GitHub does not send a webhook again.
        """
        self._is_leaving = True
        self._loop.call_soon_threadsafe(self._loop.remove_reader, self._listener.fileno())
        await asyncio.sleep(_LAST_REQUEST_SECONDS)

    def stop(self) -> None:
        """Ask the server to stop. Requests in progress get a short time to finish."""
        self._server.should_exit = True

    async def wait(self) -> None:
        """Wait until the server has stopped, and raise the error that stopped it, if any."""
        await asyncio.wrap_future(self._ended)
