"""The client for scale sets meets each fault that the stand-in plays, and replies that are malformed."""

import json
import logging

import httpx
import pytest
from support.github import TOKEN, Reply, refusal
from support.github_api import GRANTED
from support.scale_sets import VERSION, workflow
from support.scale_sets_client import connected

from stoker.errors import StokerError
from stoker.github.errors import GitHubRefusedError, GitHubUnavailableError, MalformedReplyError
from stoker.github.scale_sets import login
from stoker.github.scale_sets.messages import JobAssigned, JobAvailable, JobCompleted, Statistics
from stoker.github.scale_sets.target import parse_target

JOB = workflow("true")


def raw(body):
    return Reply(200, json.dumps(body).encode())


def with_jobs(*entries, **more):
    return raw({"messageId": 1, "messageType": "RunnerScaleSetJobMessages", "body": json.dumps(entries)} | more)


def refused_with(code, call, *args):
    with pytest.raises(GitHubRefusedError) as caught:
        call(*args)
    assert caught.value.code == code
    return caught.value


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(login, "_NEW_TOKEN_RETRIES", login._NEW_TOKEN_RETRIES._replace(first_pause=0))


def test_addresses_are_read_as_a_browser_shows_them():
    for given, name, url in [
        ("https://github.com/acme/", "acme", "https://github.com/acme"),
        ("https://www.GitHub.com/orgs/acme", "acme", "https://github.com/acme"),
        ("https://github.com/acme/kernels.js.git/", "acme/kernels.js", "https://github.com/acme/kernels.js"),
        ("https://git.example.org:8443/acme/kernels", "acme/kernels", "https://git.example.org:8443/acme/kernels"),
    ]:
        assert (parse_target(given).name, parse_target(given).url) == (name, url)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        *((url, "is not the address") for url in ("", "acme/kernels", "https://github.com", "https://[", "ftp://a/b")),
        *(
            (f"https://github.com/{path}", "is not the address")
            for path in ("a/b/c", "a?b=c", "a/%2e%2e", "a b", "a\n")
        ),
        ("https://github.com/enterprises/acme", "not supported"),
        ("https://me:hunter2@github.com/acme", "^the url of a scale set holds a login"),
    ],
)
def test_a_bad_address_is_explained(url, words):
    with pytest.raises(StokerError, match=words):
        parse_target(url)


def test_jobs_are_assigned_up_to_the_capacity_and_come_again_until_acknowledged(hub, client):
    set_id, session = client.listen()
    first, second = hub.queue("gpu", JOB, matrix={"size": 8}), hub.queue("gpu", JOB)
    assert client.next_message(set_id, session, 0, 0) is None
    hub.lost_acknowledgements = 1
    message = client.read(set_id, session, capacity=1)
    assert message == client.read(set_id, session, capacity=1) and message.statistics == Statistics(assigned_jobs=1)
    (job,) = message.jobs
    assert (type(job), job.job_id, job.request_id) == (JobAssigned, first.uuid, first.request_id)
    assert (job.repository, job.run_id, job.name, job.event) == ("acme/kernels", first.run_id, "test (8)", "push")
    assert (job.workflow_ref, job.queued_at) == (first.workflow_ref, int(first.queued_at))
    assert client.next_message(set_id, session, message.id, 1) is None and second.state == "queued"


def test_a_job_that_is_reassigned_or_cancelled_before_it_starts_ends_without_a_runner(hub, client):
    set_id, session = client.listen()
    job = hub.queue("gpu", JOB)
    client.read(set_id, session)
    hub.reassign(job)
    message = client.read(set_id, session)
    assert list(map(type, message.jobs)) == [JobCompleted, JobAssigned] and message.statistics.assigned_jobs == 1
    hub.cancel(job)
    message = client.read(set_id, session)
    assert [(one.result, one.runner_id, one.runner_name) for one in message.jobs] == [("canceled", 0, "")]
    assert message.statistics.assigned_jobs == 0


