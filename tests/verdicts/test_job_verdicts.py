"""The verdict on one failed job: its log, its environment, its base branch, and what to do next."""

import re
import shlex
import signal

import pytest
from support.recorder import Recorder

from stoker.results.environment import Environment, Inventory
from stoker.results.failure import JobFailure
from stoker.server.web.views.heatmap import build_heatmaps
from stoker.store.results.blame_history import analyse_failures
from stoker.store.results.causes import is_worth_retrying
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store
from stoker.verdicts.logs.failures import FailedStep, describe_failure
from stoker.verdicts.logs.rules import RuleSet

ENDED = "##[error]Process completed with exit code 1."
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


def stored_blame(recorder):
    return analyse_failures(recorder.store, "acme/kernels", recorder.store.results.history("acme/kernels"))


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
          steps: [{run: "echo wrong result; test '${{ matrix.size }}' = 1"}]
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
    assert "moved from old to new" in stored_blame(recorder).suspected_commits[0].sentence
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


def fail_whole_job(recorder, commit, line, **more):
    log = describe_failure(FailedStep(1, "Build and test", [line, ENDED]), {}, RuleSet())
    return add(recorder, commit, tests="", conclusion="failure", log=log, **more)


@pytest.mark.parametrize(("first", "is_flaky"), [("No space left on device", False), ("ValueError: a race", True)])
def test_a_job_that_passed_on_retry_is_not_excused_for_another_error(recorder, first, is_flaky):
    fail_whole_job(recorder, 0, first)
    add(recorder, 0, tests="")
    history = recorder.store.results.history("acme/kernels")
    assert list(build_heatmaps(history, recorder.blame(), "")[0].groups) == ["Jobs that failed earlier"]
    for n in range(1, 6):
        add(recorder, n, tests="")
    assert recorder.cause(fail_whole_job(recorder, 6, "AssertionError")).kind == "commit"
    report = stored_blame(recorder)
    assert bool(report.flaky_tests) == is_flaky
    assert [finding.commit for finding in (*report.undecided, *report.broken)] == ["6"]
    add(recorder, 7, tests="")
    assert recorder.cause(fail_whole_job(recorder, 8, first)).kind == ("flaky" if is_flaky else "environment")


def test_infrastructure_errors_still_count_against_a_machine(recorder):
    for n in range(20):
        fail_whole_job(recorder, n, "No space left on device", machine="full")
        add(recorder, n, f"m{n % 2}", tests="")
    report = stored_blame(recorder)
    assert ([finding.machine for finding in report.bad_machines], report.flaky_tests) == (["full"], [])


@pytest.mark.parametrize("failing_commits", [1, 3])
def test_a_branch_that_inherits_a_failure_leaves_the_finding_alone(recorder, failing_commits):
    def findings():
        report = stored_blame(recorder)
        return [(finding.commit, finding.tests) for finding in (*report.suspected_commits, *report.undecided)]

    for n in range(6 + failing_commits):
        add(recorder, n, failed="a" if n > 5 else "", branch="main")
    for branch in ("one", "two", "three"):
        assert findings() == [("6", ("a",))]
        cause = recorder.cause(add(recorder, branch, failed="a", branch=branch))
        assert (cause.kind, cause.command, cause.base.branch) == ("base", "", "main")
    cause = recorder.cause(add(recorder, "own", failed="ab", branch="own"))
    assert (cause.kind, cause.base.new_tests) == ("commit", ("b",))
    assert cause.command.endswith("--bad own --job unit --test b")


def test_a_branch_that_fails_with_another_error_has_its_own_failure(recorder):
    for n in range(6):
        add(recorder, n, tests="", branch="main")
    for n in range(6, 9):
        fail_whole_job(recorder, n, "FileNotFoundError: 'data/main.npy'", branch="main")
    cause = recorder.cause(fail_whole_job(recorder, "own", "FileNotFoundError: 'golden/new.npy'", branch="own"))
    assert (cause.kind, cause.base) == ("commit", None)
    assert "--bad own" in cause.command


@pytest.mark.parametrize(
    ("line", "is_swept"),
    [
        ("Found 1 error.", False),
        ('a.py:1: error: Module has no attribute "inf"  [attr-defined]', False),
        ("the toolchain is not configured", False),
        ("the loss is nan", True),
        ("Segmentation fault (core dumped)", True),
    ],
)
def test_a_sweep_needs_a_sign_of_an_intermittent_failure(recorder, line, is_swept):
    cause = recorder.cause(fail_whole_job(recorder, 0, line))
    (finding,) = stored_blame(recorder).undecided
    assert (bool(cause.command), bool(finding.sweep)) == (is_swept, is_swept)
    assert ("fix it" in cause.sentence) == ("fix it" in finding.sentence) != is_swept


def test_a_projects_infrastructure_error_is_the_environment_on_every_try(recorder):
    log = JobFailure(kind="licence", line="no seat", signature="l", infrastructure=True)
    for _ in range(4):
        cause = recorder.cause(add(recorder, 0, tests="", conclusion="failure", log=log))
        assert (cause.kind, cause.command) == ("environment", "")


def test_a_job_that_fails_because_its_run_was_cancelled_is_not_flaky(box):
    box.jobs("""
        tests:
          steps: [run: check]
        gate:
          needs: tests
          if: always()
          steps: [run: "test ${{ needs.tests.result }} = success"]
    """)
    box.command("check", "true")
    box.commit()
    box.run()
    box.command("check", "mark here; sleep 60")
    started = box.start("run", "--json")
    box.marked("here")
    started.process.send_signal(signal.SIGINT)

    assert started.finish(130).jobs == {"tests": "cancelled", "gate": "failure"}
    assert box.stoker("blame", "--json").json["flaky_tests"] == []
