"""A stand-in for a chat service's incoming webhook."""

import json
import threading
from http.server import ThreadingHTTPServer

from support.http_handler import StandInHandler


class _Handler(StandInHandler):
    def respond(self, body):
        status = self.server.refusals.pop(0) if self.server.refusals else 200
        if status == 200:
            self.server.alerts.append(json.loads(body))
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()


def receiver():
    """Keeps the `alerts` that it accepts. It first answers with each status in `refusals`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.alerts, server.refusals = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/services/a-secret-path"
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        yield server
        server.shutdown()
