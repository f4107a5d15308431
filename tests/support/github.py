"""A stand-in for GitHub on loopback: its API, and the other host that keeps artifacts.

Each request to the API and each reply is checked against GitHub's OpenAPI description. `close` fails on any mismatch.
"""

import json
import re
import select
import socket
import threading
import time
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from support.github_history import History, seconds
from support.http_handler import StandInHandler
from support.openapi import operation

TOKEN = "stand-in-token"
SEARCH_CAP = 1000
_REPO = "/repos/{owner}/{repo}"


@dataclass
class Reply:
    """What a stand-in answers."""

    status: int = 200
    body: object = None
    """Bytes are sent as they are, and are not checked, which suits a proxy's page or a download."""
    headers: dict = field(default_factory=dict)
    cut: bool = False
    """The connection ends halfway through the body."""


def refusal(status, message, **headers):
    return Reply(status, {"message": message}, {name.replace("_", "-"): value for name, value in headers.items()})


@dataclass
class Request:
    """A request that a stand-in received."""

    path: str
    query: dict
    headers: dict
    method: str = "GET"
    data: bytes = b""
    connection: socket.socket | None = None
    time: float = field(default_factory=time.monotonic)

    @property
    def is_abandoned(self):
        """Whether the client has hung up. It sends nothing else while it waits for the reply."""
        watcher = select.poll()
        watcher.register(self.connection, select.POLLIN)
        return bool(watcher.poll(0))


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


