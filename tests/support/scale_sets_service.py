"""The side of the stand-in for GitHub that a scale set's listener talks to.

It has no OpenAPI description, so it refuses by itself a request with a wrong version, token, query or body.
"""

import codecs
import json
import re
import time
import uuid

import jwt
from support.github import Reply, refusal
from support.scale_sets_broker import runner_config
from support.scale_sets_scheduler import Runner

API_VERSION = "6.0-preview"
_SETS = "/service/tenant/_apis/runtime/runnerscalesets"
_RUNNERS = "/service/tenant/_apis/distributedtask/pools/0/agents"
_SET = rf"{_SETS}/(?P<set_id>\d+)"
_QUEUE = r"/queue/(?P<set_id>\d+)/messages"
_BATCH_SIZE = 50
_ROUTES = []


class _RefusedError(Exception):
    def __init__(self, status, name, message):
        self.reply = _reply({"typeName": f"GitHub.Actions.Runtime.WebApi.{name}, WebApi", "message": message}, status)


def _reply(body, status=200):
    return Reply(status, codecs.BOM_UTF8 + json.dumps(body).encode(), {"Content-Type": "application/json"})


def _listing(items):
    return _reply({"count": len(items), "value": items})


def _require(condition, what):
    if not condition:
        raise _RefusedError(400, "InvalidRequestException", f"The request needs {what}.")


def _route(method, pattern, token="admin", query=()):
    """Register a handler. `token` is "admin" or "queue", and `query` has the keys that may come besides the version."""

    def register(function):
        _ROUTES.append((method, re.compile(pattern), token, {"api-version", *query}, function))
        return function

    return register


def _fields(request, required, optional=()):
    """Return the fields of a request's body. `required` has the type of each that must be there."""
    body = request.body
    _require(isinstance(body, dict) and body.keys() <= {*required, *optional}, f"only {[*required, *optional]}")
    for name, kind in required.items():
        _require(isinstance(body.get(name), kind) and body[name], name)
    return body


def answer(github, request):
    if github.is_down:
        return Reply(503, b"<html>No server is currently available</html>")
    try:
        _require("User-Agent" in request.headers, "a User-Agent")
        _require(not request.data or request.headers["Content-Type"] == "application/json", "JSON")
        request.body = json.loads(request.data) if request.data else None
        return (
            _log_in(github, request) if request.path == "/actions/runner-registration" else _dispatch(github, request)
        )
    except _RefusedError as error:
        return error.reply


def _log_in(github, request):
    scheme, _, token = (request.headers["Authorization"] or "").partition(" ")
    if request.method != "POST" or scheme != "RemoteAuth" or token not in github.registration_tokens:
        return refusal(401, "Bad credentials")
    body, target = _fields(request, {"url": str, "runner_event": str}), github.registration_tokens[token]
    _require(body["runner_event"] == "register", "the event 'register'")
    if body["url"].lower().split("/", 3)[-1] != target:
        return refusal(404, "Not Found")
    expires_at = int(time.time() + github.admin_token_lifetime)
    token = jwt.encode({"exp": expires_at, "jti": uuid.uuid4().hex}, "the stand-in's own key for signing")
    github.admin_tokens[token] = target, expires_at
    return _reply({"url": f"{github.host}/service/tenant/", "token_schema": "OAuthAccessToken", "token": token})


def _dispatch(github, request):
    for method, pattern, token_kind, query, function in _ROUTES:
        if method == request.method and (found := pattern.fullmatch(request.path)):
            _require(request.query.get("api-version") == API_VERSION, f"the api-version {API_VERSION}")
            _require(request.query.keys() <= query, f"only {sorted(query)} in its query")
            with github.changing():
                return function(github, request, **_authorise(github, request, token_kind, found.groupdict()))
    raise _RefusedError(400, "InvalidRequestException", "There is no such call.")


def _authorise(github, request, token_kind, arguments):
    """Check the token. Return the handler's arguments, with the scale set in place of its id."""
    scheme, _, token = (request.headers["Authorization"] or "").partition(" ")
    request.target, expires_at = github.admin_tokens.get(token, (None, 0))
    if scheme != "Bearer" or (token_kind == "admin" and expires_at < time.time()):
        raise _RefusedError(401, "UnauthorizedRequestException", "The token is not valid.")
    if set_id := arguments.pop("set_id", None):
        scale_set = arguments["scale_set"] = _set_by_id(github, set_id)
        if token_kind == "queue" and not (scale_set.session and scale_set.session.token == token):
            raise _RefusedError(401, "UnauthorizedRequestException", "The queue's token has expired.")
        if token_kind == "admin" and request.target != scale_set.target:
            raise _RefusedError(403, "AccessDeniedException", "The scale set is another owner's.")
    return arguments


