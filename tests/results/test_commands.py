"""`stoker ingest` and `stoker tests`."""

import io
import zipfile

import pytest
from support.reports import json_lines, junit, stored


@pytest.fixture(autouse=True)
def outside_any_ci(box):
    ci = ("GITHUB_", "RUNNER_", "CI_", "BUILD", "BRANCH_", "NODE_", "JOB_")
    box.env = {key: value for key, value in box.env.items() if not key.startswith(ci)}


def ingest(box, content, *flags, **options):
    return box.stoker("ingest", box.write("r.xml", content, box.top), "--json", *flags, **options)


def test_files_folders_and_zips_are_taken_once(box):
    commit = box.commit()
    box.write("out/a.xml", junit(["a"]))
    box.write("out/notes.txt", "nothing")
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("copy.xml", junit(["a"]))
        archive.writestr("b.xml", junit(failed=["b"], message="\x1b]0;title\x07wrong sum"))
    box.write("all.zip", packed.getvalue())
    assert "1 passed" in box.stoker("ingest", "out/a.xml").out
    reports = box.stoker("ingest", "out", "all.zip", "--json").json["reports"]
    assert [(entry["file"], entry["new"]) for entry in reports] == [("out/a.xml", False), ("all.zip/b.xml", True)]
    shown = box.stoker("tests", status=1).out
    assert "wrong sum" in shown and "\x1b" not in shown and commit[:8] in shown
    assert box.stoker("tests", "--history", "a", "--json").json["tests"][0]["passed"] == 1


def test_another_ci_describes_the_job_and_an_id_joins_calls(box):
    box.env |= {"CI_COMMIT_SHA": "c0ffee", "CI_RUNNER_DESCRIPTION": "rig-2", "CI_JOB_NAME": "gpu", "KEY": "hunter22"}
    ingest(box, junit(["a", "b"]), "--id", "7", "--hardware", "h100", "--project", "Acme/Kernels")
    flags = ("--id", "7", "--conclusion", "success", "--mask", "KEY", "--project", "acme/kernels")
    result = ingest(box, junit(["a"], ["b"], message="key hunter22"), *flags)
    assert result.json["warnings"] == ["The job passed, but its reports hold 1 failed test: b (1 of 2 runs)."]
    (job,) = box.stoker("tests", "--json", cwd=box.home, status=1).json["jobs"]
    assert (job["commit"], job["machine"], job["hardware"]) == ("c0ffee", "rig-2", "h100")
    assert job["failures"][0]["message"] == "key ***"
    assert stored(box, "--project", "acme/kernels") == {"gpu": {"a": (2, 0), "b": (1, 1)}}
    assert "did you mean 'acme/kernels'" in box.stoker("tests", "--project", "acme/kernel", status=2).err


def test_bad_input_is_named(box):
    assert "r.xml has a problem: it is cut off" in ingest(box, junit(["a", "b"])[:-25]).err
    assert "found no report in" in ingest(box, "All tests passed", status=2).err
    assert "'noon' is not a time" in ingest(box, junit(["a"]), "--time", "noon", status=2).err
    assert "cannot read absent.xml" in box.stoker("ingest", "absent.xml", status=2).err
    assert "no test matches 'z'" in box.stoker("tests", "--history", "z", status=2).err
    assert "--history test_a" in box.stoker("tests", "test_a", status=2).err


def test_history_and_the_slowest_and_the_flakiest(box):
    def job(number, commit, flaky, broken):
        about = {"job": number, "commit": commit, "machine": f"m{number % 2}", "time": f"2026-01-0{number}T00:00Z"}
        outcomes = {"test_flaky": (flaky, 1), "test_broken": (broken, 2), "test_slow": ("passed", 9)}
        return [about | {"test": test, "outcome": word, "seconds": took} for test, (word, took) in outcomes.items()]

    rows = [*job(1, "c1", "failed", "passed"), *job(2, "c1", "passed", "passed"), *job(3, "c2", "skipped", "failed")]
    ingest(box, json_lines(*rows))
    ingest(box, json_lines(*rows, *job(4, "c2", "passed", "failed")))

    def ask(*flags):
        assert "test_" in box.stoker("tests", *flags).out
        return box.stoker("tests", "--json", *flags).json

    assert ask("--flakiest")["flakiest"] == [{"test": "test_flaky", "passed": 2, "failed": 1, "flaky_commits": 1}]
    assert [(entry["test"], entry["seconds"]) for entry in ask("--slowest", "--limit", "2")["slowest"]] == [
        ("test_slow", 9),
        ("test_broken", 2),
    ]
    assert [
        (entry["commit"], entry["machine"], entry["outcome"]) for entry in ask("--history", "flaky")["history"]
    ] == [
        ("c2", "m0", "passed"),
        ("c2", "m1", "skipped"),
        ("c1", "m0", "passed"),
        ("c1", "m1", "failed"),
    ]
    assert [entry["failed"] for entry in ask("--history", "test_*")["tests"]] == [2, 1, 0]


def test_writers_at_once_keep_their_tests_apart(box):
    paths = [box.write(f"{n}.xml", junit([f"{n}-{k}" for k in range(3000)], [f"bad-{n}"])) for n in range(4)]
    for started in [box.start("ingest", path, "--job", path.stem) for path in paths]:
        started.finish()
    jobs = box.stoker("tests", "--json", status=1).json["jobs"]
    assert {job["job"]: [entry["test"] for entry in job["failures"]] for job in jobs} == {
        f"{n}": [f"bad-{n}"] for n in range(4)
    }
