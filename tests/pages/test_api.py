"""The JSON API, the metrics and the badge."""

from xml.etree import ElementTree

import jsonschema
import pytest
from support.box import until

from stoker.store.results.bisections import BisectionRecord, TryRecord


def test_every_operation_answers_as_it_is_described(lab, start):
    described = lab.http.get("/openapi.json").json()
    untried = {(method, path) for path, methods in described["paths"].items() for method in methods}

    def call(method, template, body=None, **values):
        template = f"/api/v1{template}"
        reply = lab.http.request(method, template.format(**values), json=body, headers=lab.writer)
        responses = described["paths"][template][method]["responses"]
        ((kind, content),) = responses[str(reply.status_code)]["content"].items()
        untried.discard((method, template))
        assert reply.headers["content-type"].startswith(kind)
        if kind != "application/json":
            return reply.content
        jsonschema.validate(reply.json(), content["schema"] | {"components": described["components"]})
        return reply.json()

    run = call("get", "/runs/{run}", run=lab.failed["id"])
    (job,) = (item for item in run["jobs"] if item["conclusion"] == "failure")
    assert job["likely_cause"]["sentence"] and lab.failed["id"] in [item["id"] for item in call("get", "/runs")["runs"]]
    assert call("get", "/jobs/{job}", job=job["job_id"])["checks"]
    assert call("get", "/jobs/{job}/tests", job=job["job_id"])["failed"] == 1
    assert b"FAILED" in call("get", "/jobs/{job}/log", job=job["job_id"])
    (artifact,) = call("get", "/runs/{run}/artifacts", run=run["id"])["artifacts"]
    assert call("get", "/runs/{run}/artifacts/{artifact}", run=run["id"], artifact=artifact["id"]).startswith(b"PK")
    assert [item["machine"] for item in call("get", "/blame")["bad_machines"]] == ["rig-4"]
    assert [item["benchmark"] for item in call("get", "/benchmarks")["regressions"]] == ["gemm 4096"]
    assert call("get", "/usage")["total"]["gpu_hours"] > 0
    failure = call("get", "/jobs/{job}/tests", job=job["job_id"])["failures"][0]
    assert {key: failure[key] for key in ("test_id", "test")} in call("get", "/tests")["tests"]
    assert job["job_id"] in [
        item["job_id"] for item in call("get", "/tests/{test}", test=failure["test_id"])["history"]
    ]
    with lab.store() as store:
        bisection = BisectionRecord(project="acme/old", file="ci.yml", job="test", good="a", bad="b")
        store.bisections.create(bisection, b"")
        store.bisections.save_try(TryRecord(bisection=bisection.id, sha="a", outcome="passed"))
    assert call("get", "/bisections/{bisection}", bisection=bisection.id)["runs"][0]["outcome"] == "passed"
    assert len(call("get", "/fleet")["gpus"]) == 4 and call("get", "/events")["events"]
    assert [item["name"] for item in call("get", "/workflows")["workflows"]] == ["Tune"]

    request_body = {"workflow": "Tune", "inputs": {"script": "[ $GITHUB_RUN_ATTEMPT = 2 ] || sleep 600", "size": 2}}
    new = call("post", "/dispatches", request_body)["id"]
    until(lambda: call("get", "/queue")["running"], "the job")
    call("post", "/runs/{run}/cancel", run=new)
    assert lab.wait(new)["conclusion"] == "cancelled"
    assert call("post", "/runs/{run}/rerun", {"failed_only": True}, run=new)["attempt"] == 2
    assert lab.wait(new)["conclusion"] == "success"
    (held,) = lab.pull_request({"other": "x"}, number=7, fork="visitor/kernels")
    commit = call("get", "/runs/{run}", run=held)["commit_to_approve"]
    assert call("post", "/runs/{run}/approve", {"commit": commit}, run=held) == {"runs": [held]}
    lab.stoker("quarantine", "add", "renderD130", "--reason", "a trial")
    assert call("post", "/gpus/{gpu}/release", gpu="renderD130") == {"released": ["renderD130"]}
    for action in ("drain", "resume", "quarantine", "release"):
        assert call("post", f"/fleet/{action}", body={"machine": "local", "gpus": ["renderD130"]})["messages"]
    assert untried == set()