def _set_by_id(github, set_id):
    for scale_set in github.sets.values():
        if scale_set.id == int(set_id):
            return scale_set
    raise _RefusedError(404, "RunnerScaleSetNotFoundException", f"No runner scale set has the identifier {set_id}.")


def _describe_set(github, scale_set):
    about = {"id": scale_set.id, "name": scale_set.name, "runnerGroupId": scale_set.group_id}
    about |= {"labels": [{"type": "System", "name": scale_set.name}], "statistics": github.statistics(scale_set)}
    return about | {"runnerSetting": {"disableUpdate": scale_set.updates_disabled}, "runnerJitConfigUrl": None}


def _describe_session(github, scale_set):
    session = scale_set.session
    url = f"{github.host}/queue/{scale_set.id}/messages?sessionId={session.id}&api-version={API_VERSION}"
    about = {"sessionId": session.id, "ownerName": session.owner, "runnerScaleSet": _describe_set(github, scale_set)}
    about |= {"messageQueueUrl": url, "messageQueueAccessToken": session.token}
    return _reply(about | {"statistics": github.statistics(scale_set)})


def _describe_runner(runner):
    return {"id": runner.id, "name": runner.name, "runnerScaleSetId": runner.scale_set.id}


def _session(scale_set, session_id):
    if not scale_set.session or scale_set.session.id != session_id:
        raise _RefusedError(404, "RunnerScaleSetSessionNotFoundException", "The session does not exist.")
    return scale_set.session


def _runner(github, request, runner_id):
    runner = github.runners.get(int(runner_id))
    if not runner or runner.scale_set.target != request.target:
        raise _RefusedError(404, "AgentNotFoundException", f"No runner has the identifier {runner_id}.")
    return runner


@_route("GET", "/service/tenant/_apis/runtime/runnergroups/", query=["groupName"])
def _find_group(github, request):
    wanted = request.query["groupName"].lower()
    return _listing([{"id": number, "name": name} for name, number in github.groups.items() if name.lower() == wanted])


@_route("GET", _SETS, query=["runnerGroupId", "name"])
def _find_set(github, request):
    found, wanted = github.sets.get(request.query["name"]), (request.target, int(request.query["runnerGroupId"]))
    return _listing([_describe_set(github, found)] if found and (found.target, found.group_id) == wanted else [])


@_route("POST", _SETS)
def _create_set(github, request):
    body = _fields(request, {"name": str, "runnerGroupId": int, "labels": list}, ["RunnerSetting", "createdOn"])
    _require(body["labels"] == [{"type": "System", "name": body["name"]}], "its name as its one label")
    _require(body["runnerGroupId"] in github.groups.values(), "a group that exists")
    if body["name"] in github.sets:
        raise _RefusedError(400, "RunnerScaleSetExistsException", "A runner scale set has that name already.")
    is_disabled = body.get("RunnerSetting", {}).get("disableUpdate", False)
    made = github.add_set(body["name"], request.target, group_id=body["runnerGroupId"], updates_disabled=is_disabled)
    return _reply(_describe_set(github, made))


@_route("GET", _SET)
def _get_set(github, request, scale_set):
    return _reply(_describe_set(github, scale_set))


@_route("PATCH", _SET)
def _update_set(github, request, scale_set):
    body = _fields(request, {"RunnerSetting": dict}, ["createdOn"])
    scale_set.updates_disabled = body["RunnerSetting"].get("disableUpdate", False)
    return _reply(_describe_set(github, scale_set))


@_route("DELETE", _SET)
def _delete_set(github, request, scale_set):
    github.delete_set(scale_set.name)
    return Reply(204)


@_route("POST", f"{_SET}/sessions")
def _create_session(github, request, scale_set):
    owner, other = _fields(request, {"ownerName": str}, ["sessionId"])["ownerName"], scale_set.session
    if other and time.monotonic() - other.seen_at < github.session_seconds:
        message = f"The runner scale set already has an active session for owner {other.owner}."
        raise _RefusedError(409, "RunnerScaleSetSessionConflictException", message)
    github.open_session(scale_set.name, owner)
    return _describe_session(github, scale_set)


