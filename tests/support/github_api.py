"""A stand-in for the part of GitHub's API that the service and its jobs use, and for its git host.

It checks signatures, tokens and permissions as GitHub does. Each request and each reply is checked against GitHub's
OpenAPI description, and `close` fails on any mismatch.
"""

import base64
import hashlib
import itertools
import json
import math
import re
import subprocess
import threading
import time
from dataclasses import dataclass
from functools import cache
from urllib.parse import parse_qsl, unquote, urlencode

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from support.github import TOKEN, Reply, refusal, serve
from support.github_history import stamp
from support.openapi import operation

APP, INSTALLATION, REPOSITORY, SLUG = 4242, 77, 7, "lab-stoker"
BOT = f"{SLUG}[bot]"
GRANTED = {"checks": "write", "contents": "read", "issues": "write", "metadata": "read", "pull_requests": "write"}
APP_WEBHOOK_SECRET = "9f0c7e51b2a4d6380a1c"
_MANIFEST_KEYS = {
    *"name url hook_attributes redirect_url callback_urls setup_url description public".split(),
    "default_events",
    "default_permissions",
}
_LEVELS = [None, "read", "write"]
_REPO = "/repos/{owner}/{repo}"
_ROUTES = {}


@cache
def private_key():
    return rsa.generate_private_key(65537, 2048)


def key_text():
    """Return the App's private key in the format in which GitHub gives it."""
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    return private_key().private_bytes(*form)


@dataclass
class Token:
    """A token that the stand-in accepts."""

    permissions: dict
    login: str = BOT
    is_revoked: bool = False
    expires_at: float = math.inf
    opens_other_repositories: bool = False

    @property
    def is_valid(self):
        return not self.is_revoked and time.time() < self.expires_at

    def allows(self, need):
        name, level = need.split(":")
        return _LEVELS.index(self.permissions.get(name)) >= _LEVELS.index(level)


def route(method, template, *needs):
    """Register a handler. `needs` is "app" for the App's signature, or the permissions of which a token needs one."""

    def register(function):
        _ROUTES[method, template.replace("~", _REPO)] = function, needs
        return function

    return register


