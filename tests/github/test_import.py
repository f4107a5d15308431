"""`stoker import`: jobs, attempts and resuming."""

import random
import signal
import threading
import time

import pytest
from support.github import TOKEN, GitHub, Reply, refusal
from support.github_history import junit
from support.sandbox import PATIENCE

from stoker.store.maintenance.retention import collect
from stoker.store.store import Store

HOSTED = {"runner": "GitHub Actions 12", "labels": ["ubuntu-latest"]}


def outcomes(stored):
    return [(one.job, one.attempt, one.machine, one.conclusion) for one, _ in stored()]


def test_each_try_is_stored_once_with_where_it_ran(github, importing, stored):
    run = github.run(workflow="gpu.yml")
    kept = [run.job("build", end=60, **HOSTED), run.job("docs", "gpu-3", "failure", start=1)]
    failed = run.job("test", "gpu-1", "failure", start=60)
    run.job("deploy", None, "skipped")
    run.job("waited in vain", None, "failure")
    kept = run.rerun(keep=kept)
    run.job("test", "gpu-2", "failure")
    run.rerun(keep=kept)
    run.job("test", "gpu-2")
    github.run(conclusion="skipped")
    document = importing()
    assert outcomes(stored) == [
        ("build", 1, "", "success"),
        ("docs", 1, "gpu-3", "failure"),
        ("test", 1, "gpu-1", "failure"),
        ("test", 2, "gpu-2", "failure"),
        ("test", 3, "gpu-2", "success"),
    ]
    one = stored()[2][0]
    assert (one.workflow, one.run, one.url) == (".github/workflows/gpu.yml", str(run.id), failed["html_url"])
    assert (one.commit, one.commit_time, one.branch, one.time) == (run.sha, run.created - 60, "main", run.created + 60)
    assert (one.hardware, one.failed_step) == ("gfx1201", "Run the tests")
    assert (document["jobs"], document["complete"], document["requests"]) == (5, True, 3)


def test_a_time_out_is_a_failure_and_a_forks_branch_is_its_own(github, importing, stored):
    run = github.run(head="visitor/kernels")
    run.job("hung", conclusion="cancelled", says=["The job has exceeded the maximum execution time of 5m0s"])
    run.job("superseded", conclusion="cancelled", start=1, says=["The operation was canceled."])
    run.job("brief", conclusion="cancelled", start=2, end=30)
    importing()
    assert [(one.conclusion, one.branch) for one, _ in stored()] == [
        (conclusion, "visitor:main") for conclusion in ("failure", "cancelled", "cancelled")
    ]
    assert len(github.asked("/annotations")) == 2


def test_the_next_import_reads_only_what_is_new(github, importing, stored):
    old, done, rerun, going = (github.run(days) for days in (60, 3, 2, 1))
    stuck = github.run(40, status="waiting")
    going.body["status"] = "in_progress"
    for run in (old, done, going):
        run.job()
    kept = rerun.job("build")
    rerun.job(conclusion="failure")
    assert importing()["runs"] == {"imported": 3, "known": 0, "unfinished": 2, "failed": 0}
    rerun.rerun(keep=[kept])
    rerun.job(runner="gpu-2")
    going.finish()
    stuck.finish()
    stuck.job()
    (new := github.run(0.5)).job()
    github.requests.clear()
    second = importing()
    assert (second["jobs"], second["runs"]["known"]) == (4, 1)  # the oldest can change no more, so it is not listed
    assert [int(one.path.split("/")[-2]) for one in github.asked("/jobs")] == [new.id, going.id, rerun.id, stuck.id]
    assert (importing()["requests"], len(stored())) == (1, 8)


