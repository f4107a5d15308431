"""`stoker import`: jobs, attempts and resuming."""

import random
import signal
import threading
import time
import zlib

import pytest
from support.box import PATIENCE
from support.github import TOKEN, GitHub, Reply, refusal
from support.github_history import junit
from support.runner_records import FAILED, Runners, full, report

from stoker.reports.readers import format_digest
from stoker.store.maintenance.retention import remove_expired
from stoker.store.store import Store

HOSTED = {"runner": "GitHub Actions 12", "labels": ["ubuntu-latest"]}


def outcomes(stored):
    return [(job.job, job.attempt, job.machine, job.conclusion) for job, _ in stored()]


def test_each_executed_job_is_stored_once_with_its_machine(github, run_import, stored):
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
    document = run_import()
    assert outcomes(stored) == [
        ("build", 1, "", "success"),
        ("docs", 1, "gpu-3", "failure"),
        ("test", 1, "gpu-1", "failure"),
        ("test", 2, "gpu-2", "failure"),
        ("test", 3, "gpu-2", "success"),
    ]
    job = stored()[2][0]
    assert (job.workflow, job.run, job.url) == (".github/workflows/gpu.yml", str(run.id), failed["html_url"])
    assert (job.commit, job.commit_time, job.branch, job.time) == (run.sha, run.created - 60, "main", run.created + 60)
    assert (job.title, job.author) == ("A change", "")
    assert (job.hardware, job.failed_step) == ("gfx1201", "Run the tests")
    assert (document["jobs"], document["complete"], document["requests"]) == (5, True, 3)


def test_a_time_out_is_a_failure_and_a_forks_branch_is_its_own(github, run_import, stored):
    run = github.run(head="visitor/kernels")
    run.job("hung", conclusion="cancelled", annotations=["The job has exceeded the maximum execution time of 5m0s"])
    run.job("superseded", conclusion="cancelled", start=1, annotations=["The operation was canceled."])
    run.job("brief", conclusion="cancelled", start=2, end=30)
    run_import()
    assert [(job.conclusion, job.branch) for job, _ in stored()] == [
        (conclusion, "visitor:main") for conclusion in ("failure", "cancelled", "cancelled")
    ]
    assert len(github.asked("/annotations")) == 2


def test_the_next_import_reads_only_what_is_new(github, run_import, stored):
    old, done, rerun, going = (github.run(days) for days in (60, 3, 2, 1))
    stuck = github.run(40, status="waiting")
    going.body["status"] = "in_progress"
    for run in (old, done, going):
        run.job()
    kept = rerun.job("build")
    rerun.job(conclusion="failure")
    assert run_import()["runs"] == {"imported": 3, "known": 0, "unfinished": 2, "failed": 0}
    rerun.rerun(keep=[kept])
    rerun.job(runner="gpu-2")
    going.finish()
    stuck.finish()
    stuck.job()
    new = github.run(0.5)
    new.job()
    github.requests.clear()
    second = run_import()
    assert (second["jobs"], second["runs"]["known"]) == (4, 1)  # the oldest can change no more, so it is not listed
    assert [int(request.path.split("/")[-2]) for request in github.asked("/jobs")] == [
        new.id,
        going.id,
        rerun.id,
        stuck.id,
    ]
    assert (run_import()["requests"], len(stored())) == (1, 8)


