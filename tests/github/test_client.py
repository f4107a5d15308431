"""Paging, rate limits and retries. Pauses are recorded, and not waited for."""

import io
import socket
import time
from datetime import UTC, datetime
from email.utils import formatdate

import pytest
from support.github import TOKEN, Reply, refusal

from stoker.errors import MachineError, StokerError
from stoker.github.errors import GitHubRefusedError, GitHubUnavailableError, ReplyTooLargeError
from stoker.github.importing.actions import ActionsApi
from stoker.github.importing.session import TRIES, ImportSession

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)
SECONDARY_LIMIT = "You have exceeded a secondary rate limit."


def recording_in(pauses):
    async def record(pause):
        pauses.append(pause)

    return record


@pytest.fixture
def pauses():
    return []


@pytest.fixture
def actions(github, pauses):
    with ImportSession(github.api, TOKEN, recording_in(pauses)) as session:
        yield ActionsApi(session, "acme/kernels")


def listed(actions):
    return [run.id for run in actions.runs(LONG_AGO)]


def durations(pauses):
    return pytest.approx([pause.seconds for pause in pauses], abs=15)


def test_runs_past_the_cap_on_a_search_are_each_listed_once(github, actions):
    runs = [github.run(days_ago=1 + (n // 7) / 100) for n in range(1030)]  # the cap falls within one second's runs

    def shift_later_pages(_):
        github.run(days_ago=0)

    github.fault("/repositories/", shift_later_pages)
    assert sorted(listed(actions)) == [run.id for run in runs]
    assert len(github.requests) == 11


def test_more_runs_in_a_second_than_a_search_gives(github, actions, monkeypatch):
    monkeypatch.setattr("stoker.github.importing.actions.SEARCH_CAP", 3)
    monkeypatch.setattr("support.github.SEARCH_CAP", 3)
    for _ in range(4):
        github.run(days_ago=1)
    older = github.run(days_ago=2)
    assert listed(actions)[3:] == [older.id]
    assert len(actions.truncated_seconds) == 1


def test_jobs_are_paged_and_smaller_pages_are_tried_when_full_ones_fail(github, actions):
    run = github.run()
    made = [run.job(f"leg {n}")["id"] for n in range(60)]
    github.fault("/jobs", *[lambda request: request.query["per_page"] == "100" and refusal(502, "Server Error")] * 99)
    assert [job.id for job in actions.jobs(next(actions.runs(LONG_AGO)))] == made


def test_a_nearly_used_hourly_limit_is_waited_for_by_githubs_clock(github, actions, pauses):
    ahead = time.time() + 9000
    low = {"x-ratelimit-remaining": 250, "x-ratelimit-reset": int(ahead) + 1200, "Date": formatdate(ahead, usegmt=True)}
    github.fault("runs", Reply(200, {"total_count": 0, "workflow_runs": []}, low))
    listed(actions)
    assert not pauses
    listed(actions)
    listed(actions)
    assert durations(pauses) == [1200]


@pytest.mark.parametrize("status", [403, 429])
def test_refusals_for_a_rate_limit_are_waited_out(github, actions, pauses, status):
    run = github.run()
    spent = {"x_ratelimit_remaining": 0, "x_ratelimit_reset": github.now + 900}
    github.fault(
        "runs",
        refusal(status, SECONDARY_LIMIT),
        refusal(status, SECONDARY_LIMIT),
        refusal(status, SECONDARY_LIMIT, retry_after=400),
        refusal(status, "API rate limit exceeded", **spent),
    )
    assert listed(actions) == [run.id]
    assert durations(pauses) == [60, 120, 400, 900]
    assert all(pause.is_rate_limit for pause in pauses)


def test_failures_are_retried_with_exponential_backoff(github, actions, pauses):
    run = github.run()
    cut = Reply(200, {"total_count": 0, "workflow_runs": []}, cut=True)
    github.fault("runs", refusal(500, "Server Error"), Reply(502, b"<html>\xff</html>"), cut)
    assert listed(actions) == [run.id]
    assert [(pause.seconds, pause.is_rate_limit) for pause in pauses] == [(0.5, False), (1, False), (2, False)]


@pytest.mark.parametrize("reply", [refusal(503, "Down"), refusal(403, SECONDARY_LIMIT)])
def test_retries_are_limited(github, actions, reply):
    github.fault("runs", *[reply] * 99)
    with pytest.raises(MachineError, match=str(reply.status)):
        listed(actions)
    assert len(github.requests) == TRIES


def test_a_missing_permission_is_not_retried(github, actions, pauses):
    github.fault("runs", refusal(403, "Resource not accessible by integration"))
    with pytest.raises(GitHubRefusedError, match="not accessible"):
        listed(actions)
    assert not pauses


def test_a_server_that_is_down(github, pauses):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        session = ImportSession(f"http://127.0.0.1:{closed.getsockname()[1]}", "", recording_in(pauses))
        with session, pytest.raises(GitHubUnavailableError, match="refused"):
            listed(ActionsApi(session, "acme/kernels"))


def test_a_download_goes_without_the_token_and_starts_afresh_after_a_fault(github, actions):
    github.run().artifact("logs", b"0123456789")
    github.fault("/blobs/", Reply(200, b"x" * 1000, cut=True), Reply(403, b"<Error>the signature is too old</Error>"))
    (artifact,) = actions.artifacts(next(actions.runs(LONG_AGO)))
    actions.download(artifact, file := io.BytesIO(), 1000)
    assert file.getvalue() == b"0123456789"
    assert [request.headers["Authorization"] for request in github.downloads] == [None] * 3
    assert [request.headers["Authorization"] for request in github.asked("/zip")] == [f"Bearer {TOKEN}"] * 3
    with pytest.raises(ReplyTooLargeError):
        actions.download(artifact, file, 9)


def test_a_link_to_another_host_is_followed_on_this_one(github, actions):
    run = github.run()
    link = {"Link": f'<{github.storage}/repositories/7/actions/runs?page=1>; rel="next"'}
    github.fault("runs", Reply(200, {"total_count": 1, "workflow_runs": []}, link))
    assert listed(actions) == [run.id]
    assert not github.downloads


def test_a_renamed_repository_is_followed_once(github, actions):
    github.name, github.former_name, github.private = "acme/ops", "acme/kernels", True
    github.run().job()
    assert len(actions.jobs(next(actions.runs(LONG_AGO)))) == 1
    assert len(github.asked("acme/kernels")) == 1


@pytest.mark.parametrize(
    ("api", "token", "words"),
    [
        ("github.invalid", "", "is not the address"),
        ("https://[", "", "is not the address"),
        ("https://a..invalid", "", "is not the address"),
        ("https://github.invalid:99999", "", "is not the address"),
        ("https://me:secret@github.invalid", "", "holds a login"),
        ("http://github.invalid", "secret", "unencrypted"),
        ("https://github.invalid", "secret\nHost: other", "no token has"),
    ],
)
def test_a_bad_address_or_token_is_refused_before_any_request(api, token, words):
    with pytest.raises(StokerError, match=words) as caught:
        ImportSession(api, token, recording_in([]))
    assert "secret" not in str(caught.value)
