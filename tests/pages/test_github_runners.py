"""The pages, the API and the commands of a service that has only scale sets."""

import re
from contextlib import closing

import pytest
from support import hosts
from support.box import Box
from support.crawling import links, settled, words
from support.runner_records import FAILED, LOST, PASSED, Runners, full, partial, report
from support.scale_sets import ScaleSetGitHub

ON_GITHUB = "https://github.com/Acme/Kernels/actions/runs"


def _play_history(server, runners):
    for number in range(14):
        seconds = (1.5 if number >= 9 else 1) + number % 3 / 1000
        server.passed = runners.run(full(run_id=680 + number), PASSED, report(passed=["test_mul"], gemm=seconds))
    for number in range(20):  # a branch with more commits than the default one
        runners.run(full(run_id=700 + number, branch="main", ref="refs/heads/main"), PASSED, report(gemm=3))
    runners.run(full("build", 730))
    runners.run(full("test", 730), LOST)
    found = full("test", 730, run_attempt=2, check_run_id=91, pull_request=5, matrix={"python": "3.12"})
    server.failed = runners.run(found, FAILED, report(failed=["test_mul"]), b"FAILED test_mul\n")
    server.unknown = runners.finish(runners.start(partial(full("<b>setup</b>", 731))), FAILED)
    server.failed_start = runners.finish(runners.start(), LOST)


@pytest.fixture(scope="module")
def served(tmp_path_factory, preloaded):
    """The server. Its attributes `passed`, `failed`, `unknown` and `failed_start` are jobs."""
    with closing(Box(tmp_path_factory.mktemp("runners"), preloaded)) as box, closing(ScaleSetGitHub(box)) as github:
        hosts.amd_host(box.host, 1)
        config = f'[runners.gpu]\ngpus = 1\n[scale_sets.gpu]\nurl = "{github.url}"\nrunner = "{github.light_runner()}"'
        server = github.served(config)
        with server.store() as store:
            _play_history(server, Runners(store))
        with server:
            yield server


def test_every_page_opens_and_leads_to_github(served):
    jobs = (served.failed, served.unknown, served.failed_start)
    paths = ["/", "/fleet", "/tests", "/benchmarks", "/usage", "/events", "/results", f"/runs/{jobs[0].run}?attempt=1"]
    paths += (f"/runs/{job.run}" for job in jobs)
    paths += (f"/jobs/{job.id}{tab}" for job in jobs for tab in ("", "/summary", "/tests", "/gpus"))
    paths += (f"/diff?before={served.passed.run}&after={job.run}" for job in jobs)
    pages = {path: settled(served, path, headers=served.token()) for path in paths}
    assert not [path for path, page in pages.items() if re.search(r"#0\b|\bNone\b|uncommitted|Re-run", words(page))]
    assert not [path for path, page in pages.items() if "<b>setup" in page or "stoker rerun" in page]
    assert ("Open on GitHub", f"{ON_GITHUB}/730") in links(pages[f"/runs/{served.failed.run}"])
    assert ("Open on GitHub", f"{ON_GITHUB}/730/job/91") in links(pages[f"/jobs/{served.failed.id}"])
    assert "kept from attempt 1" in pages[f"/runs/{served.failed.run}"]
    assert "Runners for 'gpu' that have no job" in words(pages["/"])
    assert "GPU 0 fell off the bus" in pages[f"/runs/{served.failed_start.run}"]
    assert "To repeat it" not in pages[f"/jobs/{served.unknown.id}"]
    assert "regression" in words(pages["/benchmarks"])
    assert "failing" in served.http.get("/badges/acme/kernels/gpu.yml.svg").text
    assert served.http.get("/metrics").status_code == 200


def test_the_api_names_githubs_run_and_keeps_a_limited_token_from_the_organisations_runners(served):
    secret = served.stoker("token", "create", "limited", "--write", "--repo", "Acme/Kernels", "--json").json["token"]
    limited, path = {"Authorization": f"Bearer {secret}"}, f"/api/v1/runs/{served.failed.run}"
    run = served.http.get(path, headers=limited).json()
    assert (run["on_github_runners"], run["github_run"], run["url"]) == (True, 730, f"{ON_GITHUB}/730")
    assert [job["github_job"] for job in run["jobs"]] == [None, 91]
    assert served.http.get(f"/api/v1/runs/{served.failed_start.run}", headers=limited).status_code == 404
    refused = served.http.post(f"{path}/rerun", json={}, headers=limited)
    assert refused.is_client_error and f"{ON_GITHUB}/730" in refused.text


def test_the_commands_say_where_only_github_can_act(served):
    stoker, run = served.stoker, served.failed.run
    assert "Runners for 'gpu' that have no job" in stoker("runs").text
    assert stoker("show", "--json").json["github_run"] == 731
    for command in ("show", "logs", "cancel"):
        assert f"{ON_GITHUB}/730" in stoker(command, run).text
    assert f"re-run it at {ON_GITHUB}/730" in stoker("rerun", run, status=2).text
    assert "newly failing" in stoker("diff", served.passed.run, run).text.replace("_", " ")


def test_the_verdicts_follow_githubs_default_branch_without_a_clone(served):
    benchmarks = served.stoker("bench", "--json", status=1).json
    assert (benchmarks["branch"], [one["bad"] for one in benchmarks["incidents"]]) == ("trunk", [full(run_id=689).sha])
    assert "test_mul" in served.stoker("tests", status=1).text
    assert served.stoker("usage", "--json").json["total"]["jobs"] == 38
