#!/usr/bin/env python3
"""Scores `blame` and `bench` on simulated histories of many shapes, and prints the tables of their manual pages."""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.fleets import BACKGROUND, bad, broken, flaky, run_bench, run_blame, simulate_benchmark, simulate_fleet

FLEETS = {
    "4 machines, none bad": ([], [], {}),
    "One of 4 fails a third of its jobs": (["m1"], [bad("m1", 1 / 3)], {}),
    "The same, on any test": (["m1"], [bad("m1", 1 / 3, "abcdef")], {}),
    "The same, with no reports": (["m1"], [bad("m1", 1 / 3)], {"reports": False}),
    "One of 2": (["m1"], [bad("m1", 1 / 3)], {"machines": 2}),
    "One of 200, 20 jobs each": (["m1"], [bad("m1", 1 / 3)], {"machines": 200, "commits": 1000, "per_commit": 4}),
    "Two of 5": (["m1", "m2"], [bad("m1", 1 / 3), bad("m2", 1 / 3)], {"machines": 5}),
    "Two of 3": (["m1", "m2"], [bad("m1", 1 / 3), bad("m2", 1 / 3)], {"machines": 3}),
    "One of 4, from halfway": (["m1"], [bad("m1", 1 / 3, commits=range(100, 200))], {"commits": 200}),
    "One of 4 always fails, and jobs stay on a machine": (["m1"], [bad("m1", 1)], {"stay": 0.7}),
    "One GPU of 8, in one machine": (["m0/g3"], [bad("m0/g3", 1 / 3)], {"machines": 1, "boards": 8, "per_commit": 2}),
    "One GPU of 32, in 4 machines": (["m1/g3"], [bad("m1/g3", 1 / 3)], {"boards": 8, "per_commit": 6}),
    "One machine of 4, with 8 GPUs each": (["m1"], [bad("m1", 1 / 3)], {"boards": 8, "per_commit": 2}),
    "None bad, a test fails half the time for a while": ([], [flaky("e", 0.5, range(50, 80))], {}),
    "None bad, many broken commits, jobs stay": (
        [],
        [broken("e", {n for n in range(150) if n % 13 < 4})],
        {"stay": 0.7},
    ),
}
SERIES = {
    "No step": {},
    "One step of 5%": {"steps": [(60, 1.05)]},
    "The same, in GB/s": {"steps": [(60, 1.05)], "unit": "GB/s"},
    "Four steps, up and down": {"steps": [(20, 1.06), (45, 1.1), (70, 0.9), (100, 1.05)]},
    "10% for five commits of 500": {"steps": [(200, 1.1), (205, 1 / 1.1)], "commits": 500},
    "10% for the last five commits": {"steps": [(115, 1.1)]},
    "10% after 10 commits of 20": {"steps": [(10, 1.1)], "commits": 20},
    "5%, one run in seven disturbed": {"steps": [(60, 1.05)], "outliers": 0.15},
    "5%, 30 machines within 20%": {"steps": [(60, 1.05)], "speeds": [0.9 + n / 150 for n in range(30)]},
    "20%, a new machine for each run": {"steps": [(60, 1.2)], "speeds": [0.95 + n / 20_000 for n in range(2000)]},
    "No step, a third of the runs 20% slower": {"flips": 1 / 3},
    "The same, with a step of 30%": {"flips": 1 / 3, "steps": [(60, 1.3)]},
    "No step, drifting": {"drift": 0.015},
    "No step, drifting, every machine runs every commit": {"drift": 0.01, "each": True},
}


def share(found: int, planted: int) -> str:
    return f"{found / planted:.0%}" if planted else ""


def score_fleets(seeds: list[int]) -> None:
    print("| Fleet | Found | False alarms per fleet |\n|---|---|---|")
    for title, (truth, faults, shape) in FLEETS.items():
        found = false_alarms = 0
        for seed in seeds:
            report = run_blame(simulate_fleet(seed, [*BACKGROUND, *faults], **shape))
            named = {
                "/".join([finding.machine, *finding.boards]) for finding in report.bad_machines + report.bad_boards
            }
            found, false_alarms = found + len(named & set(truth)), false_alarms + len(named - set(truth))
        print(f"| {title} | {share(found, len(truth) * len(seeds))} | {false_alarms / len(seeds):.2f} |", flush=True)


def score_tests(seeds: list[int]) -> None:
    flaky_found = flaky_false = broken_found = broken_false = 0
    for seed in seeds:
        report = run_blame(simulate_fleet(seed, [*BACKGROUND, bad("m1", 1 / 3)]))
        names, breaks = (
            {finding.test for finding in report.flaky_tests},
            {(finding.test, finding.commit) for finding in report.broken},
        )
        truth = {("b", "c30"), ("d", "c90")}
        flaky_found, flaky_false = flaky_found + ("a" in names), flaky_false + len(names - {"a"})
        broken_found, broken_false = broken_found + len(breaks & truth), broken_false + len(breaks - truth)
    count = len(seeds)
    print(f"| A 5% flaky test, with one bad machine | {share(flaky_found, count)} | {flaky_false / count:.2f} |")
    print(f"| The commits of two breakages | {share(broken_found, 2 * count)} | {broken_false / count:.2f} |")


def score_series(seeds: list[int]) -> None:
    print("\n| Series | Found, within 2 commits | False alarms per series |\n|---|---|---|")
    for title, shape in SERIES.items():
        truth = [(at, factor > 1) for at, factor in shape.get("steps", [])]
        found = false_alarms = 0
        for seed in seeds:
            report = run_bench(simulate_benchmark(seed, **shape))
            named = [
                (int(finding.commit[1:]), finding in report.regressions)
                for finding in report.regressions + report.improvements
            ]
            right = sum(any(abs(at - near) <= 2 and worse == same for near, same in named) for at, worse in truth)
            found, false_alarms = found + right, false_alarms + len(named) - right
        print(f"| {title} | {share(found, len(truth) * len(seeds))} | {false_alarms / len(seeds):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["blame", "bench"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=200, help="histories of each shape")
    args = parser.parse_args()
    seeds = random.Random(args.seed).sample(range(10**9), args.count)
    for score in (score_fleets, score_tests) if args.kind == "blame" else (score_series,):
        score(seeds)


if __name__ == "__main__":
    main()