@_route("PATCH", f"{_SET}/sessions/(?P<session_id>[^/]+)")
def _renew_session(github, request, scale_set, session_id):
    _session(scale_set, session_id).token = uuid.uuid4().hex
    return _describe_session(github, scale_set)


@_route("DELETE", f"{_SET}/sessions/(?P<session_id>[^/]+)")
def _delete_session(github, request, scale_set, session_id):
    _session(scale_set, session_id)
    github.end_session(scale_set.name)
    return Reply(204)


def _next_message(github, scale_set):
    if scale_set.unsent and not scale_set.unacknowledged:
        batch, scale_set.unsent = scale_set.unsent[:_BATCH_SIZE], scale_set.unsent[_BATCH_SIZE:]
        for job, entry in batch:
            if entry["messageType"] == "JobAssigned":
                job.times["told"] = time.monotonic()
        message = {"messageId": next(github.ids), "messageType": "RunnerScaleSetJobMessages"}
        body = json.dumps([entry for _, entry in batch])
        scale_set.unacknowledged = message | {"statistics": github.statistics(scale_set), "body": body}
    return scale_set.unacknowledged and _reply(scale_set.unacknowledged)


@_route("GET", _QUEUE, "queue", ["sessionId", "lastMessageId"])
def _poll(github, request, scale_set):
    capacity, session = request.headers["X-ScaleSetMaxCapacity"] or "", scale_set.session
    _require(capacity.isdigit(), "X-ScaleSetMaxCapacity")
    _require(request.headers["Accept"] == f"application/json; api-version={API_VERSION}", "the version in Accept")
    _require(re.fullmatch(r"[1-9]\d*", request.query.get("lastMessageId", "1")), "a positive lastMessageId")
    scale_set.capacity = int(capacity)
    github.capacities.setdefault(scale_set.name, []).append(scale_set.capacity)

    def find_reply():
        _session(_set_by_id(github, scale_set.id), request.query.get("sessionId"))
        session.seen_at = time.monotonic()
        return _next_message(github, scale_set)

    return github.hold(request, find_reply, github.poll_seconds) or Reply(202)


@_route("DELETE", rf"{_QUEUE}/(?P<message_id>\d+)", "queue", ["sessionId"])
def _acknowledge(github, request, scale_set, message_id):
    if github.lost_acknowledgements:
        github.lost_acknowledgements -= 1
    elif scale_set.unacknowledged and scale_set.unacknowledged["messageId"] == int(message_id):
        scale_set.unacknowledged = None
    return Reply(204)


@_route("POST", f"{_SET}/acquirejobs", "queue")
def _acquire(github, request, scale_set):
    _require(isinstance(request.body, list) and all(isinstance(one, int) for one in request.body), "a list of ids")
    available = (job for job in github.jobs if job.scale_set is scale_set and job.state == "available")
    acquired = [job for job in available if job.request_id in request.body]
    for job in acquired:
        github.assign(job)
    return _listing([job.request_id for job in acquired])


@_route("POST", f"{_SET}/generatejitconfig")
def _register_runner(github, request, scale_set):
    body, number = _fields(request, {"name": str, "workFolder": str}), next(github.ids)
    _require(len(body["name"]) <= 64, "a name of at most 64 characters")
    if any(runner.name == body["name"] for runner in github.runners.values()):
        raise _RefusedError(409, "AgentExistsException", "A runner has that name already.")
    runner = Runner(number, body["name"], scale_set, f"{github.runner_host}/runner/{number}/")
    runner.config = runner_config(runner, f"{github.runner_host}/{scale_set.target}", body["workFolder"])
    github.all_runners[number] = runner
    return _reply({"runner": _describe_runner(runner), "encodedJITConfig": runner.config})


@_route("GET", _RUNNERS, query=["agentName"])
def _find_runner(github, request):
    own = (runner for runner in github.runners.values() if runner.scale_set.target == request.target)
    return _listing([_describe_runner(runner) for runner in own if runner.name == request.query["agentName"]])


@_route("GET", rf"{_RUNNERS}/(?P<runner_id>\d+)")
def _get_runner(github, request, runner_id):
    return _reply(_describe_runner(_runner(github, request, runner_id)))


@_route("DELETE", rf"{_RUNNERS}/(?P<runner_id>\d+)")
def _remove_runner(github, request, runner_id):
    runner = _runner(github, request, runner_id)
    if runner.is_busy:
        raise _RefusedError(400, "JobStillRunningException", f"The runner {runner.name} is still running a job.")
    runner.removed_by = "client"
    return Reply(204)