def test_a_second_session_conflicts_and_a_vanished_set_is_made_anew(hub, client):
    set_id, session = client.listen()
    assert "active session" in refused_with(409, client.create_session, set_id, "tests").message
    hub.end_session("gpu")
    refused_with(404, client.next_message, set_id, session, 0, 1)
    session = client.create_session(set_id, "tests")
    hub.delete_set("gpu")
    refused_with(404, client.next_message, set_id, session, 0, 1)
    refused_with(404, client.register_runner, set_id, "one")
    client.delete_session(set_id, session.id)
    assert client.listen()[0] != set_id


def test_expired_tokens_are_renewed_and_shown_nowhere(hub, client, caplog):
    caplog.set_level(logging.DEBUG)
    hub.needs_acquiring, job = True, hub.queue("gpu", JOB)
    hub.fault("runner-registration", refusal(401, "Not known yet"))
    set_id, session = client.listen()
    message = client.next_message(set_id, session, 0, 1)
    assert list(map(type, message.jobs)) == [JobAvailable]
    for call, argument in ((client.acknowledge, message.id), (client.acquire, [job.request_id])):
        hub.expire_queue_tokens()
        hub.expire_admin_tokens()
        call(set_id, session, argument)
    assert job.state == "assigned" and len(hub.registration_tokens) == 3
    registration = client.register_runner(set_id, "one")

    def repeat_token(_):
        return Reply(401, json.dumps({"message": hub.requests[-1].headers["Authorization"]}).encode())

    hub.fault("GET /queue", repeat_token, repeat_token)
    error = refused_with(401, client.next_message, set_id, session, 0, 1)
    shown = f"{caplog.text} {error} {session!r} {registration!r}"
    tokens = [request.headers["Authorization"].split()[1] for request in hub.requests]
    assert "Bearer ***" in shown and not [secret for secret in (*tokens, registration.config) if secret in shown]


def test_the_login_is_renewed_before_it_expires(hub, client):
    hub.admin_token_lifetime = 50
    client.find_runner("one")
    hub.admin_token_lifetime = 1200
    for _ in range(3):
        client.find_runner("one")
    assert len(hub.admin_tokens) == 2 and {request.status for request in hub.asked("/service/")} == {200}


def test_only_a_poll_may_take_as_long_as_github_holds_it(client, monkeypatch):
    set_id, session = client.listen()
    limits, send = [], httpx.AsyncClient.send

    def note_limit(self, request, **options):
        limits.append(request.extensions["timeout"]["read"])
        return send(self, request, **options)

    monkeypatch.setattr(httpx.AsyncClient, "send", note_limit)
    client.get_set(set_id)
    client.next_message(set_id, session, 0, 1)
    assert limits[0] < 50 < limits[1]


@pytest.mark.parametrize(
    ("kind", "url", "granted", "words"),
    [
        ("app", "/acme", GRANTED, "give the App the organisation permission 'Self-hosted runners"),
        ("app", "/acme/kernels", GRANTED, "give the App the repository permission 'Administration"),
        ("app", "/acme", None, "install the App on acme"),
        ("token", "/acme", GRANTED, "the scope 'admin:org'"),
        ("token", "/other/kernels", GRANTED, "/other/kernels exists"),
    ],
)
def test_a_refused_login_says_what_is_missing_and_is_not_taken_for_a_runner_that_is_gone(
    hub, kind, url, granted, words
):
    hub.granted = granted
    del hub.tokens[TOKEN].permissions["organization_self_hosted_runners"]
    with connected(hub, hub.host + url, kind) as client, pytest.raises(GitHubRefusedError, match=words) as caught:
        client.remove_runner(1)
    assert caught.value.code != 404


def test_a_failure_of_the_service_may_pass(hub, client):
    set_id, _ = client.listen()
    hub.fault("/service/", Reply(503, b"<html>"), Reply(200, b"{}" * 9, cut=True), Reply(429, b""))
    for _ in range(3):
        with pytest.raises(GitHubUnavailableError):
            client.get_set(set_id)


