"""Real git servers on loopback, and a proxy in front of them that can be slow or stop responding."""

import base64
import json
import select
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from math import inf

from support.http_handler import StandInHandler

_CHUNK = 4096


@contextmanager
def _listening(handler):
    """Serve on a free loopback port, and yield the port."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler, bind_and_activate=False) as server:
        server.daemon_threads, server.request_queue_size = True, 128
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


class Network:
    """A TCP proxy to the port `target`. With no target, it accepts connections and never responds."""

    def __init__(self, target=None):
        self.target = target
        self.port = None
        self.silent_after = inf
        """How many bytes from the server are forwarded on each connection."""
        self.silent_connections = 0
        """How many of the next connections get no answer at all."""
        self.pause = 0
        """Seconds to wait after each chunk from the server."""
        self.connections = set()
        """The connections that the client still holds open."""

    def _forward(self, client):
        passed = 0
        if self.silent_connections:
            self.silent_connections -= 1
        elif self.target and self.silent_after:
            with socket.create_connection(("127.0.0.1", self.target)) as server:
                while passed < self.silent_after:
                    source = select.select([client, server], [], [])[0][0]
                    if not (data := source.recv(_CHUNK)):
                        return
                    (client if source is server else server).sendall(data)
                    if source is server:
                        passed += len(data)
                        time.sleep(self.pause)
        while client.recv(_CHUNK):
            pass

    @contextmanager
    def running(self):
        network = self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                network.connections.add(self.request)
                with suppress(OSError):
                    network._forward(self.request)
                network.connections.discard(self.request)

        with _listening(Handler) as self.port:
            yield self


def git_daemon(root):
    """Return a context manager that serves the repositories under `root` over git://, and yields the port."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            command = ["git", "daemon", "--inetd", "--export-all", "--log-destination=none", f"--base-path={root}"]
            subprocess.run(command, stdin=self.request, stdout=self.request)

    return _listening(Handler)


def git_http(root, login="", on_request=lambda: None):
    """Return a context manager that serves the repositories under `root` over HTTP, and yields the port.

    It uses git's own back end, and also serves LFS objects. `login` is the USER:PASSWORD that clients must send.
    """

    class Handler(StandInHandler):
        def answer(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in headers:
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def lfs(self, repository, rest, body):
            if rest != "objects/batch":
                return self.answer(200, [], next(root.glob(f"{repository}/.git/lfs/objects/*/*/{rest}")).read_bytes())
            base = f"http://{self.headers['Host']}/{repository}.git/info/lfs"
            wanted = json.loads(body)["objects"]
            objects = [entry | {"actions": {"download": {"href": f"{base}/{entry['oid']}"}}} for entry in wanted]
            kind = ("Content-Type", "application/vnd.git-lfs+json")
            return self.answer(200, [kind], json.dumps({"objects": objects}).encode())

        def respond(self, body):
            on_request()
            if login and self.headers["Authorization"] != f"Basic {base64.b64encode(login.encode()).decode()}":
                return self.answer(401, [("WWW-Authenticate", 'Basic realm="git"')])
            path, _, query = self.path.partition("?")
            repository, is_lfs, rest = path[1:].partition(".git/info/lfs/")
            if is_lfs:
                return self.lfs(repository, rest, body)
            env = {
                "GIT_PROJECT_ROOT": str(root),
                "GIT_HTTP_EXPORT_ALL": "1",
                "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "REQUEST_METHOD": self.command,
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
                "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            }
            output = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True).stdout
            head, _, content = output.partition(b"\r\n\r\n")
            headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
            return self.answer(int(headers.pop("Status", "200")[:3]), headers.items(), content)

    return _listening(Handler)
