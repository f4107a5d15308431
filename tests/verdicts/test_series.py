"""The steps that `bench` finds in simulated series, and how it compares two commits."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fleets import read_series, run_bench, simulate_benchmark

from stoker.verdicts.benchmarks.compare import compare_commits


def commits(changes):
    return sorted(int(change.commit[1:]) for change in changes)


def verdict(rows, a, b):
    (found,) = compare_commits(read_series(rows), a, b, 0.02)
    return found.verdict


def runs(commit, *values, machine="m0", **more):
    about = {"benchmark": "gemm", "hardware": "h100", "unit": "ms", "commit": commit, "machine": machine, **more}
    return [about | {"job": f"{commit}/{n}", "value": value} for n, value in enumerate(values)]


def scaled(rows, factor, condition, **more):
    return [
        row | {"value": row["value"] * factor, **more} if condition(int(row["commit"][1:]), row) else row
        for row in rows
    ]


@pytest.mark.parametrize(
    ("shape", "worse", "better"),
    [
        ({}, [], []),
        ({"outliers": 0.12, "speeds": [1, 1.5, 0.7]}, [], []),
        ({"steps": [(60, 1.08)]}, [60], []),
        ({"steps": [(60, 1.08)], "unit": "GB/s"}, [60], []),
        ({"steps": [(60, 0.9)], "unit": "GB/s"}, [], [60]),
        ({"steps": [(20, 1.08), (45, 3), (70, 0.5), (100, 1.1)]}, [20, 45, 100], [70]),
        ({"steps": [(200, 1.1), (206, 1 / 1.1)], "commits": 500}, [200], [206]),
        ({"steps": [(60, 1.08)], "speeds": [0.9 + n / 150 for n in range(30)]}, [60], []),
        ({"steps": [(60, 1.3)], "speeds": [0.95 + n / 20_000 for n in range(2000)]}, [60], []),
        ({"steps": [(60, 1.01)], "noise": 0.001}, [], []),
        ({"steps": [(60, 1.03)], "noise": 0, "outliers": 0}, [60], []),
    ],
)
def test_only_the_injected_steps_are_found(shape, worse, better):
    for seed in range(3):
        report = run_bench(simulate_benchmark(seed, **shape))
        assert commits(report.regressions) == pytest.approx(worse, abs=2)
        assert commits(report.improvements) == pytest.approx(better, abs=2)
        if not worse and not better:  # silence counts only if a step in the same data would have been found
            doubled = run_bench(scaled(simulate_benchmark(seed, **shape), 2, lambda n, row: n >= 90))
            assert commits(doubled.regressions) == pytest.approx([90], abs=2)


def test_a_step_is_measured_and_its_revert_is_reported():
    (found,) = run_bench(simulate_benchmark(1, [(40, 1.25), (80, 0.8)], unit="GB/s", outliers=0)).regressions
    assert (found.commit, found.previous, found.candidates, found.undone_by) == ("c40", "c39", ["c40"], "c80")
    assert found.interval[0] < -0.2 < found.interval[1] < -0.19
    assert found.after / found.before == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("more", [{"machine": "slow"}, {"driver": "600.1"}, {"throttled": True}, {"hardware": "a100"}])
def test_a_commit_is_not_blamed_for_what_changed_with_it(more):
    rows = simulate_benchmark(1, speeds=[1])
    assert commits(run_bench(scaled(rows, 1.2, lambda n, row: n >= 80)).regressions) == [80]
    assert run_bench(scaled(rows, 1.2, lambda n, row: n >= 80, **more)).regressions == []


def test_a_gpu_that_is_always_throttled_still_has_a_series():
    assert commits(
        run_bench([row | {"throttled": True} for row in simulate_benchmark(1, [(60, 1.1)])]).regressions
    ) == [60]


@pytest.mark.parametrize("each", [False, True])
@pytest.mark.parametrize("speeds", [(1, 1.1), (1, 1.1, 0.9, 1.05)])
def test_one_machine_that_slows_down_is_not_a_regression(speeds, each):
    report = run_bench(
        scaled(simulate_benchmark(1, speeds=speeds, each=each), 1.15, lambda n, row: n >= 60 and row["machine"] == "m1")
    )
    assert report.regressions == report.improvements == []
    assert [change.machine for change in report.machine_changes] == ["m1"]


def test_the_newest_results_are_unconfirmed_until_three_agree():
    reports = [run_bench(simulate_benchmark(1, [(50, 1.2)], commits=count, outliers=0)) for count in (51, 52, 53)]
    assert [(commits(report.unconfirmed), commits(report.regressions)) for report in reports] == [
        ([50], []),
        ([50], []),
        ([], [50]),
    ]


def test_exact_values_show_a_small_step_beside_a_large_one():
    rows = [row for n, value in enumerate([10] * 4 + [10.5] * 4 + [30] * 4) for row in runs(f"c{n}", value)]
    assert commits(run_bench(rows).regressions) == [4, 8]


def test_a_coarse_clock_makes_no_steps_and_hides_none():
    rng = random.Random(1)
    rows = [row for n in range(200) for row in runs(f"c{n}", 10 + (rng.random() < 0.25))]
    assert run_bench(rows).regressions == []
    assert commits(run_bench(scaled(rows, 2, lambda n, row: n >= 120)).regressions) == [120]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (runs("A", 10, 10.1, 9.9) + runs("B", 10.6, 10.5, 10.7), "regression"),
        (runs("A", 10, 10.1, 9.9) + runs("B", 9, 9.1, 8.9), "improvement"),
        (runs("A", 10, 10.1, 9.9, unit="GB/s") + runs("B", 9, 9.1, 8.9, unit="GB/s"), "regression"),
        (runs("A", 10, 10.1, 9.9) + runs("B", 10, 19, 10.1), "unchanged"),
        (runs("A", 10, 12, 9) + runs("B", 10.7, 9, 12), "unsure"),
        (runs("A", 10) + runs("B", 12), "regression"),
        (runs("A", 10) + runs("B", 10.3), "unsure"),
        (runs("A", 10) + runs("B", 12, machine="m1"), "unsure"),
        (runs("A", 10, 10) + runs("B", 12, throttled=True), "unsure"),
        (runs("A", 10), "missing"),
        (runs("B", 10), "new"),
    ],
)
def test_two_commits_alone(rows, expected):
    assert verdict(rows, "A", "B") == expected


def test_history_makes_different_machines_comparable():
    history = simulate_benchmark(1, speeds=[1, 1.2], outliers=0, noise=0.003) + runs("A", 40, branch="main")
    assert verdict(history + runs("B", 48, machine="m1", branch="pr"), "A", "B") == "unchanged"
    assert verdict(history + runs("B", 52, machine="m1", branch="pr"), "A", "B") == "regression"


def test_the_series_outweighs_one_disturbed_run():
    rows = scaled(simulate_benchmark(1, [(60, 1.06)], outliers=0), 1.4, lambda n, row: n == 30)
    assert verdict(rows, "c29", "c30") == "unsure"
    assert verdict(rows, "c30", "c119") == "regression"
    assert verdict(rows, "c60", "c59") == "improvement"


@settings(deadline=None, max_examples=40, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 25), st.integers(0, 9), st.sampled_from([0, -1, 1e-9, 1, 1, 1.01, 2, 1e12])),
        max_size=60,
    )
)
def test_any_series_gets_a_consistent_report(points):
    rows = [
        row
        for commit, machine, value in points
        for row in runs(f"c{commit}", value, machine=f"m{machine % 9 * (commit % 2)}")
    ]
    # A second benchmark doubles at c13, so that the assertions about regressions are never about an empty list.
    rows = [row for n in range(26) for row in runs(f"c{n}", 10 if n < 13 else 20, benchmark="control")] + rows
    regressions = run_bench(rows).regressions
    assert commits(change for change in regressions if change.benchmark == "control") == [13]
    assert all(change.after > change.before for change in regressions)
    slower = [found for found in compare_commits(read_series(rows), "c0", "c25", 0.02) if found.verdict == "regression"]
    assert "control" in [found.benchmark for found in slower]
    assert all(found.change > 0 for found in slower)
