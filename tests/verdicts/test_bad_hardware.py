"""Which machines and physical GPUs `blame` reports, on simulated fleets."""

import itertools
import math

import numpy as np
import pytest
from support.fleets import BACKGROUND, bad, broken, flaky, job, run_blame, simulate_fleet

from stoker.verdicts.failures.bayes_factors import StratifiedComparison
from stoker.verdicts.failures.rates import wilson_interval
from stoker.verdicts.failures.sweeps import SweepCount, judge_sweep


def bad_hardware(report):
    return sorted("/".join([finding.machine, *finding.boards]) for finding in report.bad_machines + report.bad_boards)


def passing_jobs(commits=60, machines=3):
    return [row for n in range(commits) for row in job(n, n, f"m{n % machines}")]


def test_the_interval_is_wilsons():
    assert wilson_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(7, 7)[1] == 1


def test_the_bayes_factor_of_healthy_hardware_averages_one():
    """The mean is over every way to distribute the failures. This is what bounds the false alarms."""
    stratum, unit = np.repeat([0, 1], 5), np.array([0, 0, 1, 1, 1, 0, 1, 1, 1, 1])
    comparison = StratifiedComparison(stratum, np.array([0, 1]), np.arange(10), unit)
    distributions = list(
        itertools.product(itertools.combinations(range(5), 3), itertools.combinations(range(5, 10), 2))
    )
    failures = [np.isin(np.arange(10), [*first, *second]).astype(int) for first, second in distributions]
    factors = [math.exp(comparison.log_factors(np.ones(10, int), failed)[1]) for failed in failures]
    assert sum(factors) / len(factors) == pytest.approx(1)
    assert max(factors) > 5


@pytest.mark.parametrize(
    ("truth", "faults", "shape"),
    [
        ([], [], {}),
        (["m1"], [bad("m1", 0.4)], {"machines": 2}),
        (["m1"], [bad("m1", 0.5, "abcdef")], {}),
        (["m1"], [bad("m1", 0.6)], {"reports": False}),
        (["m7"], [bad("m7", 0.7)], {"machines": 200, "commits": 500, "per_commit": 8}),
        (["m1", "m2"], [bad("m1", 0.5), bad("m2", 0.5)], {"machines": 3}),
        (["m1"], [bad("m1", 1)], {"stay": 0.7}),
        (["m1"], [bad("m1", 1)], {"reports": False, "machines": 2}),
        (["m0/g3"], [bad("m0/g3", 0.4)], {"machines": 1, "boards": 8, "per_commit": 2}),
        (["m1/g3"], [bad("m1/g3", 0.6)], {"boards": 8, "per_commit": 6}),
        (["m1/g3", "m1/g4"], [bad("m1/g3", 0.6), bad("m1/g4", 0.6)], {"boards": 8, "per_commit": 6}),
        (["m1"], [bad("m1", 0.4)], {"boards": 8, "per_commit": 2}),
        ([], [flaky("e", 0.5, range(50, 80))], {}),
        ([], [broken("e", {n for n in range(150) if n % 13 < 4})], {"stay": 0.8}),
    ],
)
def test_only_the_injected_faults_are_reported(truth, faults, shape):
    """`benchmarks/verdicts.py` scores such shapes on many seeds."""
    assert bad_hardware(run_blame(simulate_fleet(0, [*BACKGROUND, *faults], **shape))) == truth


def test_a_machine_that_goes_bad_is_dated():
    (found,) = run_blame(
        simulate_fleet(1, [*BACKGROUND, bad("m1", 0.5, commits=range(150, 300))], commits=300)
    ).bad_machines
    assert 150 <= int(found.since[1:]) < 180
    assert found.interval[0] < 0.5 < found.interval[1]
    assert found.tests[0] == "c"


def test_a_repaired_machine_is_no_longer_bad():
    report = run_blame(simulate_fleet(1, [bad("m1", 0.5, commits=range(150))], commits=400))
    assert not report.has_findings
    assert [(finding.machine, 120 < int(finding.until[1:]) < 150) for finding in report.recovered] == [("m1", True)]


@pytest.mark.parametrize("boards", [1, 8])
def test_a_broken_commit_rerun_on_one_machine(boards):
    reruns = [row for n in range(30) for row in job(100 + n, "X", "m0", "a", board=f"g{n % boards}")]
    report = run_blame(passing_jobs() + reruns + job(200, "Y", "m1"))
    assert bad_hardware(report) == []
    assert [(finding.test, finding.commit, finding.last_good, finding.fixed_by) for finding in report.broken] == [
        ("a", "cX", "c59", "cY")
    ]


def test_a_racy_commit_rerun_on_one_machine():
    report = run_blame(
        passing_jobs() + [row for n in range(40) for row in job(100 + n, "X", "m0", "a" if n % 2 else "")]
    )
    assert bad_hardware(report) == []
    assert [finding.test for finding in report.flaky_tests] == ["a"]


def test_reruns_of_one_commit_count_when_peers_ran_it_too():
    rows = [row for n in range(60) for row in job(n, "X", f"m{n % 2}", "a" if n % 4 == 0 else "")]
    assert bad_hardware(run_blame(rows)) == ["m0"]


