"""A stand-in for ghcr.io inside an engine's namespaces. It takes any login, records it, and holds no image."""

import base64
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOST = "ghcr.io"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if login := self.headers.get("Authorization", "").removeprefix("Basic "):
            with open(sys.argv[1], "a") as log:
                print(base64.b64decode(login).decode(), self.path, file=log)
            self.send_response(200 if self.path == "/v2/" else 404)
        else:
            self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="test"')
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET  # noqa: N815


@contextmanager
def registry(box):
    """Run the stand-in, and yield a function that lists the logins that it received.

    It needs no certificate, because Docker speaks plain HTTP to a name that resolves to loopback.
    """
    from support.box import until

    hosts, log = box.write("hosts", f"127.0.0.1 localhost {HOST}\n", box.top), box.write("logins", "", box.top)
    engine = box.engine
    engine.inside("mount", "--bind", hosts, "/etc/hosts")
    with subprocess.Popen([*engine.launcher, sys.executable, __file__, log], stderr=subprocess.DEVNULL) as server:
        try:
            probe = ["login", "-u", "probe", "--password-stdin"]
            if engine.name == "podman":
                probe.append("--tls-verify=false")
            until(lambda: not engine.inside(engine.name, *probe, HOST, input="x", check=False).returncode, HOST)
            engine("logout", HOST)
            log.write_text("")
            yield lambda: list(dict.fromkeys(line.split()[0] for line in log.read_text().splitlines()))
        finally:
            server.kill()
            engine.inside("umount", "/etc/hosts")


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", 80), Handler).serve_forever()
