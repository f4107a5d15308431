"""The base of the HTTP handlers of the stand-ins that take request bodies."""

import ssl
from contextlib import suppress
from http.server import BaseHTTPRequestHandler


class StandInHandler(BaseHTTPRequestHandler):
    """Passes each whole request to `respond`. Like a real server, it drops one whose client was killed halfway."""

    def respond(self, body):
        raise NotImplementedError

    def _read_chunks(self):
        while size := int(self.rfile.readline().strip() or "0", 16):
            yield self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()

    def do_GET(self):
        if self.headers["Transfer-Encoding"] == "chunked":
            self.respond(b"".join(self._read_chunks()))
            return
        length = int(self.headers["Content-Length"] or 0)
        body = self.rfile.read(length)
        if len(body) == length:
            self.respond(body)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET  # noqa: N815

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def log_message(self, *_):
        pass