def test_a_rerun_that_starts_during_the_import_is_read_later(github, run_import, stored):
    run = github.run()
    run.job(conclusion="failure")

    def start_rerun(_):
        run.rerun()
        run.job(conclusion=None)

    github.fault("/jobs", start_rerun)
    assert run_import()["runs"]["unfinished"] == 1
    run.jobs.pop()
    run.job()
    run_import()
    assert outcomes(stored) == [("test", 1, "gpu-1", "failure"), ("test", 2, "gpu-1", "success")]


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_import_resumes(box, github, run_import, stored, sent, status):
    runs = [github.run(days) for days in (1, 2, 3)]
    for run in runs:
        run.job()
        last = run.artifact("results", {"junit.xml": junit(add=True)})
    reached, ended = threading.Event(), threading.Event()

    def stall(_):
        reached.set()
        ended.wait(PATIENCE)

    github.fault(f"/blobs/{last['id']}", stall)
    started = box.start("import", "acme/kernels", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert reached.wait(PATIENCE)
    started.process.send_signal(sent)
    assert ("run the same command again" in started.finish(status).out) == (sent == signal.SIGINT)
    ended.set()
    assert run_import()["runs"] == {"imported": 1, "known": 2, "unfinished": 0, "failed": 0}
    assert [tests for _, tests in stored()] == [{"add": (1, 0)}] * 3
    assert len(github.downloads) == 4


def test_rate_limits_are_waited_out_or_end_the_import(box, github, run_import, stored):
    for days in range(1, 6):
        github.run(days).job()
    github.limit = 5
    first = run_import("--no-wait")
    assert (first["complete"], first["jobs"], len(github.requests)) == (False, 2, 5)
    assert "rate limit of 5 requests an hour" in first["warnings"][0]
    github.limit = 5000
    github.fault("/jobs", refusal(403, "API rate limit exceeded", x_ratelimit_remaining=0, x_ratelimit_reset=1))
    result = box.stoker("import", "acme/kernels")
    assert "Run 1 of 5" in result.err
    refused, repeated = github.asked("/jobs")[2:4]
    assert repeated.time - refused.time >= 1
    assert len(stored()) == 5


def test_a_run_that_github_fails_to_return_does_not_block_the_others(github, run_import, stored):
    broken, deleted, fine = github.run(40), github.run(41), github.run(42)
    odd = github.run(43)
    github.fault(f"/{odd.id}/jobs", Reply(200, b"<html>Sign in to the proxy</html>"))
    for run in (broken, deleted, fine):
        run.job()
    github.fault(f"/{broken.id}/jobs", *[refusal(502, "Server Error", retry_after=0)] * 12)
    github.fault(f"/{deleted.id}/", lambda _: github.runs.remove(deleted))
    first = run_import(status=3)
    assert (first["complete"], first["runs"]["failed"], first["jobs"]) == (False, 2, 1)
    assert f"run {broken.id} is left" in first["warnings"][0]
    assert run_import()["complete"]
    assert [job.run for job, _ in stored()] == [str(fine.id), str(broken.id)]


def test_an_outage_ends_the_import(github, run_import):
    for days in range(1, 6):
        github.run(days).job()
    github.fault("/artifacts", *[refusal(503, "Service Unavailable", retry_after=0)] * 99)
    assert "is kept" in run_import(status=3)["error"]["hint"]
    assert len({request.path for request in github.asked("/artifacts")}) == 3


def test_a_narrow_import_can_be_widened(github, run_import, stored):
    github.run(50, workflow="gpu #1.yml", branch="a&b=c").job("chosen")
    github.run(51, workflow="gpu #1.yml").job("other branch")
    github.run(52, branch="a&b=c").job("other workflow")
    github.run(200).job("old")
    run_import("--workflow", ".github/workflows/gpu #1.yml", "--branch", "a&b=c")
    assert [job.job for job, _ in stored()] == ["chosen"]
    assert run_import()["jobs"] == 2
    assert run_import("--days", "365")["jobs"] == 1


def test_what_gc_removed_can_be_imported_again(box, github, run_import, stored):
    for days in (1, 50):
        run = github.run(days)
        run.job()
        run.artifact("results", {"junit.xml": junit(add=True)})
    run_import()
    with Store(box.store) as store:
        remove_expired(store, time.time(), 90, cache_days=7, results_days=10)
    assert len(stored()) == 1
    assert run_import()["runs"]["imported"] == 1
    assert [tests for _, tests in stored()] == [{"add": (1, 0)}] * 2


def test_the_summary_says_when_machines_are_unknowable(box, github, run_import, stored):
    for n in range(6):
        run = github.run(1 + n)
        run.job("lint", **HOSTED)
        run.job("test", f"node{n % 2}-runner-x{n}k2p", labels=["h100"])
    text = box.stoker("import", "acme/kernels").out
    assert "unknowable for 12 jobs" in text
    assert "6 jobs on h100: one-shot runner names" in text
    assert "6 jobs on ubuntu-latest: GitHub's hosted runners" in text
    assert {job.machine for job, _ in stored()} == {""}
    run_import("--machine", r"^(node\d+)-")
    later = run_import()
    assert (later["machines"], [group["reason"] for group in later["unknowable"]]) == (["node0", "node1"], ["hosted"])
    assert {job.machine for job, _ in stored()} == {"", "node0", "node1"}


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
def test_blame_names_the_bad_runner_of_an_imported_history(box, github, run_import, with_reports):
    """One runner of four fails half of its jobs. A broken commit is run again and again on a good one."""
    rng = random.Random(1)
    for n in range(80):
        run = github.run(41 - n / 2)
        kept = run.job("lint", end=20, **HOSTED)
        for attempt in range(6):
            runner = "gpu-0" if n == 30 else f"gpu-{rng.randrange(4)}"
            tests = {"add": n != 30, "matmul": runner != "gpu-2" or rng.random() < 0.5}
            run.job("test", runner, "success" if all(tests.values()) else "failure")
            if with_reports:
                run.artifact("results", {"junit.xml": junit(**tests)})
            if all(tests.values()) or attempt == 5:
                break
            (kept,) = run.rerun(keep=[kept])
    assert run_import()["machines"] == ["gpu-0", "gpu-1", "gpu-2", "gpu-3"]
    box.git("remote", "add", "origin", "git@github.invalid:acme/kernels.git")
    verdicts = box.stoker("blame", "--json", status=1).json
    assert [bad["machine"] for bad in verdicts["bad_machines"]] == ["gpu-2"]
    if with_reports:
        assert "gpu-2" in box.stoker("tests", "--history", "matmul", status=None).out


@pytest.mark.parametrize("is_import_first", [False, True])
def test_a_job_on_a_runner_of_stokers_counts_once(box, github, run_import, stored, is_import_first):
    run, text = github.run(), junit(test_add=True)
    by_id, _, refused = (run.job(name, start=400 * n, end=400 * n + 300) for n, name in enumerate(("a", "b", "fork")))
    run.job("docs", start=1200, end=1500, **HOSTED)
    run.artifact("reports", {"report.xml": text})
    run.artifact("copies", {"report.xml": text}, at=5000)
    own = report(passed=["test_add"])
    own.digest = format_digest(len(text), zlib.crc32(text.encode()))
    if is_import_first:
        run_import()
    with Store(box.store) as store:
        runners = Runners(store)
        runners.run(full("a, renamed", run.id, check_run_id=by_id["id"]), reports=own)
        runners.run(full("b", run.id))
        runners.run(full("fork", run.id, check_run_id=refused["id"]), FAILED, refused=True)
    run_import()
    found = [(job.job, job.machine, tests) for job, tests in stored()]
    assert found == [("docs", "", {}), ("a, renamed", "rig-7", {"test_add": (1, 0)}), ("b", "rig-7", {})]
    assert box.stoker("usage", "--project", "acme/kernels", "--json").json["total"]["jobs"] == 4
