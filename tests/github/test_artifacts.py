"""`stoker import`: the reports in artifacts."""

import json
import random

from support.github import TOKEN, Reply, refusal
from support.github_history import junit, zipped

from stoker.store.store import Store

PASSING = {"junit.xml": junit(add=True)}


def test_reports_are_stored_with_the_job_and_attempt_that_uploaded_them(box, github, run_import, stored):
    run = github.run()
    kept = run.job("test (gfx1151)", "gpu-a", labels=["gfx1151"])
    run.job("test (gfx1201)", "gpu-b", "failure", start=1)
    run.artifact("results-gfx1151", PASSING | {"copy/junit.xml": junit(add=True), "build.log": "done"})
    run.artifact("results-gfx1201", {"out/report": junit(add=False)})
    run.artifact("extra", {"junit.xml": junit(mul=True)})
    run.rerun(keep=[kept])
    run.job("test (gfx1201)", "gpu-c")
    run.artifact("results-gfx1201", junit(add=True).encode())  # as `archive: false` uploads it
    sample = {
        "name": "gemm",
        "run_type": "iteration",
        "iterations": 9,
        "real_time": 4,
        "cpu_time": 4,
        "time_unit": "ms",
    }
    run.artifact("timings", {"gemm.json": json.dumps({"context": {"num_cpus": 2}, "benchmarks": [sample]})})
    document = run_import()
    assert [(job.machine, job.conclusion, tests) for job, tests in stored()] == [
        ("gpu-a", "success", {"add": (1, 0)}),
        ("gpu-b", "failure", {"add": (0, 1)}),
        ("", "", {"mul": (1, 0)}),
        ("gpu-c", "success", {"add": (1, 0)}),
    ]
    assert (document["reports"], document["artifacts"]["job_unknown"]) == (5, 1)
    with Store(box.store) as store:
        (series,) = store.results.series([stored()[-1][0]])
    assert series.benchmark == "gemm"


def test_a_job_that_collects_reports_adds_no_duplicates(github, run_import, stored):
    run = github.run()
    for n in range(2):  # one after the other, with the same bytes
        run.job(f"test ({n})", f"gpu-{n}", start=400 * n, end=400 * n + 300)
        run.artifact(f"results-{n}", PASSING, at=400 * n + 295)
    run.job("finish", "GitHub Actions 3", start=800, end=830)
    merged = f"<testsuites>{junit(add=True) * 2}</testsuites>"
    run.artifact("all", {"0/junit.xml": junit(add=True), "merged.xml": merged, "own.xml": junit(style=True)}, at=825)
    run_import()
    assert [tests for _, tests in stored()] == [{"add": (1, 0)}, {"add": (1, 0)}, {"style": (1, 0)}]


def test_a_job_that_collects_reports_of_unknown_jobs_adds_no_duplicates(github, run_import, stored):
    run = github.run()
    for n in range(2):
        run.job(f"test ({n})", f"gpu-{n}")
    run.artifact("results", PASSING)
    run.job("merge", "cpu-1", start=800, end=830)
    run.artifact("all", PASSING, at=825)
    run_import()
    assert [(job.job, job.hardware) for job, tests in stored() if tests] == [("artifact results", "gfx1201")]


def test_broken_and_vanished_artifacts_never_lose_the_job(github, run_import, stored):
    run = github.run()
    run.job()
    run.artifact("cut-report", {"cut.xml": junit(add=True, mul=True)[:-30]})
    run.artifact("cut-zip", zipped(PASSING)[:-30])
    run.artifact("build.dockerbuild", b"\x1f\x8b not a zip")
    run.artifact("old", PASSING, expired=True)
    github.fault(f"/{run.artifact('just-expired', PASSING)['id']}/zip", refusal(410, "Artifact has expired"))
    document = run_import()
    assert [job.conclusion for job, _ in stored()] == ["success"]
    assert (document["complete"], document["artifacts"]["expired"]) == (True, 2)
    assert [("cut.xml" in warning, "cut-zip" in warning) for warning in document["warnings"]] == [
        (True, False),
        (False, True),
    ]


def test_artifacts_are_added_once_there_is_a_token_that_may_read_them(box, github, run_import, stored):
    for days in (40, 41):
        run = github.run(days)
        run.job()
        run.artifact("results", PASSING)
    del box.env["GITHUB_TOKEN"]
    assert "no artifacts" in box.stoker("import", "acme/kernels").err
    assert (len(stored()), github.asked("artifacts")) == (2, [])
    box.env["GITHUB_TOKEN"] = TOKEN
    github.fault("/zip", refusal(403, "You must have the actions scope to download artifacts."))
    assert ["actions scope" in warning for warning in run_import()["warnings"]] == [True]
    assert run_import()["jobs"] == 0
    assert [tests for _, tests in stored()] == [{"add": (1, 0)}] * 2


def test_downloads_are_bounded(github, run_import, stored):
    padding = {"core": random.Random(1).randbytes(600_000)}
    for days in (40, 41, 42):
        run = github.run(days)
        run.job()
        run.artifact("results", PASSING | padding)
    run.artifact("wheels", b"", size=2**30)
    liar = run.artifact("understated", b"small")
    github.fault(f"/blobs/{liar['id']}", Reply(200, bytes(3_000_000)))
    first = run_import("--max-artifact", "1", "--max-download", "1")
    assert (first["jobs"], first["reports"], first["complete"]) == (3, 2, False)
    second = run_import("--max-artifact", "1")
    assert (second["reports"], second["artifacts"]["too_large"], second["complete"]) == (1, 2, True)
    assert len(github.downloads) == 4


def test_a_name_that_never_holds_a_report_is_skipped_unless_it_is_asked_for(github, run_import, stored):
    for days in range(1, 13):
        run = github.run(days)
        run.job()
        run.artifact(f"logs-{run.id}-{run.sha[:12]}", PASSING if days == 12 else {"build.log": "done"})
    run.artifact("wheels", {"a.whl": "PK"})
    assert run_import("--no-artifacts")["requests"] == 13
    assert run_import()["artifacts"]["passed_over"] == 2
    asked = run_import("--artifact", "Logs-*")
    assert (asked["artifacts"]["read"], asked["reports"]) == (2, 1)


def test_runs_that_failed_before_their_tests_do_not_rule_a_name_out(github, run_import):
    for days in range(1, 13):
        run = github.run(days, conclusion="success" if days == 12 else "failure")
        run.job()
        run.artifact("logs", PASSING if days == 12 else {"build.log": "no compiler"})
    assert run_import()["reports"] == 1


def test_bench_finds_the_commit_of_a_step_in_imported_timings(box, github, run_import):
    rng = random.Random(1)
    for n in range(30):
        run = github.run(40 - n)
        run.job("bench", f"gpu-{n % 2}")
        time = rng.gauss(100 if n < 18 else 120, 1)
        row = {"name": "gemm", "run_type": "iteration", "real_time": time, "cpu_time": time, "time_unit": "us"}
        run.artifact("timings", {"gemm.json": json.dumps({"context": {"num_cpus": 2}, "benchmarks": [row]})})
    run_import()
    (found,) = box.stoker("bench", "--project", "acme/kernels", "--json", status=1).json["regressions"]
    assert (found["benchmark"], found["commit"]) == ("gemm", github.runs[18].sha)
