"""From a verdict, a cell or a point to the jobs behind it, and what an anonymous viewer gets of them."""

import json
import re
import time

import pytest
from support.box import Box
from support.crawling import link, links, settled, words
from support.server import NAME, Server

from stoker.results.environment import Environment, EnvironmentChange, Inventory
from stoker.results.model import JobObservation, Measurement, ParsedReport
from stoker.server.web.views.labels import distinct_labels
from stoker.server.web.views.links import web_address
from stoker.store.results.bisections import BisectionRecord, BisectionResult, TryRecord

ODD = "odd/names"
ODD_TESTS = [
    "a/b.py::t[50% #1?x=y&z] ",
    "<script>alert(1)</script>",
    "测试 ✓",
    *(f"{'x' * 3000}{n}{'y' * 3000}" for n in "12"),
]
BROKEN = [*ODD_TESTS, *(f"test_gemm[{size}]" for size in range(55))]
ANONYMOUS = {"X-Forwarded-For": "192.0.2.1"}


def sha(number):
    return f"{number + 1:040x}"[::-1]


@pytest.fixture(scope="module")
def ingested(lab):
    """Results of another CI. Commit 20 broke 60 tests and slowed two benchmarks, and a busier branch has neither."""
    with lab.store() as store, store.database.transaction():
        for number in range(64):
            on_main, report = number < 24, ParsedReport(digest="1")
            is_broken, is_early = on_main and number >= 20, on_main and 2 < number < 15
            report.add("test_old", "failed" if is_early else "passed", 0.5, "fixed long ago")
            for name in BROKEN:
                report.add(name, "failed" if is_broken else "passed", 0.25, f"<b>wrong</b> at {number}")
            value = (6 if on_main and number >= 16 else 5) + number % 3 / 100
            report.measurements = [Measurement(name, value, "ms", "lower") for name in ("gemm #1 <i>", "scan")]
            job = JobObservation(project=ODD, source=f"ingest:{number}", time=time.time() - 9000 + number, job="a & b")
            job.commit, job.branch, job.machine = sha(number), "main" if on_main else "busy/#1", f"rig {number % 2}"
            job.conclusion = "failure" if is_broken or is_early else "success"
            job.title, job.author = f"Change <{number}>", "Ada"
            job.url = "javascript:alert(1)" if number % 2 else "https://ci.example.org/1?a=b"
            store.results.add(job, [report])
    return lab


def test_one_commit_is_one_finding_and_every_link_of_the_tests_page_has_evidence(ingested):
    page = settled(ingested, f"/tests?project={ODD}")
    assert words(page).count("broken, suspected") == 1 and "60 tests" in words(page) and "<script>alert" not in page
    rows = re.findall(r'<th scope="row".*?<code>(.*?)</code>', page, re.S)
    assert len(set(rows)) == len(rows) and max(map(len, rows)) < 150 and rows.index("test_old") >= 40
    addresses = {address for _, address in links(page)}
    one_of_each_kind = {re.sub(r"/tests/\d\d+", "", address): address for address in sorted(addresses)}
    for address in one_of_each_kind.values():
        shown = ingested.http.get(address).raise_for_status().text
        assert 'class="results"' in shown and "<script>alert" not in shown and "<b>wrong" not in shown, address
        assert "failed=true" not in address or re.search("wrong|fixed long ago", shown)
    first = ingested.http.get(link(page, "First failure")).text
    assert "60 failed" in words(first) and "<b>wrong</b> at 20" in words(first)
    assert link(first, "Open in the CI") == "https://ci.example.org/1?a=b"
    assert "javascript" not in ingested.http.get(link(ingested.http.get(link(page, "Last good")).text, "a & b")).text
    assert "No machine stands out" in settled(ingested, "/tests", params={"project": ODD, "branch": "busy/#1"})


