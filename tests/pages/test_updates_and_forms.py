"""What the pages show after things have changed, and what they do with a form that arrives twice."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support.box import Box, until
from support.server import NAME, Server

STEPS = """
- run: mark started $GITHUB_RUN_ID $GITHUB_RUN_ATTEMPT; echo "dump $GITHUB_RUN_ATTEMPT" > core
- {uses: actions/upload-artifact@v4, with: {name: dump, path: core}}
- run: |
    printf '::error::no \\033[1mkernel\\033[0m image\\n::warning::slow\\n'
    printf '\\033]8;;http://x\\033\\\\linked\\033]8;;\\033\\\\ text\\n'
    if [ $GITHUB_RUN_ATTEMPT != 1 ]; then await go $GITHUB_RUN_ID $GITHUB_RUN_ATTEMPT; exit; fi
    [ "${{ github.event.head_commit.message }}" != break ]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, preloaded):
    box = Box(tmp_path_factory.mktemp("answers"), preloaded)
    box.git("checkout", "-qb", "trunk")
    box.steps(STEPS, head="on: [push, workflow_dispatch]")
    box.steps("- run: 'true'", head="on: {push: {tags: ['*']}}", name="release.yml")
    box.commit()
    try:
        with Server(box) as server:
            server.writer = server.token()
            yield server
    finally:
        box.close()


def badge(server, query="", file="w.yml"):
    return re.findall(r">([^<>]+)</text>", server.http.get(f"/badges/{NAME}/{file}.svg{query}").text)[-1]


def rerun(server, run, attempt):
    server.http.post(f"/api/v1/runs/{run}/rerun", headers=server.writer).raise_for_status()
    server.box.marked(f"started {run} {attempt}")


def test_the_badge_says_failing_until_the_rerun_passes(server):
    server.wait(*server.push())
    run = server.wait(*server.push("break"))["id"]
    rerun(server, run, 2)
    assert badge(server) == badge(server, "?branch=trunk") == "failing"
    server.stoker("cancel", run)
    server.wait(run)
    assert badge(server) == "failing"
    rerun(server, run, 3)
    assert badge(server) == "failing"
    server.box.mark(f"go {run} 3")
    server.wait(run)
    assert badge(server) == "passing"


def test_the_badge_follows_the_default_branch_or_else_tags(server):
    server.wait(*server.push("break"))
    server.box.git("checkout", "-qb", "topic")
    server.wait(*server.push())
    server.box.git("tag", "v1")
    server.box.git("checkout", "-q", "trunk")
    server.send("push", {"ref": "refs/tags/v1"})
    server.settle()
    assert (badge(server), badge(server, "?branch=topic")) == ("failing", "passing")
    assert badge(server, file="release.yml") == "passing"


def test_an_earlier_attempt_still_offers_its_artifacts(server):
    def links(path):
        return re.findall(r'href="(/runs/\d+/artifacts/\d+)"', server.http.get(path).text)

    first = server.wait(*server.push("break"))
    run, job = first["id"], first["jobs"][0]["job_id"]
    (link,) = links(f"/runs/{run}")
    dump = server.http.get(link).content
    server.box.mark(f"go {run} 2")
    rerun(server, run, 2)
    server.wait(run)
    assert server.http.get(link).content == server.http.get(f"/api/v1{link}").content == dump
    assert links(f"/runs/{run}?attempt=1") == links(f"/jobs/{job}/summary") == [link]
    (newer,) = links(f"/runs/{run}")
    assert newer != link
    (listed,) = server.http.get(f"/api/v1/runs/{run}/artifacts?attempt=1").json()["artifacts"]
    assert link.endswith(f"/{listed['id']}")
    server.stoker("artifacts", run, "--attempt", 1, "--to", "earlier")
    assert (server.box.top / "earlier/dump/core").read_text() == "dump 1\n"
    assert "has no attempt 3" in server.stoker("artifacts", run, "--attempt", 3, status=2).err


def test_a_search_finds_the_text_that_the_log_shows(server):
    job = server.wait(*server.push())["jobs"][0]["job_id"]

    def found(text):
        return re.findall("<mark>(.*?)</mark>", server.http.get(f"/jobs/{job}", params={"search": text}).text)

    for text in ("Error: no kernel image", "Warning: slow", "linked text"):
        assert found(text) == [text]
    assert "Error:" in found("Error:")
    assert found("##[") == []  # It is in the file, but not on the page.


def test_the_api_includes_results_that_were_added_to_a_known_job(server):
    def ingest(benchmark):
        for commit in range(2):
            table = server.box.write("times.csv", f"benchmark,value,unit\n{benchmark},3,ms\n", server.box.top)
            about = ("--project", "acme/other", "--commit", f"{commit:040x}", "--branch", "main", "--id", commit)
            server.stoker("ingest", table, *about)
        response = server.http.get("/api/v1/benchmarks?project=acme/other").json()
        return {series["benchmark"] for series in response["series"]}

    assert ingest("gemm") == {"gemm"}
    assert ingest("scan") == {"gemm", "scan"}


@pytest.fixture
def browser(server):
    """An HTTP client that is signed in."""
    with httpx.Client(base_url=server.url, trust_env=False, timeout=90) as client:
        client.post("/sign-in", data={"token": server.writer["Authorization"].split()[1]})
        yield client


def hidden_fields(browser, page):
    return dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', browser.get(page).text))


def sent_four_times(browser, path, form):
    """Send a form three times at once, and once more afterwards. Return where they all redirect to."""
    with ThreadPoolExecutor() as threads:
        responses = list(threads.map(lambda _: browser.post(path, data=form), range(3)))
    responses.append(browser.post(path, data=form))
    (outcome,) = {(response.status_code, response.headers.get("location")) for response in responses}
    assert outcome[0] == 303
    return outcome[1]


def test_a_form_that_arrives_twice_acts_once(server, browser):
    before, choice = len(server.settle()), {"repository": NAME, "workflow": ".github/workflows/w.yml"}
    page = sent_four_times(browser, "/dispatch", hidden_fields(browser, "/dispatch") | choice)
    assert len(server.settle()) == before + 1
    run = int(page.rpartition("/")[2])
    assert sent_four_times(browser, f"{page}/rerun", hidden_fields(browser, page)) == page
    until(lambda: server.run(run)["status"] == "in_progress", "the second attempt")
    assert sent_four_times(browser, f"{page}/cancel", hidden_fields(browser, page)) == page
    assert server.wait(run)["attempt"] == 2
    assert browser.post("/dispatch", data=hidden_fields(browser, "/dispatch") | choice).headers["location"] != page
    assert sent_four_times(browser, "/sign-out", hidden_fields(browser, page)) == "/"


def test_a_form_that_names_no_workflow_is_refused(server, browser):
    server.box.steps("- run: 'true'", head="on: workflow_dispatch", name="second.yml")
    server.box.commit()
    response = browser.post("/dispatch", data={"key": hidden_fields(browser, "/dispatch")["key"]})
    assert response.status_code == 409 and "No workflow is named" in response.text


def test_a_form_that_names_only_the_commit_approves_as_the_api_does(server, browser):
    server.box.steps("- run: 'true'", job="environment: pypi", head="on: workflow_dispatch", name="publish.yml")
    commit, key = server.box.commit(), hidden_fields(browser, "/dispatch")["key"]
    page = browser.post("/dispatch", data={"key": key, "workflow": "publish.yml"}).headers["location"]
    assert browser.post(f"{page}/approve", data={"key": key, "commit": commit}).status_code == 303
    assert browser.get(f"/api/v1{page}").json()["jobs"][0]["approved_by"]