def test_a_rerun_that_starts_during_the_import_is_read_later(github, importing, stored):
    run = github.run()
    run.job(conclusion="failure")
    github.fault("/jobs", lambda _: run.rerun() or (run.job(conclusion=None) and None))
    assert importing()["runs"]["unfinished"] == 1
    run.jobs.pop()
    run.job()
    importing()
    assert outcomes(stored) == [("test", 1, "gpu-1", "failure"), ("test", 2, "gpu-1", "success")]


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_import_goes_on_where_it_was(box, github, importing, stored, sent, status):
    runs = [github.run(days) for days in (1, 2, 3)]
    for run in runs:
        run.job()
        last = run.artifact("results", {"junit.xml": junit(add=True)})
    reached, ended = threading.Event(), threading.Event()
    github.fault(f"/blobs/{last['id']}", lambda _: reached.set() or (ended.wait(PATIENCE) and None))
    started = box.start("import", "acme/kernels", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert reached.wait(PATIENCE)
    started.process.send_signal(sent)
    assert ("run the same command again" in started.finish(status).out) == (sent == signal.SIGINT)
    ended.set()
    assert importing()["runs"] == {"imported": 1, "known": 2, "unfinished": 0, "failed": 0}
    assert [tests for _, tests in stored()] == [{"add": (1, 0)}] * 3
    assert len(github.downloads) == 4


def test_rate_limits_are_waited_out_or_end_the_import(box, github, importing, stored):
    for days in range(1, 6):
        github.run(days).job()
    github.limit = 5
    first = importing("--no-wait")
    assert (first["complete"], first["jobs"], len(github.requests)) == (False, 2, 5)
    assert "rate limit of 5 requests an hour" in first["warnings"][0]
    github.limit = 5000
    github.fault("/jobs", refusal(403, "API rate limit exceeded", x_ratelimit_remaining=0, x_ratelimit_reset=1))
    result = box.stoker("import", "acme/kernels")
    assert "Run 1 of 5" in result.err
    refused, repeated = github.asked("/jobs")[2:4]
    assert repeated.time - refused.time >= 1
    assert len(stored()) == 5


def test_a_run_that_github_fails_to_give_holds_up_no_other(github, importing, stored):
    broken, deleted, fine = github.run(40), github.run(41), github.run(42)
    odd = github.run(43)
    github.fault(f"/{odd.id}/jobs", Reply(200, b"<html>Sign in to the proxy</html>"))
    for run in (broken, deleted, fine):
        run.job()
    github.fault(f"/{broken.id}/jobs", *[refusal(502, "Server Error", retry_after=0)] * 12)
    github.fault(f"/{deleted.id}/", lambda _: github.runs.remove(deleted))
    first = importing(status=3)
    assert (first["complete"], first["runs"]["failed"], first["jobs"]) == (False, 2, 1)
    assert f"run {broken.id} is left" in first["warnings"][0]
    assert importing()["complete"]
    assert [one.run for one, _ in stored()] == [str(fine.id), str(broken.id)]


def test_an_outage_ends_the_import(github, importing):
    for days in range(1, 6):
        github.run(days).job()
    github.fault("/artifacts", *[refusal(503, "Service Unavailable", retry_after=0)] * 99)
    assert "is kept" in importing(status=3)["error"]["hint"]
    assert len({request.path for request in github.asked("/artifacts")}) == 3


def test_a_narrow_import_can_be_widened(github, importing, stored):
    github.run(50, workflow="gpu #1.yml", branch="a&b=c").job("chosen")
    github.run(51, workflow="gpu #1.yml").job("other branch")
    github.run(52, branch="a&b=c").job("other workflow")
    github.run(200).job("old")
    importing("--workflow", ".github/workflows/gpu #1.yml", "--branch", "a&b=c")
    assert [one.job for one, _ in stored()] == ["chosen"]
    assert importing()["jobs"] == 2
    assert importing("--days", "365")["jobs"] == 1


def test_what_gc_removed_can_be_imported_again(box, github, importing, stored):
    for days in (1, 50):
        run = github.run(days)
        run.job()
        run.artifact("results", {"junit.xml": junit(add=True)})
    importing()
    with Store(box.store) as store:
        collect(store, time.time(), 90, cache_days=7, results_days=10)
    assert len(stored()) == 1
    assert importing()["runs"]["imported"] == 1
    assert [tests for _, tests in stored()] == [{"add": (1, 0)}] * 2


def test_it_says_when_machines_are_unknowable(box, github, importing, stored):
    for n in range(6):
        run = github.run(1 + n)
        run.job("lint", **HOSTED)
        run.job("test", f"node{n % 2}-runner-x{n}k2p", labels=["h100"])
    text = box.stoker("import", "acme/kernels").out
    assert "unknowable for 12 jobs" in text
    assert "6 jobs on h100: one-shot runner names" in text
    assert "6 jobs on ubuntu-latest: GitHub's hosted runners" in text
    assert {one.machine for one, _ in stored()} == {""}
    importing("--machine", r"^(node\d+)-")
    later = importing()
    assert (later["machines"], [group["reason"] for group in later["unknowable"]]) == (["node0", "node1"], ["hosted"])
    assert {one.machine for one, _ in stored()} == {"", "node0", "node1"}


def test_an_enterprise_server(box, github, stored):
    server = GitHub(prefix="/api/v3")
    server.private = True
    run = server.run()
    for n in range(101):
        run.job(f"leg {n}")
    box.env |= {"GH_ENTERPRISE_TOKEN": f"{TOKEN}\r\n", "GITHUB_TOKEN": "for-another-host"}
    wrong = box.stoker("import", "acme/kernels", "--api-url", server.api.removesuffix("/api/v3"), status=2)
    box.stoker("import", "git@github.invalid:Acme/Kernels.git", "--api-url", f"{server.api}/")
    server.close()
    assert "/api/v3" in wrong.err
    assert (len(stored()), github.requests) == (101, [])


@pytest.mark.parametrize(
    ("arguments", "token", "words"),
    [
        (["acme/kernels"], "", "set GITHUB_TOKEN if it is private"),
        (["acme/kernels"], "stale", "401: Bad credentials"),
        (["acme/kernels", "--workflow", "absent.yml"], TOKEN, "no workflow file absent.yml in acme/kernels"),
        (["acme/.."], TOKEN, "give it as OWNER/REPO"),
        (["acme/kernels", "--machine", "("], TOKEN, "not a regular expression"),
    ],
)
def test_mistakes_are_explained(box, github, arguments, token, words):
    github.private, box.env["GITHUB_TOKEN"] = True, token
    assert words in box.stoker("import", *arguments, status=2).err


@pytest.mark.parametrize("with_reports", [False, True])
def test_blame_names_the_bad_runner_of_an_imported_history(box, github, importing, with_reports):
    """One runner of four fails half of its jobs. A broken commit is run again and again on a good one."""
    chance = random.Random(1)
    for n in range(80):
        run = github.run(41 - n / 2)
        kept = run.job("lint", end=20, **HOSTED)
        for attempt in range(6):
            runner = "gpu-0" if n == 30 else f"gpu-{chance.randrange(4)}"
            tests = {"add": n != 30, "matmul": runner != "gpu-2" or chance.random() < 0.5}
            run.job("test", runner, "success" if all(tests.values()) else "failure")
            if with_reports:
                run.artifact("results", {"junit.xml": junit(**tests)})
            if all(tests.values()) or attempt == 5:
                break
            (kept,) = run.rerun(keep=[kept])
    assert importing()["machines"] == ["gpu-0", "gpu-1", "gpu-2", "gpu-3"]
    box.git("remote", "add", "origin", "git@github.invalid:acme/kernels.git")
    verdicts = box.stoker("blame", "--json", status=1).json
    assert [one["machine"] for one in verdicts["bad_machines"]] == ["gpu-2"]
    if with_reports:
        assert "gpu-2" in box.stoker("tests", "--history", "matmul", status=None).out