def test_a_search_finds_any_test_and_its_history_comes_in_pages(ingested):
    for name in ODD_TESTS:
        query = {"project": ODD, "search": name}
        (found,) = ingested.http.get("/api/v1/tests", params=query).json()["tests"]
        ((_, address),) = links(ingested.http.get("/tests", params=query).text)
        assert found["test"] == name and address.startswith(f"/tests/{found['test_id']}?")
    assert "broken, suspected" in settled(ingested, address)
    assert ingested.http.get("/api/v1/tests", params={"project": ODD, "search": "GEMM[*4]"}).json()["matches"] == 6
    path, query = f"/api/v1/tests/{found['test_id']}", {"project": ODD, "failed": "true", "limit": 3}
    first = ingested.http.get(path, params=query).json()
    last = ingested.http.get(path, params=query | {"before": first["next"]}).json()
    assert [
        (one["commit"], one["machine"], one["seconds"], one["message"]) for one in first["history"] + last["history"]
    ] == [(sha(number), f"rig {number % 2}", 0.25, f"<b>wrong</b> at {number}") for number in (23, 22, 21, 20)]
    assert last["next"] is None and [one["label"] for one in first["verdicts"]] == ["broken, suspected"]
    for missing in (
        f"/tests/999?project={ODD}",
        "/tests/x",
        "/results/99999",
        "/bisections/99",
        "/diff?before=1&after=999",
    ):
        assert ingested.http.get(missing).status_code == 404


def test_imported_jobs_are_found_by_their_titles(ingested):
    page = ingested.http.get("/", params={"project": ODD, "search": "change <20>"}).text
    assert re.findall(r"Change \S+ · authored by Ada", words(settled(ingested, link(page, "the results")))) == [
        "Change <20> · authored by Ada"
    ]


def test_benchmarks_follow_the_default_branch_and_open_to_their_values(ingested):
    page = settled(ingested, f"/benchmarks?project={ODD}")
    assert words(page).count(", suspected") == 1 and "2 benchmarks" in words(page) and 'value="busy/#1"' in page
    assert f"stoker bisect FILE --good {sha(15)[:10]} --bad {sha(16)[:10]}" in words(page)
    assert re.findall(r"[\d.]+ ms", words(ingested.http.get(link(page, "gemm #1 <i>")).text)) == ["6.01 ms", "5 ms"]
    path, _, anchor = link(page, "5.01 ms").partition("#")
    assert re.search(rf'id="{anchor}".*?gemm #1.*?5.01 ms', ingested.http.get(path).text, re.S)
    busy = ingested.http.get("/api/v1/benchmarks", params={"project": ODD, "branch": "busy/#1"}).json()
    assert (busy["branch"], busy["incidents"], len(busy["series"][0]["points"])) == ("busy/#1", [], 40)
    assert ingested.http.get(f"/api/v1/blame?project={ODD}&branch=gone").status_code == 404
    assert "no results on the branch gone" in words(settled(ingested, f"/benchmarks?project={ODD}&branch=gone"))


def test_a_failed_job_leads_to_its_line_its_last_pass_and_what_changed(lab, start):
    (job,) = (job["job_id"] for job in lab.failed["jobs"] if job["conclusion"] == "failure")
    page = settled(lab, f"/jobs/{job}/tests")
    assert "Ran with" in words(page) and 'id="environment"' in lab.http.get(link(page, "All versions")).text
    assert link(page, "The last pass") in [f"/jobs/{job['job_id']}" for job in lab.passed["jobs"]]
    changed = words(settled(lab, link(page, "What changed since")))
    assert "Fuse softmax into the attention kernel" in changed and "newly failing" in changed
    assert "0.31 exceeds" in settled(lab, link(page, "This test's history"))
    run, job = start("seq 5; echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1")
    lab.wait(run)
    address = link(settled(lab, f"/runs/{run}"), "The line in the log")
    assert re.search(rf'id="{address.partition("#")[2]}"[^\n]*CUDA out of memory', lab.http.get(address).text)


@pytest.fixture(scope="module")
def public(tmp_path_factory, preloaded):
    """A public repository with one failed run. All that is planted beside it has "hidden" in its text."""
    box = Box(tmp_path_factory.mktemp("public"), preloaded)
    box.steps(
        """- run: echo '<testsuite><testcase name="test_open"><failure/></testcase></testsuite>' > j.xml; exit 1"""
    )
    try:
        with Server(box, repo="public = true") as server:
            run = server.wait(*server.push())
            with server.store() as store:
                _plant_hidden(store, run)
            yield server
    finally:
        box.close()


