"""Takes a browser to GitHub with the manifest, and receives the code with which GitHub sends it back.

A browser on this machine, or behind a tunnel, reaches a listener on loopback. Any other opens the same form as a
`data:` address, and its user pastes the address at which it ends up, although that page cannot load there.
"""

import base64
import hmac
import html
import os
import queue
import re
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

import msgspec
from msgspec.structs import replace

from stoker.errors import MachineError, StokerError
from stoker.github.registration.manifest import Manifest

_FLOW_SECONDS = 3600
"""GitHub allows this long for the whole flow."""
_RETURN_PATH = "/created"


def _page(body: str) -> bytes:
    head = '<!doctype html><meta charset="utf-8"><title>Stoker</title>'
    return f'{head}<body style="font:16px sans-serif;margin:3em">{body}'.encode()


class BrowserHandshake:
    """One pass through the flow, in a `with` block. Only what carries its random `state` is believed."""

    def __init__(self, manifest: Manifest, form_address: str, port: int) -> None:
        self._state = secrets.token_urlsafe(24)
        self._returns: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._deadline = time.monotonic() + _FLOW_SECONDS
        try:
            self._server = ThreadingHTTPServer(("127.0.0.1", port), _handler_class(self._answer))
        except OSError as error:
            raise MachineError(f"cannot listen on port {port}: {error.strerror}", "give another with --port") from None
        self.port = self._server.server_port
        origin = f"http://127.0.0.1:{self.port}"
        self.local_address = f"{origin}/?state={self._state}"
        encoded = msgspec.json.encode(replace(manifest, redirect_url=origin + _RETURN_PATH)).decode()
        self._form = _page(
            f'<form method="post" action="{html.escape(form_address)}?state={self._state}">'
            f'<input type="hidden" name="manifest" value="{html.escape(encoded)}">'
            "<p>GitHub will ask you to confirm the App's name.</p><button>Continue to GitHub</button></form>"
        )
        self.portable_address = f"data:text/html;base64,{base64.b64encode(self._form).decode()}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        threading.Thread(target=self._read_pasted_lines, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _read_pasted_lines(self) -> None:
        """Read standard input without a buffer, whose lock this thread would still hold when the program exits."""
        with suppress(OSError), open(os.dup(0), "rb", buffering=0) as lines:
            for line in lines:
                if text := line.decode(errors="replace").strip():
                    self._returns.put(text)

    def _checked_query(self, address: str) -> dict[str, str]:
        query = dict(parse_qsl(address.partition("?")[2].partition("#")[0]))
        if not hmac.compare_digest(query.get("state", "").encode(), self._state.encode()):
            hint = f"use the whole address that GitHub sent you to, which starts with http://127.0.0.1:{self.port}"
            raise StokerError("that address does not carry this command's state", hint)
        return query

    def _answer(self, address: str) -> tuple[int, bytes]:
        try:
            self._checked_query(address)
        except StokerError:
            return 403, _page("This address is not from the command that is running now. Use the one that it printed.")
        if urlsplit(address).path != _RETURN_PATH:
            return 200, self._form
        self._returns.put(address)
        return 200, _page("Stoker has GitHub's answer. Go back to the terminal for the next step.")

    def _code_in(self, address: str) -> str:
        code = self._checked_query(address).get("code", "")
        if not re.fullmatch(r"[\w-]+", code, re.ASCII):
            raise StokerError("that address holds no code from GitHub", "create the App in the browser first")
        return code

    def next_code(self, on_mistake: Callable[[StokerError], None]) -> str:
        """Wait for the browser's return, or for a pasted address that holds a code."""
        while True:
            try:
                return self._code_in(self._returns.get(timeout=max(0, self._deadline - time.monotonic())))
            except StokerError as mistake:
                on_mistake(mistake)
            except queue.Empty:
                raise StokerError("GitHub's limit of one hour has passed", "run the command again") from None


def _handler_class(answer: Callable[[str], tuple[int, bytes]]) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            status, page = answer(self.path)
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "text/html; charset=utf-8")
                self.send_header("Cache-Control", "no-store")
                self.end_headers()
                self.wfile.write(page)

        def log_message(self, format: str, *args: Any) -> None:
            """Print nothing, since the address holds the code."""

    return Handler