class Api:
    """Serves the API and the git data of one repository, and the git data of the box's other remotes."""

    def __init__(self, box, name, tls=None):
        """With `tls`, it is github.com, on the port 443 of a network namespace; otherwise an Enterprise Server."""
        self.box, self.name, self.owner = box, name, name.partition("/")[0]
        self.requests, self.problems, self._faults = [], [], []
        self.check_runs, self.annotations, self.statuses, self.deliveries = [], {}, [], []
        self.pulls, self.issue_events, self.activity = {}, [], []
        self.roles = {self.owner: "admin", "colleague": "write", "stranger": "read"}
        self.granted = dict(GRANTED)
        """None while the App is not installed."""
        everything = dict.fromkeys(("contents", "issues", "metadata", "pull_requests", "statuses"), "write")
        self.tokens = {TOKEN: Token(everything, self.owner)}
        self.token_lifetime = 3600
        self.manifests = {}
        """The organisation and the manifest of each new App, by the code that has not been exchanged yet."""
        self.is_down, self.page_size, self.clock = False, 100, time.time
        self.ids, self.lock = itertools.count(1001), threading.RLock()
        self._server = serve(self._answer, self.problems, 443 if tls else 0, tls)
        self.host = "https://github.com" if tls else f"http://127.0.0.1:{self._server.server_port}"
        self.api = "https://api.github.com" if tls else f"{self.host}/api/v3"

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        assert not self.problems, "\n".join(self.problems[:10])

    def fault(self, pattern, *replies):
        """Give these replies to the next requests whose "METHOD path" matches.

        A function is called with another, which handles the request normally.
        """
        self._faults.append((pattern, iter(replies)))

    def table(self, login="app"):
        """Return the service's [github] table. `login` is "app", None, or "token", which is read from LAB_TOKEN."""
        key = self.box.write("app.pem", key_text(), self.box.top)
        keys = {"app": f'app_id = {APP}\nprivate_key_file = "{key}"', "token": 'token_env = "LAB_TOKEN"', None: ""}
        api = "" if self.api == "https://api.github.com" else f'api = "{self.api}"'
        return f"[github]\n{api}\n{keys[login]}\n"

    def has_repository(self, name):
        return name.lower() == self.name.lower()

    def asked(self, pattern=""):
        """Return the requests whose "METHOD path" matches."""
        return [request for request in self.requests if re.search(pattern, f"{request.method} {request.path}")]

    def _answer(self, request):
        if found := re.fullmatch(r"/([^/]+/[^/]+?)(?:\.git)?(/info/refs|/git-upload-pack)", request.path):
            return self._git(request, *found.groups())
        if found := re.fullmatch(r"(?:/organizations/([^/]+))?/settings/apps/new", request.path):
            return self._register_app(request, found[1])
        if request.path == "/favicon.ico":
            return Reply(404, b"")
        request.path = request.path.removeprefix("/api/v3")
        request.body = json.loads(request.data) if request.data else None
        self.requests.append(request)
        if self.is_down:
            return Reply(503, b"<html>No server is currently available</html>")
        operations = (operation(template, method) for method, template in _ROUTES if method == request.method)
        (described,) = (candidate for candidate in operations if candidate.pattern.fullmatch(request.path))
        mismatches = described.request(request.path, request.query) + described.body(request.body)
        if "User-Agent" not in request.headers:
            mismatches.append("User-Agent is missing")
        reply = self._with_faults(request, lambda: self._handle_normally(request, described))
        if not isinstance(reply.body, bytes):
            mismatches += described.reply(reply.status, reply.headers, reply.body)
        self.problems += (f"{request.method} {request.path}: {problem}" for problem in mismatches)
        request.status = reply.status
        return reply

    def _with_faults(self, request, handle_normally):
        injected = (
            next(replies, None)
            for pattern, replies in self._faults
            if re.search(pattern, f"{request.method} {request.path}")
        )
        reply = next(filter(None, injected), None) or handle_normally()
        return reply(handle_normally) if callable(reply) else reply

    def _handle_normally(self, request, described):
        function, needs = _ROUTES[request.method, described.template]
        arguments = {key: unquote(text) for key, text in described.pattern.fullmatch(request.path).groupdict().items()}
        text = (request.headers["Authorization"] or "").partition(" ")[2]
        request.token = token = self.tokens.get(text)
        if needs == ("app",):
            if not self._is_signed(text):
                return refusal(401, "A JSON web token could not be decoded")
        elif (needs or text) and not (token and token.is_valid):
            return refusal(401, "Bad credentials")
        elif needs and not any(map(token.allows, needs)):
            return refusal(403, "Resource not accessible by integration")
        if "repo" in arguments and not self.has_repository(f"{arguments.pop('owner')}/{arguments.pop('repo')}"):
            return refusal(404, "Not Found")
        if arguments.pop("org", self.owner).lower() != self.owner.lower():
            return refusal(404, "Not Found")
        with self.lock:
            reply = function(self, request, **arguments) or refusal(404, "Not Found")
            if reply.status in (200, 201):
                reply.body = described.filled(reply.status, reply.body)
        if request.method == "GET" and reply.status == 200:
            reply.headers["ETag"] = f'"{hashlib.sha1(json.dumps(reply.body).encode()).hexdigest()}"'
            if request.headers["If-None-Match"] == reply.headers["ETag"]:
                return Reply(304)
        return reply

    def _is_signed(self, text):
        try:
            claims = jwt.decode(text, private_key().public_key(), ["RS256"], {"verify_exp": False, "verify_iat": False})
        except jwt.InvalidTokenError:
            return False
        return claims["iss"] == str(APP) and claims["iat"] <= self.clock() < claims["exp"] <= self.clock() + 600

    def _git(self, request, name, path):
        """Answer a request of git's HTTP protocol. Every repository is private."""
        login = base64.b64decode((request.headers["Authorization"] or "").partition(" ")[2]).decode()
        token = self.tokens.get(login.partition(":")[2])
        if not token or not token.is_valid or not token.allows("contents:read"):
            return Reply(401, b"", {"WWW-Authenticate": 'Basic realm="GitHub"'})
        is_own = name.lower() == self.name.lower()
        if not is_own and not token.opens_other_repositories:
            return Reply(404, b"Repository not found.")
        folder = self.box.repo if is_own else self.box.top / "remotes" / name
        variables = {"GIT_PROJECT_ROOT": str(folder), "GIT_HTTP_EXPORT_ALL": "1", "PATH_INFO": path}
        variables |= {"REQUEST_METHOD": request.method, "QUERY_STRING": urlencode(request.query)}
        for name in ("Content-Type", "Content-Encoding", "Git-Protocol"):
            prefix = "" if name == "Content-Type" else "HTTP_"
            variable = prefix + name.upper().replace("-", "_")
            variables[variable] = request.headers[name] or ""
        output = subprocess.check_output(["git", "http-backend"], input=request.data, env=self.box.env | variables)
        head, _, body = output.partition(b"\r\n\r\n")
        return Reply(200, body, dict(line.split(": ", 1) for line in head.decode().splitlines()))

    def _page(self, request, items, key=None):
        size, page = min(int(request.query.get("per_page", 30)), self.page_size), int(request.query.get("page", 1))
        shown, later = items[(page - 1) * size : page * size], urlencode(request.query | {"page": page + 1})
        links = {"Link": f'<{self.api}{request.path}?{later}>; rel="next"'} if page * size < len(items) else {}
        return Reply(200, {"total_count": len(items), key: shown} if key else shown, links)

    def _register_app(self, request, organisation):
        """Take a browser's form with a manifest, as if its user had confirmed at once, and send the browser back."""
        manifest = json.loads(dict(parse_qsl(request.data.decode()))["manifest"])
        assert request.method == "POST" and manifest["url"] and manifest.keys() <= _MANIFEST_KEYS
        assert (
            "url" in manifest.get("hook_attributes", ()) or not {"hook_attributes", "default_events"} & manifest.keys()
        )
        code = hashlib.sha1(b"%d" % next(self.ids)).hexdigest()
        self.manifests[code] = organisation, manifest
        return Reply(302, None, {"Location": f"{manifest['redirect_url']}?{urlencode({'code': code} | request.query)}"})

    @route("POST", "/app-manifests/{code}/conversions")
    def _convert_manifest(self, request, code):
        if code not in self.manifests:
            return None
        self.app_owner, manifest = self.manifests.pop(code)
        self.granted, events = manifest["default_permissions"], manifest.get("default_events", [])
        about = {"id": APP, "slug": SLUG, "name": manifest["name"], "html_url": f"{self.host}/github-apps/{SLUG}"}
        secrets = {"pem": key_text().decode(), "webhook_secret": APP_WEBHOOK_SECRET if events else None}
        client = {"client_id": "Iv1.0", "client_secret": "unused"}
        return Reply(201, about | secrets | client | {"permissions": self.granted, "events": events})

    @route("GET", "~/installation", "app")
    @route("GET", "/orgs/{org}/installation", "app")
    def _installation(self, request):
        about = {"id": INSTALLATION, "app_id": APP, "app_slug": SLUG, "permissions": self.granted}
        return self.granted and Reply(200, about)

    @route("POST", "/app/installations/{installation_id}/access_tokens", "app")
    def _create_token(self, request, installation_id):
        if not self.granted or int(installation_id) != INSTALLATION:
            return None
        scope = request.body or {}
        permissions = scope.get("permissions") or self.granted
        if scope and not all(name.startswith("organization_") for name in permissions):
            (name,) = scope["repositories"]
            assert self.has_repository(f"{self.owner}/{name}")
        if not all(Token(self.granted).allows(f"{name}:{level}") for name, level in permissions.items()):
            return Reply(422, b'{"message": "The permissions requested are not granted to this installation."}')
        text = f"ghs_{hashlib.sha1(b'%d' % next(self.ids)).hexdigest()}"
        expires_at = math.ceil(time.time()) + self.token_lifetime
        self.tokens[text] = Token(permissions, expires_at=expires_at)
        return Reply(201, {"token": text, "expires_at": stamp(expires_at), "permissions": permissions})

    @route("DELETE", "/installation/token", "metadata:read")
    def _revoke(self, request):
        request.token.is_revoked = True
        return Reply(204)

    @route("GET", "~/collaborators/{username}/permission", "metadata:read")
    def _role(self, request, username):
        return (role := self.roles.get(username)) and Reply(200, {"permission": role, "role_name": role})

    def _apply_update(self, check, body, status):
        """Apply an update to a check run. Its annotations are added to the existing ones."""
        output = dict(body.get("output", {}))
        added = output.pop("annotations", [])
        for annotation in added:
            if "start_column" in annotation and annotation["start_line"] != annotation["end_line"]:
                return refusal(422, "Validation Failed")
        if any(len(output.get(key, "").encode()) > 65_535 for key in ("summary", "text")):
            return refusal(422, "Validation Failed")
        assert ("conclusion" in body) == (body.get("status") == "completed") >= ("completed_at" in body)
        assert check["status"] != "completed" or body["status"] == "completed", "a check run does not begin again"
        self.annotations.setdefault(check["id"], []).extend(added)
        output = check["output"] | output | {"annotations_count": len(self.annotations[check["id"]])}
        check |= body | {"output": output}
        return Reply(status, self._described(check))

    def _described(self, check):
        return {key: value for key, value in check.items() if key != "actions"}

    @route("POST", "~/check-runs", "checks:write")
    def _create_check(self, request):
        check = {"id": next(self.ids), "status": "queued", "conclusion": None, "output": {}}
        if (reply := self._apply_update(check, request.body, 201)).status == 201:
            self.check_runs.append(check)
            self.check_created(check)
        return reply

    def _check(self, number):
        return next((check for check in self.check_runs if check["id"] == int(number)), None)

    @route("PATCH", "~/check-runs/{check_run_id}", "checks:write")
    def _update_check(self, request, check_run_id):
        return (check := self._check(check_run_id)) and self._apply_update(check, request.body, 200)

    @route("GET", "~/check-runs/{check_run_id}", "checks:read")
    def _get_check(self, request, check_run_id):
        return (check := self._check(check_run_id)) and Reply(200, self._described(check))

    @route("GET", "~/commits/{ref}/check-runs", "checks:read")
    def _list_checks(self, request, ref):
        found = [
            check
            for check in self.check_runs
            if (check["head_sha"], check["name"]) == (ref, request.query["check_name"])
        ]
        found = found[::-1] if request.query.get("filter") == "all" else found[-1:]
        return self._page(request, list(map(self._described, found)), "check_runs")

    @route("POST", "~/statuses/{sha}", "statuses:write")
    def _create_status(self, request, sha):
        description, context = request.body["description"], request.body["context"]
        if len(description) > 140 or len(context) > 255 or max(description + context) > "\uffff":
            return refusal(422, "Validation Failed")
        self.statuses.append((sha, request.body | {"id": next(self.ids)}))
        return Reply(201, self.statuses[-1][1])

    @route("GET", "~/commits/{ref}/statuses", "statuses:read")
    def _list_statuses(self, request, ref):
        return self._page(request, [status for sha, status in self.statuses[::-1] if sha == ref])

    @route("GET", "~/pulls", "pull_requests:read")
    def _list_pulls(self, request):
        assert (request.query["sort"], request.query["direction"]) == ("updated", "desc")
        found = (pull for pull in self.pulls.values() if pull["state"] == request.query.get("state", "open"))
        brief = [{key: value for key, value in pull.items() if key != "merged"} for pull in found]
        return self._page(request, sorted(brief, key=lambda pull: pull["updated_at"], reverse=True))

    @route("GET", "~/pulls/{pull_number}", "pull_requests:read")
    def _get_pull(self, request, pull_number):
        return (pull := self.pulls.get(int(pull_number))) and Reply(200, pull)

    @route("GET", "~/issues/events", "issues:read", "pull_requests:read")
    def _list_issue_events(self, request):
        return self._page(request, self.issue_events[::-1])

    @route("GET", "~/activity", "contents:read")
    def _list_activity(self, request):
        refs = request.query["ref"], f"refs/heads/{request.query['ref']}"
        return self._page(request, [entry for entry in self.activity[::-1] if entry["ref"] in refs])

    @route("DELETE", "~/issues/{issue_number}/labels/{name}", "pull_requests:write")
    def _remove_label(self, request, issue_number, name):
        if name not in self.labels(number := int(issue_number)):
            return refusal(404, "Label does not exist")
        self.label_removed(number, name, request.token.login)
        return Reply(200, self.pulls[number]["labels"])

    @route("GET", "/app/hook/deliveries", "app")
    def _list_deliveries(self, request):
        """The description names the link to the next page under `cursor`, and not among the reply's headers."""
        start, listed = int(request.query.get("cursor", 0)), [about for about, _ in self.deliveries[::-1]]
        end = start + min(int(request.query.get("per_page", 30)), self.page_size)
        later = urlencode(request.query | {"cursor": end})
        links = {"link": f'<{self.api}{request.path}?{later}>; rel="next"'} if end < len(listed) else {}
        return Reply(200, listed[start:end], links)

    @route("GET", "/app/hook/deliveries/{delivery_id}", "app")
    def _get_delivery(self, request, delivery_id):
        ((about, body),) = (delivery for delivery in self.deliveries if delivery[0]["id"] == int(delivery_id))
        return Reply(200, about | {"request": {"payload": body}})

    def labels(self, number):
        return [label["name"] for label in self.pulls[number]["labels"]]

    def checks(self, sha):
        """Return the commit's check runs by name. Of those with one name, GitHub shows the newest."""
        return {check["name"]: check for check in self.check_runs if check["head_sha"] == sha}

    def results(self, sha):
        """Return the state that GitHub shows for each of the commit's checks and statuses."""
        checks = {name: check["conclusion"] or check["status"] for name, check in self.checks(sha).items()}
        return checks | {status["context"]: status["state"] for commit, status in self.statuses if commit == sha}