def _plant_hidden(store, run):
    (served,) = store.observations.latest(NAME)
    store.environments.save(served, Environment((Inventory("image", {"hidden/image": "1"}),)))
    for source, by_hand in (("ingest:1", False), ("stoker:901", True), ("stoker:902", False)):  # the last lost its run
        job = JobObservation(project=NAME, source=source, time=time.time(), by_hand=by_hand, conclusion="failure")
        job.commit, job.branch, job.machine = run["sha"], "hidden-branch", "hidden-machine"
        report = ParsedReport(digest="1", measurements=[Measurement("hidden-benchmark", 1, "ms", "lower")])
        for name in ("test_open", "test_hidden"):
            report.add(name, "failed", 1, "hidden-message")
        store.results.add(job, [report])
    change = EnvironmentChange("image", "hidden/image", "0", "1")
    moved = BisectionResult("environment", f"Since then, {change.describe()}.", 0.99, environment=(change,))
    about = {"project": NAME, "file": run["file"], "job": "a", "good": sha(0), "bad": run["sha"]}
    store.bisections.create(
        BisectionRecord(**about, served=True, test="test_open", result=moved), store.runs.request(1)
    )
    store.bisections.create(BisectionRecord(**about, test="hidden", owner="a killed command"), b"{}")
    store.bisections.save_try(TryRecord(bisection=1, sha=run["sha"], run=902, job=902, outcome="failed"))


def test_an_anonymous_viewer_sees_only_the_results_of_runs_that_they_may_open(public):
    shared = [
        "/runs/1",
        "/jobs/1",
        "/tests",
        "/tests/0",
        "/tests?search=test",
        "/results",
        "/results/1",
        "/bisections/1",
    ]
    shared += [f"/api/v1{path}" for path in ("/jobs/1", "/tests", "/tests/0", "/bisections/1", "/benchmarks")]
    for path in shared:
        pages = [settled(public, path, headers=headers) for headers in ({}, ANONYMOUS)]
        assert [bool(re.search("hidden[-/]|test.hidden", page)) for page in pages] == [True, False], path
    assert "confirmed cause: the environment" in public.http.get("/runs/1", headers=ANONYMOUS).text
    assert public.http.get("/api/v1/jobs/1").json()["ran_with"]
    assert public.http.get("/api/v1/runs/1", headers=ANONYMOUS).json()["bisections"] == [1]
    with public.store() as store:
        private = [f"/results/{job.id}" for job in store.observations.latest(NAME)[1:]]
    private += ["/tests/1", "/api/v1/tests/1", "/bisections/2"]
    private += ["/api/v1/bisections/2", "/diff?before=1&after=1", "/api/v1/blame?branch=hidden-branch"]
    for path in private:
        assert [public.http.get(path, headers=headers).status_code for headers in ({}, ANONYMOUS)] == [200, 401], path
    assert "Its run has been deleted" in public.http.get(link(public.http.get("/bisections/1").text, "Try 1")).text
    assert "ended before it had a result" in public.http.get("/bisections/2").text


def test_followers_share_an_update_only_with_those_who_may_see_the_same(public):
    updates = [public.http.get("/jobs/1", headers={"Stoker-Refresh": "1"} | more).text for more in ({}, ANONYMOUS)]
    assert ["hidden/image" in page for page in updates] == [True, False]
    ended = {"Cookie": f"stoker-{public.port}=revoked"} | ANONYMOUS
    assert "Your sign-in has ended" in public.http.get("/events", headers=ended).text


def test_an_anonymous_viewer_sees_no_inputs(public):
    with public.store() as store:
        request = json.loads(store.runs.request(1)) | {"inputs": {"target": "hidden-host"}}
        store.runs.replace_request(1, json.dumps(request).encode())
    for path in ("/runs/1", "/api/v1/runs/1", "/api/v1/runs"):
        assert ["hidden-host" in public.http.get(path, headers=more).text for more in ({}, ANONYMOUS)] == [True, False]


def test_labels_keep_what_tells_names_apart():
    middle = [
        f"{'a' * 200}{one}{'b' * 200}{other}{'c' * 200}" for one in ("fp16", "bf16") for other in ("-12-", "-34-")
    ]
    labels = distinct_labels([*middle, "a" * 500, "a" * 501, "short", "short "])
    assert len(set(labels.values())) == 8 and max(map(len, labels.values())) < 150
    assert "bf16" in labels[middle[3]] and "-34-" in labels[middle[3]] and labels["short"].startswith("short")


@pytest.mark.parametrize(
    "url", ["javascript:alert(1)", "//a.example", "http://[", "https://a@b.example", "http://a\\b", ""]
)
def test_only_a_plain_web_address_becomes_a_link(url):
    assert web_address(url) == ""
