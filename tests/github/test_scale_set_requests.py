"""Each request about scale sets, as GitHub's own client (actions/scaleset at 6ce0259) makes it.

There is no schema for these calls. Stoker's client must match the table, and the stand-in must refuse what does not.
GitHub's client also sends two fields that are empty: `createdOn` with a set, and `sessionId` with a new session.
"""

import json
import re
from typing import NamedTuple

import httpx
import pytest
from support.github import TOKEN
from support.scale_sets import workflow
from support.scale_sets_client import connected

SETS = "/service/tenant/_apis/runtime/runnerscalesets"
GROUPS = "/service/tenant/_apis/runtime/runnergroups/"
AGENTS = "/service/tenant/_apis/distributedtask/pools/0/agents"
QUEUE = "/queue/{set}/messages"
IN_SESSION = {"sessionId": "{session}"}
"""The queue's address comes with a query, which must be kept."""
NO_UPDATES = {"RunnerSetting": {"disableUpdate": True}}
NEW_SET = {"name": "gpu", "runnerGroupId": 3, "labels": [{"type": "System", "name": "gpu"}]} | NO_UPDATES
POLL_HEADERS = {"Accept": "application/json; api-version=6.0-preview", "X-ScaleSetMaxCapacity": "5"}


class Call(NamedTuple):
    method: str
    path: str
    token: str
    status: int
    query: dict = {}
    """Besides `api-version=6.0-preview`, which they all have."""
    body: object = None
    headers: dict = {"Content-Type": "application/json"}


CALLS = [
    Call("GET", GROUPS, "admin", 200, {"groupName": "gpus"}),
    Call("GET", SETS, "admin", 200, {"runnerGroupId": "3", "name": "gpu"}),
    Call("POST", SETS, "admin", 200, body=NEW_SET),
    Call("GET", GROUPS, "admin", 200, {"groupName": "gpus"}),
    Call("GET", SETS, "admin", 200, {"runnerGroupId": "3", "name": "gpu"}),
    Call("PATCH", SETS + "/{set}", "admin", 200, body=NO_UPDATES),
    Call("GET", SETS + "/{set}", "admin", 200),
    Call("POST", SETS + "/{set}/sessions", "admin", 200, body={"ownerName": "tests"}),
    Call("GET", QUEUE, "expired", 401, IN_SESSION, headers=POLL_HEADERS),
    Call("PATCH", SETS + "/{set}/sessions/{session}", "admin", 200),
    Call("GET", QUEUE, "queue", 200, IN_SESSION, headers=POLL_HEADERS),
    Call("DELETE", QUEUE + "/{message}", "queue", 204, IN_SESSION),
    Call("GET", QUEUE, "queue", 202, IN_SESSION | {"lastMessageId": "{message}"}, headers=POLL_HEADERS),
    Call("POST", SETS + "/{set}/acquirejobs", "queue", 200, body=[77]),
    Call("POST", SETS + "/{set}/generatejitconfig", "admin", 200, body={"name": "one", "workFolder": "_work"}),
    Call("GET", AGENTS, "admin", 200, {"agentName": "one"}),
    Call("DELETE", AGENTS + "/{runner}", "admin", 204),
    Call("DELETE", SETS + "/{set}/sessions/{session}", "admin", 204),
]


def make_calls(hub, client):
    """Make the table's calls. Return the ids that stand in it, and the tokens."""
    hub.needs_acquiring = True
    hub.queue("gpu", workflow("true")).request_id = 77
    client.ensure_set("gpu", "gpus")
    hub.sets["gpu"].updates_disabled = False
    set_id = client.get_set(client.ensure_set("gpu", "gpus").id).id
    session = client.create_session(set_id, "tests")
    expired = session.queue_token
    hub.expire_queue_tokens()
    message = client.read(set_id, session, capacity=5)
    assert client.next_message(set_id, session, message.id, 5) is None
    client.acquire(set_id, session, [77])
    runner_id = client.register_runner(set_id, "one").runner_id
    assert client.find_runner("one") == runner_id and client.remove_runner(runner_id)
    client.delete_session(set_id, session.id)
    (admin,) = hub.admin_tokens
    ids = {"set": set_id, "session": session.id, "message": message.id, "runner": runner_id}
    return ids, {"admin": admin, "queue": session.queue_token, "expired": expired}


