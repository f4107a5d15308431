"""Simulated histories whose truth is known, as the rows that `--from` reads."""

import io
import math
import random

import msgspec

from stoker.reports.history_file import read_benchmarks, read_tests
from stoker.verdicts.benchmarks.analysis import find_changes
from stoker.verdicts.benchmarks.causes import Evidence
from stoker.verdicts.benchmarks.series import build_series
from stoker.verdicts.failures.blame import blame


def json_lines(rows):
    return msgspec.json.Encoder().encode_lines(rows)


def run_blame(rows):
    return blame(read_tests(io.BytesIO(json_lines(rows)), "rows"))


def read_series(rows):
    return list(build_series(*read_benchmarks(io.BytesIO(json_lines(rows)), "rows")))


def run_bench(rows, least=0.02):
    return find_changes(read_series(rows), least, Evidence())


def job(number, commit, machine, failed=(), tests="abcd", hardware="mi300", **more):
    """Return the rows of one job. With no tests, that is one row with the job's own result."""
    about = {"job": number, "commit": f"c{commit}", "machine": machine, "hardware": hardware, **more}
    if not tests:
        return [about | {"outcome": "failed" if failed else "passed"}]
    return [about | {"test": test, "outcome": "failed" if test in failed else "passed"} for test in tests]


def simulate_fleet(
    seed, faults=(), machines=4, boards=0, commits=150, per_commit=1, tests="abcdef", reports=True, stay=0.0, **more
):
    """Simulate a fleet's test results. `fault(commit, place, test)` gives the chance that a test fails in a job.

    Half of the failed jobs are run again, half of those in the same place. `stay` is the chance that the next commit
    runs there too.
    """
    rng = random.Random(seed)
    places = [(f"m{m}", f"g{b}" if boards else None) for m in range(machines) for b in range(boards or 1)]
    weights = [rng.uniform(1, 3) for _ in places]
    rows, place = [], places[0]
    for commit in range(commits):
        for _ in range(per_commit):
            stay_chance = stay
            while True:
                place = place if rng.random() < stay_chance else rng.choices(places, weights)[0]
                name = "/".join(filter(None, place))
                failed = [test for test in tests if any(rng.random() < fault(commit, name, test) for fault in faults)]
                rows += job(
                    len(rows),
                    commit,
                    place[0],
                    failed,
                    tests if reports else "",
                    board=place[1],
                    time=commit * 600 + len(rows) / 1e4,
                    **more,
                )
                stay_chance = 0.5
                if not failed or rng.random() < 0.5:
                    break
    return rows


def flaky(test, rate, commits=range(10**9)):
    return lambda commit, place, name: rate if name == test and commit in commits else 0


def broken(test, commits):
    return flaky(test, 1, commits)


def bad(where, rate, tests="c", commits=range(10**9)):
    """Return a hardware fault.

    `where` is a machine, or `MACHINE/GPU`. `rate` is the chance that the whole job fails.
    """
    each = 1 - (1 - rate) ** (1 / len(tests))
    return lambda commit, place, test: (
        each if where in (place, place.split("/")[0]) and test in tests and commit in commits else 0
    )


BACKGROUND = (flaky("a", 0.05), broken("b", range(30, 35)), broken("d", range(90, 92)))


def simulate_benchmark(
    seed,
    steps=(),
    speeds=(1.0, 1.1, 0.95),
    commits=120,
    noise=0.01,
    outliers=0.03,
    unit="ms",
    drift=0.0,
    each=False,
    flips=0.0,
):
    """Simulate a benchmark.

    `steps` holds commits with factors on the cost. With `each`, every machine runs every commit. `flips` is
    the share of runs that land on a second level, 20% higher.
    """
    rng = random.Random(seed)
    rows, drifted = [], 0.0
    for commit in range(commits):
        drifted = 0.7 * drifted + rng.gauss(0, drift)
        for machine in range(len(speeds)) if each else [rng.randrange(len(speeds))]:
            cost = speeds[machine] * math.prod(factor for at, factor in steps if commit >= at)
            cost *= math.exp(rng.gauss(drifted, noise)) * (rng.uniform(1.15, 2) if rng.random() < outliers else 1)
            cost *= 1.2 if flips and rng.random() < flips else 1
            value = 900 / cost if unit.endswith("/s") else 40 * cost
            rows.append(
                {
                    "benchmark": "gemm",
                    "commit": f"c{commit}",
                    "machine": f"m{machine}",
                    "hardware": "h100",
                    "value": value,
                    "unit": unit,
                }
            )
    return rows
