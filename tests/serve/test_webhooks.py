"""Which webhooks are accepted, and which runs they start."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote_plus

import pytest
from support.server import NO_COMMIT, signature


def reasons(server, event, payload):
    outcomes = server.outcomes(server.deliver(event, payload))
    assert not any(outcome.run for outcome in outcomes)
    return "\n".join(outcome.reason for outcome in outcomes)


def test_a_push_runs_its_own_commit_once_however_often_it_is_delivered(server):
    box = server.box
    box.write("file", "pushed")
    box.steps("""
        - uses: actions/checkout@v4
        - run: mark "$(cat file) $(git rev-parse HEAD) $GITHUB_REF $GITHUB_ACTOR ${{ vars.COLOUR }} $KERNELS_WEBHOOK"
    """)
    payload = server.push_payload() | {"repository": {"full_name": "Acme/Kernels"}, "pusher": {"name": "ada"}}
    box.write("file", "later")
    box.commit()
    with ThreadPoolExecutor(6) as threads:
        responses = list(threads.map(lambda _: server.post("push", payload, "the-same"), range(6)))
    assert sorted(response.status_code for response in responses) == [200] * 5 + [202]
    (outcome,) = server.outcomes("the-same")
    assert server.wait(outcome.run)["conclusion"] == "success"
    assert server.post("push", payload, "the-same").json()["status"] == "duplicate"
    server.settle()
    assert box.marks == [f"pushed {payload['after']} refs/heads/main ada red "]


def test_what_is_refused_is_not_stored(server):
    before = len(server.events())
    good = json.dumps({"repository": server.repository()}).encode()
    responses = {
        "there is no signature": (401, server.post("push", good, **{"X-Hub-Signature-256": ""})),
        "matches no repository": (401, server.post("push", good, secret="another")),
        "signature matches": (401, server.post("push", good + b" ", **{"X-Hub-Signature-256": signature(good)})),
        "not a JSON object": (400, server.post("push", b"[1]")),
        "truncated": (400, server.post("push", good[:-1])),
        "JSON": (400, server.post("push", b'{"a": ' * 100_000)),
        "body is not": (400, server.post("push", b'{"ref": "\xff"}')),
        "does not name an event": (400, server.post("", good)),
        "not a delivery's id": (400, server.post("push", good, "stoker:run:1:1:completed")),
        "'acme/other' is not served": (404, server.post("push", {"repository": server.repository("acme/other")})),
        "is not served": (404, server.post("push", {"repository": 7})),
    }
    for words, (status, response) in responses.items():
        assert response.status_code == status, words
        assert words in response.json()["error"]["message"]
    with socket.create_connection(("127.0.0.1", server.port), 90) as connection:
        head = f"Host: x\r\nX-Hub-Signature-256: {signature(b'')}\r\nContent-Length: {26 << 20}"
        connection.sendall(f"POST /webhooks/github HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert server.post("ping", {"zen": "?"}).status_code == 200
    assert len(server.events()) == before


def test_a_minimal_form_encoded_body_starts_a_run(server):
    server.box.steps('- run: mark "${{ github.event.head_commit.message }} ${{ github.repository_owner }}"')
    server.box.commit("größer + 1")
    body = json.dumps({"ref": "main", "repository": {"full_name": server.name}})
    response = server.post("push", f"payload={quote_plus(body)}".encode(), **{"X-GitHub-Delivery": ""})
    (outcome,) = server.outcomes(response.json()["delivery"])
    assert server.wait(outcome.run)["ref"] == "refs/heads/main"
    assert server.box.marks == ["größer + 1 acme"]


ODD = [None, True, -1, 2**70, 1.5, "", "--all\0\n", [], [None, {}], {}, {"sha": [], "ref": {}, "repo": 1, "login": []}]
KEYS = "action number pull_request workflow_run sender pusher head_commit commits before inputs workflow".split()


def test_odd_payloads_get_a_reason_or_a_run_and_hold_up_nothing(server):
    events = "push pull_request workflow_run workflow_dispatch schedule issues repository_dispatch".split()
    triggers = "\n".join(f"  {name}:" for name in events if name not in ("schedule", "workflow_run"))
    server.box.steps("- run: exit 1", job="if: false", head=f"on:\n{triggers}")
    server.box.commit()
    sent = {
        server.deliver(event, {"ref": "refs/heads/main"} | dict.fromkeys(KEYS, value))
        for event in events
        for value in ODD
    }
    nested = json.loads("[" * 300 + "]" * 300)
    assert "nested more than" in reasons(server, "push", {"ref": "refs/heads/main", "more": nested})
    outcomes = [outcome for event in server.events() if event.delivery in sent for outcome in event.outcomes]
    assert len(outcomes) >= len(sent)
    assert not [
        outcome for outcome in outcomes if "could not handle" in outcome.reason or not (outcome.run or outcome.reason)
    ]
    assert {server.wait(outcome.run)["conclusion"] for outcome in outcomes if outcome.run} == {"skipped"}


def test_numbers_of_any_size_reach_a_job(server):
    server.box.steps('- run: mark "${{ github.event.client_payload.n }}"', head="on: repository_dispatch")
    server.box.commit()
    for number in (2**70, -(2**63) - 1, 10**400):
        server.wait(*server.send("repository_dispatch", {"action": "go", "client_payload": {"n": number}}))
    assert server.box.marks == ["1.18059162071741E+21", "-9.22337203685478E+18", "Infinity"]


def test_filters_and_selection_say_why_there_is_no_run(server):
    box = server.box
    box.steps("- run: mark source", head="on:\n  push:\n    branches: [main, new]\n    paths: [src/**]")
    box.steps("- run: mark tag $GITHUB_REF_NAME $GITHUB_SHA", head="on:\n  push:\n    tags: [v*]", name="tag.yml")
    box.steps("- run: mark theirs", name="_theirs.yml")
    text = reasons(server, "push", server.push_payload())
    for words in ("is among its paths: src/**", "only for pushes of tags", "not among the repository's 'workflows'"):
        assert words in text
    assert "w.yml: no run: no changed file" in server.stoker("events", "--limit", 1).out
    box.write("src/a")
    assert "[skip ci]" in reasons(server, "push", server.push_payload("tidy [skip ci]"))
    assert "deletes" in reasons(server, "push", {"ref": "refs/heads/gone", "after": NO_COMMIT, "deleted": True})
    assert "no branch or tag" in reasons(server, "push", {"ref": "refs/notes/commits"})
    assert "no workflow runs on" in reasons(server, "star", {})

    box.git("checkout", "-qb", "new")
    box.write("README")
    assert "no changed file (README)" in reasons(server, "push", server.push_payload() | {"before": NO_COMMIT})
    box.write("src/b")
    server.wait(*server.push())
    box.git("tag", "-am", "one", "v1")
    server.wait(*server.send("push", {"ref": "refs/tags/v1", "after": box.git("rev-parse", "v1")}))
    assert box.marks == ["source", f"tag v1 {box.git('rev-parse', 'HEAD')}"]


def test_a_broken_workflow_fails_alone_and_a_called_one_is_of_the_same_commit(server):
    box = server.box
    box.workflow("on: push\njobs:\n  a:\n    steps: 7\n", "broken.yml")
    box.workflow(b"\xff\xfe\xfd", "binary.yml")
    box.steps("- run: mark called", head="on: workflow_call", name="_called.yml")
    box.jobs("a:\n  uses: ./.github/workflows/_called.yml")
    binary, broken, sound = map(server.wait, server.push())
    assert [run["conclusion"] for run in (binary, broken, sound)] == ["failure", "failure", "success"]
    assert "broken.yml:" in broken["reason"]
    assert box.marks == ["called"]
    assert "broken.yml:" in server.stoker("rerun", broken["id"], status=2).err


def test_a_commit_that_reaches_the_remote_after_its_event_still_runs(server):
    box, copy = server.box, server.box.top / "ahead"
    box.steps("- run: mark $GITHUB_SHA")
    box.commit()
    box.git("clone", "-q", box.repo, copy)
    sha = box.commit("ahead", folder=copy)
    delivery = server.deliver("push", {"ref": "refs/heads/ahead", "after": sha})
    server.started.wait_for_output(f"has no commit {sha}")
    box.git("push", "-q", "origin", "HEAD:ahead", folder=copy)
    server.wait(server.outcomes(delivery)[0].run)
    assert box.marks == [sha]


@pytest.mark.parametrize(
    ("event", "payload", "ref"),
    [
        ("release", {"action": "published", "release": {"tag_name": "r1"}}, "refs/tags/r1"),
        ("merge_group", {"action": "checks_requested", "merge_group": {"head_ref": "refs/heads/q"}}, "refs/heads/q"),
        ("repository_dispatch", {"action": "go", "client_payload": {}}, "refs/heads/main"),
    ],
)
def test_other_events_run_on_the_ref_that_github_gives_them(server, event, payload, ref):
    server.box.steps("- run: exit 1", job="if: false", head=f"on: {event}")
    sha = server.box.commit()
    server.box.git("update-ref", ref, sha)
    run = server.wait(*server.send(event, payload))
    assert (run["event"], run["ref"], run["sha"]) == (event, ref, sha)


def test_text_that_cannot_be_stored_or_passed_to_git_stops_nothing(server):
    job = r"""name: ${{ fromJSON('"\ud800 \ud83d\ude00 \\ud800"') }}"""
    server.box.steps(r"""- {uses: actions/checkout@v4, with: {ref: "a\0b"}}""", job=job)
    (job,) = server.wait(*server.push())["jobs"]
    assert (job["name"], job["conclusion"]) == ("\ufffd \U0001f600 \\ud800", "failure")
    assert "could not handle" not in job["reason"]