def filled(call, ids):
    query = {name: text.format(**ids) for name, text in call.query.items()}
    return call._replace(path=call.path.format(**ids), query=query | {"api-version": "6.0-preview"})


def test_the_client_makes_each_request_as_githubs_client_does(hub, client):
    ids, tokens = make_calls(hub, client)
    for call, request in zip(CALLS, hub.asked(" /(service|queue)/"), strict=True):
        token = request.headers["Authorization"].removeprefix("Bearer ")
        headers = {name: request.headers[name] for name in call.headers}
        made = Call(request.method, request.path, token, request.status, request.query, request.body, headers)
        assert made == filled(call, ids)._replace(token=tokens[call.token])


def spoiled(call):
    """Yield the request with one mistake at a time, and the status that it should get."""
    yield call._replace(query=call.query | {"api-version": "7.0"}), 400
    yield call._replace(query=call.query | {"unknown": "1"}), 400
    yield call._replace(token="queue" if call.token == "admin" else "admin"), 401
    if call.headers == POLL_HEADERS:
        yield from ((call._replace(headers={name: text}), 400) for name, text in POLL_HEADERS.items())
    if call.body:
        yield call._replace(headers={}), 400
        yield call._replace(body=["77"] if isinstance(call.body, list) else call.body | {"unknown": 1}), 400
    if isinstance(call.body, dict):
        for needed in call.body.keys() - {"RunnerSetting"}:
            yield call._replace(body={key: value for key, value in call.body.items() if key != needed}), 400


def test_the_stand_in_refuses_a_wrong_version_token_or_body(hub, client):
    ids, tokens = make_calls(hub, client)
    session = hub.open_session("gpu")
    ids["session"], tokens["queue"] = session.id, session.token
    with httpx.Client(base_url=hub.host, trust_env=False, verify=False) as http:
        for call in (filled(call, ids) for call in CALLS if call.token != "expired"):
            for wrong, status in spoiled(call):
                headers = wrong.headers | {"Authorization": f"Bearer {tokens[wrong.token]}"}
                content = None if wrong.body is None else json.dumps(wrong.body)
                reply = http.request(wrong.method, wrong.path, params=wrong.query, headers=headers, content=content)
                assert reply.status_code == status, wrong
                assert (b"InvalidRequest" if status == 400 else b"Unauthorized") in reply.content, wrong


@pytest.mark.parametrize(
    ("login", "path", "scope"),
    [
        ("app", "/orgs/acme", {"permissions": {"organization_self_hosted_runners": "write"}}),
        (
            "app",
            "/repos/acme/kernels",
            {"repositories": ["kernels"], "permissions": {"administration": "write", "metadata": "read"}},
        ),
        ("token", "/orgs/acme", None),
    ],
)
def test_the_login_asks_for_the_narrowest_permission_and_trades_it_in(hub, login, path, scope):
    url = "https://github.com" + re.sub("/orgs|/repos", "", path)  # the configured API stands in for that of github.com
    with connected(hub, f"{url}/", login) as client:
        assert client.find_runner("one") is None
    *for_app, first, second, _ = hub.requests
    assert [request.body for request in for_app] == ([None, scope] if scope else [])
    assert (first.method, first.path, first.body) == ("POST", f"{path}/actions/runners/registration-token", None)
    assert (first.headers["Authorization"] == f"Bearer {TOKEN}") == (login == "token")
    assert (second.method, second.path) == ("POST", "/actions/runner-registration")
    assert second.body == {"url": url, "runner_event": "register"}
    (token,) = hub.registration_tokens
    assert second.headers["Authorization"] == f"RemoteAuth {token}"