def test_runners_are_listed_page_by_page_and_downloads_need_a_checksum(hub, client):
    set_id, _ = client.listen()
    hub.page_size = 2
    for name in "abc":
        client.register_runner(set_id, name)
    assert [(one.name, one.status) for one in client.list_runners()] == [(name, "offline") for name in "abc"]
    found = [(one.cpu, one.version, one.sha256) for one in client.downloads()]
    assert found == [(cpu, VERSION, hub.release.sha256) for cpu in ("x64", "arm64")]
    unnamed = {"os": "linux", "architecture": "x64", "download_url": "https://a/b", "sha256_checksum": "F" * 64}
    hub.fault("downloads", raw([unnamed]))
    assert [(one.url, one.sha256) for one in client.downloads()] == [("https://a/b", "f" * 64)]
    hub.release.sha256 = None
    with pytest.raises(MalformedReplyError, match="no runner for Linux that has a checksum"):
        client.downloads()


def test_messages_are_read_as_leniently_as_go_reads_them(hub, client):
    set_id, session = client.listen()
    odd = {"MESSAGETYPE": "JobCompleted", "RunnerName": "one", "result": None, "queueTime": "0001-01-01T00:00:00Z"}
    hub.fault(
        "GET /queue",
        with_jobs(
            {"messageType": "JobPaused", "jobId": 5}, None, odd | {"new": 1}, Statistics={"TotalAssignedJobs": 2}
        ),
        with_jobs(statistics=None, body=None),
        with_jobs(messageType="Other", body="no JSON"),
    )
    messages = [client.next_message(set_id, session, 0, 1) for _ in range(3)]
    assert [message.jobs for message in messages] == [[JobCompleted(runner_name="one")], [], []]
    assert [message.statistics for message in messages] == [Statistics(assigned_jobs=2), None, None]


def test_what_cannot_be_read_of_a_message_is_left_out_so_that_it_can_be_acknowledged(hub, client, caplog):
    set_id, session = client.listen()
    spoiled = {"messageType": "JobStarted", "runnerId": "seven"}, {"messageType": "JobAssigned", "queueTime": "soon"}
    untyped = raw({"messageId": 1, "body": json.dumps([*spoiled, {"messageType": "JobAssigned"}])})
    hub.fault("GET /queue", untyped, with_jobs(body="{"), with_jobs(7))
    assert [client.next_message(set_id, session, 0, 1).jobs for _ in range(3)] == [[JobAssigned()], [], []]
    assert caplog.text.count("is left out") == 4


def test_a_search_for_a_runner_that_is_answered_with_404_finds_none(hub, client):
    hub.fault("GET .*/agents", Reply(404, b""))
    assert client.find_runner("one") is None


def test_a_malformed_reply_is_an_error_that_says_so(hub, client):
    set_id, session = client.listen()
    elsewhere = {"sessionId": "a", "messageQueueUrl": "http://queue.invalid/", "messageQueueAccessToken": "t"}
    poll, open_session = (client.next_message, set_id, session, 0, 1), (client.create_session, set_id, "tests")
    cases = [
        *((poll, Reply(200, body)) for body in (b"", b"<html>", b"null", b"[]", b"{}", b"\xff", b"[" * 100_000)),
        (open_session, raw(elsewhere)),
        (open_session, raw(elsewhere | {"messageQueueUrl": hub.host, "sessionId": "../7"})),
        (open_session, raw({"sessionId": "a", "messageQueueUrl": hub.host})),
        ((client.register_runner, set_id, "one"), raw({"runner": {"id": 1}, "encodedJITConfig": ""})),
        ((client.register_runner, set_id, "one"), raw({"runner": None, "encodedJITConfig": "x"})),
    ]
    for (call, *args), reply in cases:
        hub.fault(" /(service|queue)/", reply)
        with pytest.raises(MalformedReplyError, match="does not answer as GitHub does"):
            call(*args)
    for body in ({}, {"url": hub.host, "token": "no JWT"}, {"url": "http://service.invalid/", "token": "t"}):
        hub.expire_admin_tokens()
        hub.fault("runner-registration", raw(body))
        with pytest.raises(MalformedReplyError):
            client.get_set(set_id)
    assert client.get_set(set_id).name == "gpu"
