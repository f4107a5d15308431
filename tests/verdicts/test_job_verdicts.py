"""The verdict on one failed job: its log, its environment, its base branch, and what to do next."""

import re
import shlex

import pytest
from support.recorder import Recorder

from stoker.results.environment import Environment, Inventory
from stoker.results.failure import JobFailure
from stoker.store.results.blame_history import analyse_failures
from stoker.store.results.causes import is_worth_retrying
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store

NETWORK = JobFailure(kind="network", line="no route", signature="n", infrastructure=True, advice="Run it again.")


@pytest.fixture
def recorder(box):
    with Store(box.store) as store:
        yield Recorder(store)


def add(recorder, *args, image=None, log=None, **more):
    number = recorder.add(*args, **more)
    job = recorder.store.observations.find("acme/kernels", source_for_job(number))
    if image:
        recorder.store.environments.save(job, Environment((Inventory("image", {"rocm/pytorch": image}),)))
    if log:
        recorder.store.failures.save(job, log)
    return number


def causes(result):
    return {job["name"]: job.get("likely_cause") for run in result.json["runs"] for job in run["jobs"]}


def test_like_failures_are_told_once_and_outlive_their_logs(box):
    box.write("stoker.toml", "[log_rules.licence]\npattern = 'no seat for \\w+'\ninfrastructure = true")
    box.jobs("""
        legs:
          strategy: {fail-fast: false, matrix: {n: [1, 2, 3]}}
          steps: [{run: "seq 4000; nvcc-nothing ${{ matrix.n }}"}]
        licensed:
          strategy: {matrix: {size: ["a b"], x: [1, 2], exclude: [{x: 2}]}}
          steps: [{run: "echo no seat for $TOKEN; false", env: {TOKEN: "u${{ secrets.TOKEN }}"}}]
        action:
          steps: [{uses: acme/nothing@v1}]
        sizes:
          strategy: {fail-fast: false, matrix: {size: [1, "a b"]}}
          steps: [{run: "test '${{ matrix.size }}' = 1"}]
    """)
    box.commit()
    result = box.run("--secret", "TOKEN=hunter2", status=1)
    found, summary = causes(result), result.err.partition("Run 1 failed")[2]
    log = found["legs (2)"]["log"]
    assert (log["kind"], log["step"], log["line_number"]) == ("missing-tool", 1, 4001)
    assert summary.count("A tool, module or library is missing") == 1
    assert "3 jobs failed in the same way: legs (1), legs (2) and legs (3)" in summary
    assert [found[name]["kind"] for name in ("legs (1)", "action")] == ["setup", "setup"]
    (licensed,) = (cause for name, cause in found.items() if name.startswith("licensed"))
    assert (licensed["log"]["line"], licensed["worth_retrying"]) == ("no seat for u***", True)
    assert found["sizes (a b)"]["command"].endswith("--job sizes --matrix 'size=a b' --secret TOKEN --repeat 30")
    assert not re.search("sweep .* --job (legs|action)", summary)

    again = causes(box.run("--job", "legs", "--matrix", "n=1", status=1))["legs (1)"]
    assert "3 other recent jobs failed in the same way." in again["sentence"]
    box.stoker("gc", "--days", "0")
    assert not list(box.store.glob("logs/*"))
    (group,) = box.stoker("blame", "--json", status=None).json["failure_groups"]
    assert (group["kind"], group["jobs"], group["runs"]) == ("missing-tool", 4, 2)
    text = box.stoker("blame", status=None).out
    assert group["sentence"] in text
    assert "Install it in an earlier step" in text
    assert not re.search("sweep .* --job (legs|action)", text)


def test_a_pull_request_is_told_what_its_base_already_has(box):
    box.write("report.sh", """
        for name in $(cat failing); do echo "<testcase name='$name'><failure message='no'/></testcase>"; done |
          (echo '<testsuite>'; cat; echo '</testsuite>') > report.xml
        test ! -s failing
    """)  # fmt: skip
    box.jobs(
        "tests:\n  steps: [{uses: actions/checkout@v4}, {run: sh report.sh}]\nbuild:\n  steps: [{run: nvcc-nothing}]",
        head="on: [push, pull_request]",
    )
    box.write("failing", "old")
    box.commit()
    box.run(status=1)
    box.git("switch", "-q", "-c", "change")
    box.write("failing", "old new")
    box.commit()
    found = causes(box.run("--event", "pull_request", status=1))
    assert found["build"]["kind"] == "base"
    assert "already fails in the same way on main (run 1" in found["build"]["sentence"]
    base = found["tests"]["base"]
    assert (base["whole"], base["shared_tests"], base["new_tests"]) == (False, ["old"], ["new"])
    assert found["tests"]["kind"] != "base"