def serve(answer, problems, port=0, tls=None, address="127.0.0.1"):
    """Start an HTTP server that replies with `answer(request)`. Exceptions are added to `problems`."""

    class Handler(StandInHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def respond(self, body):
            url = urlsplit(self.path)
            request = Request(url.path, dict(parse_qsl(url.query)), self.headers, self.command, body, self.connection)
            try:
                reply = answer(request)
            except Exception as error:
                problems.append(f"{self.path}: {error!r}")
                reply = refusal(400, "the stand-in broke")
            data = b"" if reply.body is None else reply.body
            data = data if isinstance(data, bytes) else json.dumps(data).encode()
            self.send_response_only(reply.status)
            for name, value in ({"Date": formatdate(usegmt=True), "Content-Length": len(data)} | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if reply.cut else data)
            self.close_connection = reply.cut

    server = _Server((address, port), Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


class GitHub(History):
    """Serves a `History` through the part of the Actions API that `stoker import` uses."""

    def __init__(self, name="acme/kernels", prefix=""):
        self.requests, self.downloads, self.problems = [], [], []
        self.former_name = None
        self.private = False
        self.limit, self.window = 5000, 3600
        self._used, self._reset = 0, 0
        self._prefix, self._faults = prefix, []
        self._servers = serve(self._api, self.problems), serve(self._storage, self.problems)
        api, self.storage = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        super().__init__(api + prefix, name)
        routes = {
            "/actions/runs": self._runs,
            "/actions/workflows/{workflow_id}/runs": self._runs,
            "/actions/runs/{run_id}/jobs": self._jobs,
            "/actions/runs/{run_id}/artifacts": self._artifacts,
            "/actions/artifacts/{artifact_id}/{archive_format}": self._download,
            "/check-runs/{check_run_id}/annotations": self._annotations,
        }
        self._routes = {operation(_REPO + template): route for template, route in routes.items()}

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()
        assert not self.problems, "\n".join(self.problems[:10])

    def fault(self, pattern, *replies):
        """Give these replies to the next requests whose path matches.

        A function is called with the request. If it returns None, the request is answered normally.
        """
        self._faults.append((pattern, iter(replies)))

    def asked(self, pattern=""):
        """Return the requests whose path matches."""
        return [request for request in self.requests if re.search(pattern, request.path)]

    def _injected_reply(self, request):
        for pattern, replies in self._faults:
            if re.search(pattern, request.path) and (reply := next(replies, None)):
                return reply(request) if callable(reply) else reply
        return None

    def _api(self, request):
        self.requests.append(request)
        if not request.path.startswith(f"{self._prefix}/repo"):
            return Reply(404, b"<html>Not Found</html>")
        # Links and redirects name a repository by its number.
        path = request.path.removeprefix(self._prefix).replace("/repositories/7/", f"/repos/{self.name}/")
        ((described, route),) = (pair for pair in self._routes.items() if pair[0].pattern.fullmatch(path))
        mismatches = described.request(path, request.query)
        mismatches += [
            f"{name} is missing" for name in ("User-Agent", "X-GitHub-Api-Version") if name not in request.headers
        ]
        if time.time() >= self._reset:
            self._used, self._reset = 0, int(time.time()) + self.window
        self._used += 1
        reply = self._injected_reply(request) or self._answer(
            request, route, **described.pattern.fullmatch(path).groupdict()
        )
        if not isinstance(reply.body, bytes):
            checked = {} if reply.status == 301 else reply.headers
            mismatches += described.reply(reply.status, checked, reply.body)
        self.problems += (f"{request.path}: {problem}" for problem in mismatches)
        limits = {"limit": self.limit, "remaining": max(self.limit - self._used, 0), "reset": self._reset}
        headers = {f"x-ratelimit-{name}": value for name, value in limits.items()} | reply.headers
        return Reply(reply.status, reply.body, headers, reply.cut)

    def _answer(self, request, route, owner, repo, **arguments):
        login = request.headers["Authorization"]
        if login not in (None, f"Bearer {TOKEN}"):
            return refusal(401, "Bad credentials")
        if self._used > self.limit:
            return refusal(403, "API rate limit exceeded")
        if f"{owner}/{repo}" == self.former_name:
            return refusal(301, "Moved Permanently", Location=self._link(request))
        if f"{owner}/{repo}".lower() != self.name.lower() or (self.private and not login):
            return refusal(404, "Not Found")
        return route(request, **arguments) or refusal(404, "Not Found")

    def _link(self, request, **query):
        path = re.sub(r"/repos/[^/]+/[^/]+/", "/repositories/7/", request.path.removeprefix(self._prefix))
        return f"{self.api}{path}?{urlencode(request.query | query)}"

    def _page(self, request, key, items, cap=None):
        size, page = min(int(request.query.get("per_page", 30)), 100), int(request.query.get("page", 1))
        shown = items[:cap][(page - 1) * size : page * size]
        more = page * size < len(items[:cap])
        links = {"Link": f'<{self._link(request, page=page + 1)}>; rel="next"'} if more else {}
        return Reply(200, {"total_count": len(items), key: shown} if key else shown, links)

    def _runs(self, request, workflow_id=""):
        runs = [run for run in self.runs if not workflow_id or run.body["path"].endswith(f"/{unquote(workflow_id)}")]
        if workflow_id and not runs:
            return None
        if created := request.query.get("created"):
            first, _, last = created.removeprefix(">=").partition("..")
            first, last = seconds(first), seconds(last) if last else float("inf")
            runs = [run for run in runs if first <= run.created <= last]
        if branch := request.query.get("branch"):
            runs = [run for run in runs if run.body["head_branch"] == branch]
        listed = [run.body for run in sorted(runs, key=lambda run: (run.created, run.id), reverse=True)]
        return self._page(request, "workflow_runs", listed, SEARCH_CAP if created or branch else None)

    def _run(self, run_id):
        return next((run for run in self.runs if run.id == int(run_id)), None)

    def _jobs(self, request, run_id):
        if not (run := self._run(run_id)):
            return None
        all_attempts = request.query.get("filter") == "all"
        return self._page(
            request, "jobs", [job for job in run.jobs if all_attempts or job["run_attempt"] == run.body["run_attempt"]]
        )

    def _artifacts(self, request, run_id):
        return (run := self._run(run_id)) and self._page(request, "artifacts", run.artifacts[::-1])

    def _annotations(self, request, check_run_id):
        found = [run.annotations[int(check_run_id)] for run in self.runs if int(check_run_id) in run.annotations]
        return found and self._page(request, None, found[0])

    def _download(self, request, artifact_id, archive_format):
        found = [artifact for run in self.runs for artifact in run.artifacts if artifact["id"] == int(artifact_id)]
        if "Authorization" not in request.headers:
            return refusal(401, "Requires authentication")
        if not found or archive_format != "zip":
            return None
        if found[0]["expired"]:
            return refusal(410, "Artifact has expired")
        return Reply(302, None, {"Location": f"{self.storage}/blobs/{artifact_id}?signature=signed"})

    def _storage(self, request):
        self.downloads.append(request)
        if TOKEN in str(request.headers):
            self.problems.append("the token was sent to the host of artifacts")
        number = int(request.path.rpartition("/")[2])
        return self._injected_reply(request) or next(
            Reply(200, run.contents[number]) for run in self.runs if number in run.contents
        )