@pytest.mark.parametrize("outcomes", [["a"], ["a", ""]])
def test_a_loop_inside_one_job_counts_once(outcomes):
    loop = [row for failed in outcomes * 50 for row in job(100, 59, "m0", failed)]
    peers = [row for _ in range(50) for row in job(101, 59, "m1")]
    report = run_blame(passing_jobs() + loop + peers)
    assert bad_hardware(report) == []
    assert report.broken == []


def test_a_test_that_fails_on_a_whole_architecture():
    other = [row for n in range(60) for row in job(100 + n, n, f"x{n % 2}", "a", hardware="gfx1151")]
    report = run_blame(passing_jobs() + other)
    assert bad_hardware(report) == []
    (found,) = report.broken
    assert (found.test, found.hardware, found.last_good) == ("a", ("gfx1151",), None)
    assert "passed on mi300" in found.sentence


def test_a_machine_is_not_blamed_for_the_work_that_it_is_given():
    only_there = [row for n in range(60) for row in job(100 + n, n, "m0", "a" if n % 2 else "", name="stress")]
    assert bad_hardware(run_blame(passing_jobs() + only_there)) == []
    skipped_elsewhere = [
        row for n in range(150) for row in job(n, n, f"m{n % 3}", "z" if n % 2 else "", "abz" if n % 3 == 0 else "ab")
    ]
    assert bad_hardware(run_blame(skipped_elsewhere)) == []


def test_a_new_machine_is_not_blamed_for_a_flaky_period():
    late = [row for n in range(200, 320) for row in job(n, n, f"m{n % 4}", "a" if n % 3 == 0 else "")]
    assert bad_hardware(run_blame(passing_jobs(200) + late)) == []


def test_a_slight_difference_is_no_verdict_however_certain():
    assert (
        bad_hardware(run_blame(simulate_fleet(1, [flaky("a", 0.2), bad("m1", 0.06, "a")], commits=8000, tests="a")))
        == []
    )


def test_a_suspect_comes_with_a_sweep_command():
    about = {"workflow": ".github/workflows/my ci.yml", "name": "unit"}
    rows = [row for n in range(12) for row in job(n, n, f"m{n % 3}", "a" if n in (3, 9) else "", **about)]
    report = run_blame(rows)
    assert not report.has_findings
    (suspect,) = report.suspects
    assert suspect.machine == "m0"
    assert "too little evidence" in suspect.sentence
    command, _, repeat = suspect.sweep.rpartition(" ")
    assert command == "stoker sweep '.github/workflows/my ci.yml' --job unit --repeat"
    counts = [SweepCount(f"m{n}", (), "mi300", int(repeat), int(repeat) // 2 if n == 0 else 0) for n in range(3)]
    assert [finding.machine for finding in judge_sweep(counts).bad] == ["m0"]


def test_it_says_when_no_machine_can_be_judged():
    def notes(machine):
        return " ".join(
            run_blame([row for n in range(20) for row in job(n, n, machine(n), "a" if n % 5 == 1 else "")]).notes
        )

    assert "m0 is the only mi300 machine" in notes(lambda n: "m0")
    assert "20 of 20 jobs name no machine" in notes(lambda n: None)
    assert "one-shot" in notes(lambda n: f"runner-{n}")


def gpus(*failures, tries=30):
    return [SweepCount("box", (f"g{n}",), "mi300", tries, count) for n, count in enumerate(failures)]


@pytest.mark.parametrize(
    ("counts", "boards", "words"),
    [
        (gpus(0, 0, 0, 10, 0, 0, 0, 0), ["g3"], "failed 10 of 30 tries"),
        (gpus(0, 3, 0, 0, 0, 0, 0, 0), ["g1"], "against 0 of 210 on 7 peers"),
        (gpus(1, 2, 14, 0, 1, 12, 1, 0), ["g2", "g5"], "Physical GPU g5 of box is bad"),
        (gpus(30, 0), ["g0"], "shared one set-up"),
        (gpus(0, 0, 2, 0), [], "too little evidence"),
        (gpus(0, 0, 1, 0, 0, 0, 0, 0), [], "too little evidence"),
        (gpus(9, 12, 10, 7, 11), [], "none stands out"),
        (gpus(30, 30), [], "Every try failed"),
        (gpus(0, 0), [], "0 of 60 tries failed"),
        (gpus(9), [], "no peer"),
        ([*gpus(0, 0), SweepCount("other", ("g9",), "h100", 30, 20)], [], "no peer"),
        ([], [], "Nothing was tried"),
    ],
)
def test_the_verdict_on_a_sweep(counts, boards, words):
    outcome = judge_sweep(counts)
    assert sorted(board for finding in outcome.bad for board in finding.boards) == boards
    assert words in outcome.sentence


def test_a_sweep_reports_a_machine_whose_gpus_all_fail():
    counts = [
        SweepCount(machine, (f"g{n}",), "", 20, 6 if machine == "b" else 0) for machine in "abc" for n in range(4)
    ]
    assert [(finding.machine, finding.boards) for finding in judge_sweep(counts).bad] == [("b", ())]
