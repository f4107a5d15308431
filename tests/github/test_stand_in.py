"""The stand-in for GitHub notices requests and replies that depart from GitHub's OpenAPI description."""

import httpx
import pytest
from support.github import Reply, refusal

HEADERS = {"X-GitHub-Api-Version": "2022-11-28"}


def problems(github, path, headers=HEADERS):
    httpx.get(f"{github.api}/repos/acme/kernels/actions/{path}", headers=headers)
    found = "\n".join(github.problems)
    github.problems.clear()
    return found


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda job: None, ""),
        (lambda job: job.pop("runner_name"), "'runner_name' is a required property"),
        (lambda job: job.update(runner="gpu-1"), "'runner' was unexpected"),
        (lambda job: job.update(conclusion="passed"), "'passed' is not one of"),
        (lambda job: job.update(name=None), "None is not of type 'string'"),
        (lambda job: job["steps"][0].update(started_at="yesterday"), "is not a 'date-time'"),
    ],
)
def test_a_reply_is_checked(github, change, words):
    run = github.run()
    change(run.job())
    found = problems(github, f"runs/{run.id}/jobs")
    assert words in found
    assert bool(found) == bool(words)


def test_a_request_is_checked(github):
    assert "'attempts') is not described" in problems(github, "runs/1/jobs?attempts=all")
    assert "'every' is not one of" in problems(github, "runs/1/jobs?filter=every")
    assert "is not of type 'integer'" in problems(github, "runs/1/jobs?page=1.5") + problems(github, "runs/1.5/jobs")
    assert "X-GitHub-Api-Version is missing" in problems(github, "runs", headers={})


def test_an_injected_fault_is_checked_and_fails_the_test(github):
    github.fault("runs", refusal(418, "No"), Reply(502, {"error": "no"}))
    assert "the status 418 is not described" in problems(github, "runs")
    httpx.get(f"{github.api}/repos/acme/kernels/actions/runs", headers=HEADERS)
    with pytest.raises(AssertionError, match="'error' was unexpected"):
        github.close()
    github.problems.clear()
