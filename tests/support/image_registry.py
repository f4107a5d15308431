"""A stand-in for a registry that holds team/private:1: `image_registry.py LAYER.tar PORT USER:PASSWORD`."""

import base64
import gzip
import hashlib
import json
import platform
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def contents(layer):
    """Return the body that the registry serves at each path, for an image with this one layer."""
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    settings = {"Env": ["PATH=/usr/bin", "SOURCE=registry"]}
    files = {"type": "layers", "diff_ids": [digest(layer)]}
    config = json.dumps({"architecture": architecture, "os": "linux", "config": settings, "rootfs": files}).encode()
    packed = gzip.compress(layer, 1, mtime=0)

    def entry(kind, data):
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": digest(data)}

    parts = {
        "config": entry("container.image.v1+json", config),
        "layers": [entry("image.rootfs.diff.tar.gzip", packed)],
    }
    manifest = json.dumps({"schemaVersion": 2, "mediaType": MANIFEST, **parts}).encode()
    paths = {f"manifests/{name}": manifest for name in ("1", digest(manifest))}
    paths |= {f"blobs/{digest(blob)}": blob for blob in (config, packed)}
    return {"/v2/": b"{}"} | {f"/v2/team/private/{path}": data for path, data in paths.items()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = 200, CONTENTS.get(self.path)
        if self.headers["Authorization"] != f"Basic {base64.b64encode(sys.argv[3].encode()).decode()}":
            status, body = 401, b'{"errors": [{"code": "UNAUTHORIZED", "message": "authentication required"}]}'
        elif body is None:
            status, body = 404, b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
        self.send_response(status)
        self.send_header("WWW-Authenticate", 'Basic realm="test"')
        self.send_header("Content-Type", MANIFEST if status == 200 else "application/json")
        self.send_header("Docker-Content-Digest", digest(body))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815 - the base class's naming

    def handle(self):
        """Drop a TLS handshake, which clients try before plain HTTP."""
        if self.rfile.peek(1)[:1] != b"\x16":
            super().handle()


if __name__ == "__main__":
    CONTENTS = contents(Path(sys.argv[1]).read_bytes())
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler)
    print("listening", flush=True)
    server.serve_forever()
