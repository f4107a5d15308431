"""Which tests `blame` calls flaky or broken."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fleets import BACKGROUND, bad, broken, flaky, job, run_blame, simulate_fleet


def history(failures, **more):
    """Return a job for each character of `failures`. An `x` fails the test `a`."""
    return [
        row for n, mark in enumerate(failures) for row in job(n, n, f"m{n % 2}", "a" if mark == "x" else "", **more)
    ]


def breakages(report):
    return [(finding.test, finding.commit) for finding in report.broken]


@pytest.mark.parametrize("seed", range(4))
def test_each_failure_is_attributed_to_its_own_cause(seed):
    report = run_blame(simulate_fleet(seed, [*BACKGROUND, bad("m1", 0.5)], commits=250))
    assert [finding.test for finding in report.flaky_tests] == ["a"]
    assert breakages(report) == [("b", "c30"), ("d", "c90")]


def test_a_flaky_test_can_also_break():
    report = run_blame(simulate_fleet(1, [flaky("a", 0.05), broken("a", range(100, 112))], commits=300))
    assert breakages(report) == [("a", "c100")]
    (found,) = report.flaky_tests
    assert found.interval[0] < 0.05 < found.interval[1] < 0.1


def test_a_very_flaky_test_is_not_broken():
    rng = random.Random(1)
    report = run_blame(history(rng.choice("x.") for _ in range(300)))
    assert (breakages(report), [finding.test for finding in report.flaky_tests]) == ([], ["a"])


def test_a_test_that_breaks_twice():
    report = run_blame(history("." * 30 + "xxxx" + "." * 20 + "xxx"))
    assert [(finding.commit, finding.last_good, finding.fixed_by) for finding in report.broken] == [
        ("c30", "c29", "c34"),
        ("c54", "c53", None),
    ]
    assert report.flaky_tests == []


def test_a_breakage_on_two_kinds_of_hardware_is_reported_once():
    report = run_blame(history("......x.....") + history("......x.....", hardware="h100"))
    assert [(finding.commit, finding.hardware, finding.failures) for finding in report.broken] == [
        ("c6", ("h100", "mi300"), 2)
    ]


def test_branches_do_not_interrupt_a_breakage():
    rows = []
    for n in range(40):
        rows += job(f"{n}", n, f"m{n % 2}", "a" if n >= 20 else "", branch="main")
        for attempt in range(2):
            rows += job(f"{n}/{attempt}", f"pr{n}", "m0", "a" if n >= 30 else "", branch=f"pr{n}")
    assert [(finding.commit, finding.branch, finding.fixed_by) for finding in run_blame(rows).broken] == [
        ("c20", "main", None)
    ]


def test_job_results_alone():
    report = run_blame(history("." * 20 + "xxxx....", tests="", name="unit") + job(50, 3, "m0", "a", "", name="unit"))
    assert [(finding.test, finding.kind, finding.commit) for finding in report.broken] == [("unit", "job", "c20")]
    assert [(finding.test, finding.kind, finding.flips) for finding in report.flaky_tests] == [("unit", "job", 1)]


def test_a_job_in_which_every_test_fails_makes_no_test_flaky():
    tests = "abcdefghij"
    assert run_blame(history("." * 10, tests=tests) + job(50, 3, "m0", tests, tests)).flaky_tests == []


def test_one_new_failure_is_undecided():
    report = run_blame(history("........x"))
    assert not report.has_findings
    assert [(finding.tests, finding.commit, finding.sweep) for finding in report.undecided] == [
        (("a",), "c8", "stoker sweep FILE --job ID --repeat 30")
    ]


def test_a_test_that_is_flaky_on_one_machine_comes_with_a_sweep_command():
    loops = job(50, 9, "m1", "a") + job(50, 9, "m1")
    (found,) = run_blame(history("." * 10) + loops).undecided
    assert (found.tests, found.machines, found.sweep) == (("a",), ("m1",), "stoker sweep FILE --job ID --repeat 30")
    assert run_blame(history("." * 10) + loops + job(51, 8, "m0", "a")).undecided == []


@settings(deadline=None, max_examples=40, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 6),
            st.sampled_from(["m0", "m1", "m2", None]),
            st.sampled_from(["", "", "a", "ab"]),
            st.sampled_from(["", "a", "ab"]),
            st.fixed_dictionaries(
                {},
                optional={
                    "boards": st.sampled_from([["g0"], ["g1"], ["g0", "g1"]]),
                    "sweep": st.sampled_from("st"),
                    "branch": st.just("pr"),
                    "hardware": st.just("h100"),
                },
            ),
            st.sampled_from([1, 1, 8]),
        ),
        max_size=25,
    )
)
def test_any_history_gets_a_consistent_report(jobs):
    repeated = [fields for *fields, times in jobs for _ in range(times)]
    report = run_blame([row for n, (*facts, more) in enumerate(repeated) for row in job(n, *facts, **more)])
    assert report.jobs == len(repeated)
    for finding in [*report.bad_machines, *report.bad_boards, *report.suspects, *report.flaky_tests, *report.broken]:
        assert 0 < finding.failures <= finding.tries