def test_a_bisection_is_suggested_only_if_several_commits_can_be_at_fault(box):
    box.steps("- uses: actions/checkout@v4\n- run: python3 a.py")
    box.write("a.py", "pass")
    good = box.commit()
    box.run()
    box.write("a.py", "def (")
    box.commit()
    cause = causes(box.run(status=1))["a"]
    assert (cause["kind"], cause["log"]["kind"], cause["command"]) == ("commit", "compile", "")
    box.git("reset", "-q", "--hard", good)
    box.commit("between")
    box.write("a.py", "def ((")
    bad = box.commit()
    with Store(box.store) as store:
        store.database.execute("DELETE FROM observations WHERE conclusion = 'failure'")
    command = shlex.split(causes(box.run(status=1))["a"]["command"])
    assert command == f"stoker bisect .github/workflows/w.yml --good {good[:10]} --bad {bad[:10]} --job a".split()


def test_a_moved_image_is_the_cause_if_the_same_commit_passed(recorder):
    for n in range(8):
        add(recorder, n, image="old")
    for _ in range(3):
        number = add(recorder, 7, failed="a", image="new")
        cause = recorder.cause(number)
        assert (cause.kind, cause.command, cause.worth_retrying) == ("environment", "", False)
    assert "the image rocm/pytorch moved from old to new" in cause.sentence
    assert [change.after for change in cause.changes] == ["new"]


def test_blame_calls_a_test_that_a_moved_image_broke_neither_flaky_nor_broken_by_the_next_commit(box, recorder):
    for n in range(8):
        add(recorder, n, image="old")
    for n in (7, 8, 9):
        add(recorder, n, failed="a", image="new")
    report = box.stoker("blame", "--project", "acme/kernels", "--json", status=1).json
    (found,) = report["environment_breaks"]
    assert (found["tests"], len(found["observations"]), found["has_ended"]) == (["a"], 3, False)
    assert "moved from old to new" in found["sentence"] and not report["flaky_tests"] and not report["broken"]

    add(recorder, 7, image="new")
    report = box.stoker("blame", "--project", "acme/kernels", "--json", status=1).json
    assert not report["environment_breaks"] and [flaky["test"] for flaky in report["flaky_tests"]] == ["a"]


def test_a_commit_that_broke_many_tests_is_one_finding(recorder):
    tests = [f"t{n}" for n in range(60)]
    for n in range(12):
        last = add(recorder, n, failed=tests if n > 7 else (), tests=tests, image="new" if n > 7 else "old")
    report = recorder.blame()
    (finding,) = report.suspected_commits
    assert (len(report.broken), len(finding.tests)) == (60, 60)
    assert finding.sentence.startswith("8 is suspected of breaking 60 tests")
    assert finding.bisect == "stoker bisect ci.yml --good 7 --bad 8 --job unit --test t0"
    stored = analyse_failures(recorder.store, "acme/kernels", recorder.store.results.history("acme/kernels"))
    assert "moved from old to new" in stored.suspected_commits[0].sentence
    cause = recorder.cause(last)
    assert (cause.kind, cause.command.partition(" --test")[0]) == ("commit", finding.bisect.partition(" --test")[0])


def test_only_known_flaky_tests_and_infrastructure_errors_are_worth_a_retry(recorder):
    def is_retried(*args, **more):
        return is_worth_retrying(recorder.store, "acme/kernels", add(recorder, *args, **more))

    assert not is_retried(0)
    assert not is_retried(0, failed="a"), "it was not known to be flaky"
    assert not is_retried(0)
    assert is_retried(0, failed="a", image="new")
    assert not is_retried(0, failed="ab")
    assert is_retried(1, tests="", conclusion="failure", log=NETWORK)


def test_an_imported_set_up_failure_gets_no_sweep(recorder):
    add(recorder, 0, tests="")
    number = add(recorder, 1, tests="", conclusion="failure", failed_step="Install dependencies")
    (finding,) = recorder.blame().undecided
    assert (finding.sweep, recorder.cause(number).command) == ("", "")
    assert "Fix the step 'Install dependencies'" in finding.sentence