@pytest.mark.parametrize(
    ("request_line", "body", "status", "words"),
    [
        ("GET /api/v1/runs/99999999999999999999999", None, 404, "there is no run"),
        ("GET /api/v1/runs?limit=0", None, 400, "from 1 to 100"),
        ("GET /api/v1/runs?state=red", None, 400, "choose from"),
        ("GET /api/v1/nothing", None, 404, "no such address"),
        ("DELETE /api/v1/runs/1", None, 405, "does not take DELETE"),
        ("POST /api/v1/runs/1/cancel", b"", 409, "already ended"),
        ("POST /api/v1/dispatches", b"\xff{", 400, "cannot be read"),
        ("POST /api/v1/dispatches", b'{"workflow": "tune"}', 409, "script"),
        ("POST /api/v1/dispatches", b" " * 300_000, 413, "256 KiB"),
        ("POST /api/v1/gpus/--all/release", b"", 404, "--all"),
        ("POST /api/v1/gpus/renderD1300/release", b"", 404, "did you mean 'renderD130'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_an_error_that_says_why(lab, request_line, body, status, words):
    reply = lab.http.request(*request_line.split(), content=body, headers=lab.writer)
    assert (reply.status_code, words in " ".join(reply.json()["error"].values())) == (status, True), reply.text


def test_schemas_keep_their_published_names(lab):
    described = lab.http.get("/openapi.json").json()
    assert {"Run", "Job", "JobInFull", "Gpu", "Event", "Error"} <= described["components"]["schemas"].keys()
    assert described["components"]["schemas"]["Run"]["properties"]["jobs"]["items"] == {
        "$ref": "#/components/schemas/Job"
    }


def test_runs_come_in_pages(lab):
    query = {"file": ".github/workflows/ci.yml", "event": "push", "limit": 3}
    first = lab.http.get("/api/v1/runs", params=query).json()
    last = lab.http.get("/api/v1/runs", params=query | {"before": first["next"]}).json()
    assert [item["id"] for item in first["runs"] + last["runs"]] == list(range(lab.failed["id"], 0, -1))
    assert last["next"] is None
    assert lab.http.get("/api/v1/runs", params={"search": "' OR 1 --"}).json()["runs"] == []


def test_runs_are_found_by_their_commits_and_the_command_gives_the_same_facts(lab, start):
    def found(search, **more):
        query = {"search": search, "event": "push"} | more
        return [run["display_title"] for run in lab.http.get("/api/v1/runs", params=query).json()["runs"]]

    assert found("ünal") == found("INNER LOOP") == found(lab.failed["sha"][:9]) == ["Unroll the inner loop of the scan"]
    assert (
        len(found("test")) == 4 and found("test", branch="other") == found("*") == found("[a-z]") == found("\0") == []
    )
    run = lab.wait(start("true")[0])["id"]
    served = lab.http.get(f"/api/v1/runs/{run}").json()
    (listed,) = lab.stoker("runs", "--all", "--limit", 1, "--json").json["runs"]
    assert listed.items() <= served.items() and listed["commit_message"] == lab.box.git("log", "-1", "--format=%B")
    assert (listed["display_title"], listed["author"], listed["inputs"]["size"]) == ("Tuning, take 1", "Test", 4)


def test_metrics_count_jobs_and_gpus(lab, start):
    def passed_jobs():
        return lab.metric("stoker_jobs_ended_total", project=lab.name, conclusion="success", machine_fault="false")

    before = passed_jobs()
    assert sum(lab.metric("stoker_gpus", state=state) for state in ("free", "leased", "busy", "quarantined")) == 4
    run, _ = start("mark running; await go")
    lab.box.marked("running")
    assert lab.metric("stoker_jobs", project=lab.name, status="in_progress") == 1
    lab.box.mark("go")
    lab.wait(run)
    assert passed_jobs() == before + 1
    ran = lab.metric("stoker_job_duration_seconds_count", project=lab.name)
    assert lab.metric("stoker_job_duration_seconds_bucket", project=lab.name, le="21600") == ran > before


@pytest.mark.parametrize(
    ("query", "words"), [("", ["CI", "failing"]), ("?branch=none&label=<a%26b>", ["<a&b>", "no runs"])]
)
def test_the_badge(lab, query, words):
    drawing = ElementTree.fromstring(lab.http.get(f"/badges/acme/kernels/ci.yml.svg{query}").content)
    assert [item.text for item in drawing.iter("{http://www.w3.org/2000/svg}text")] == words
