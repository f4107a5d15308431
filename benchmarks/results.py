"""How fast reports are stored and queried.

    python benchmarks/results.py store   a JUnit file of 100,000 cases, beside a bare streaming parse of it
    python benchmarks/results.py query   `blame` and one test's history over 10 million simulated results
    python benchmarks/results.py scan    the search of a large checkout for reports, beside `git status`

Commands are timed as whole processes, start-up included. Each figure is the best of its rounds.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

STOKER = [sys.executable, "-m", "stoker"]
BARE_PARSE = """
import sys
from xml.etree.ElementTree import iterparse
cases = 0
for _, element in iterparse(sys.argv[1]):
    if element.tag == "testcase":
        cases += 1
        element.clear()
print(cases)
"""
PROJECT = "acme/kernels"


def timed(command, home):
    """Run a command, and return its duration in seconds, its peak memory in MiB and its JSON output."""
    began = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=home.parent, env=os.environ | {"STOKER_HOME": str(home)}, stdout=subprocess.PIPE
    )
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1), printed
    return time.perf_counter() - began, usage.ru_maxrss / 1024, json.loads(printed)


def write_junit(path, cases):
    """As pytest writes it, with 1% failed and 2% skipped."""
    rng = random.Random(1)
    failure = f'<failure message="assert 0.5 &lt; 0.1">{"a line of the traceback&#10;" * 20}</failure>'
    with path.open("w") as file:
        file.write(f'<?xml version="1.0" encoding="utf-8"?><testsuites><testsuite name="pytest" tests="{cases}">')
        for number in range(cases):
            body = rng.choices(["", failure, '<skipped message="no such GPU"/>'], [97, 1, 2])[0]
            about = f'classname="tests.ops.test_op{number // 500}" name="test_matmul[float16-{number}x4096]"'
            file.write(f'<testcase {about} time="{rng.random():.3f}"' + (f">{body}</testcase>" if body else " />"))
        file.write("</testsuite></testsuites>")


def store(scratch, args):
    write_junit(report := scratch / "junit.xml", args.cases)
    rounds = {"bare streaming parse": [], "stoker ingest, new store": [], "stoker ingest, tests known": []}
    for number in range(args.rounds):
        home = scratch / f"home-{number}"
        ingests = ([*STOKER, "ingest", report, "--json", "--commit", commit] for commit in "ab")
        for taken, command in zip(rounds.values(), [[sys.executable, "-c", BARE_PARSE, report], *ingests], strict=True):
            taken.append(timed(command, home))
    (job,) = timed([*STOKER, "tests", "--json"], home)[2]["jobs"]
    assert job["passed"] + job["failed"] + job["skipped"] == args.cases
    bare = min(seconds for seconds, _, _ in rounds["bare streaming parse"])
    for name, taken in rounds.items():
        seconds, memory = min(result[0] for result in taken), max(result[1] for result in taken)
        print(f"{name:28} {seconds:6.3f} s  {seconds / bare:4.2f}x  {memory:4.0f} MiB")


def fill(home, jobs, tests):
    """Two jobs a commit on 16 machines, of which one is bad. Some tests are flaky, and the set of tests drifts."""
    from stoker.results.model import JobObservation, ParsedReport
    from stoker.store.store import Store

    rng, start = random.Random(1), time.time() - 30 * 86_400
    with Store(home) as stored, stored.database.transaction():
        for job in range(jobs):
            first, machine = job * 200 // jobs * (tests // 200), rng.randrange(16)
            names = [f"tests/test_ops.py::test_case[{test}]" for test in range(first, first + tests)]
            failed = [index for index in range(-first % 500, tests, 500) if rng.random() < 0.02]
            extra_failure = rng.randrange(tests)
            if machine == 3 and rng.random() < 0.4:
                failed.append(extra_failure)
            failures = dict.fromkeys(failed, "wrong sum")
            observation = JobObservation(
                project=PROJECT, source=str(job), time=start + job * 30 * 86_400 / jobs, job="test"
            )
            observation.commit, observation.branch, observation.conclusion = (
                f"{job // 2:040x}",
                "main",
                "failure" if failed else "success",
            )
            observation.machine, observation.hardware = f"rig-{machine}", f"class-{machine % 2}"
            report = ParsedReport(digest="1", tests=names, seconds=[0.1] * tests, failures=failures, holds_tests=True)
            stored.results.add(observation, [report])
    return names[0]


def query(scratch, args):
    for tests in args.tests:
        home, jobs = scratch / f"home-{tests}", args.results // tests
        test = fill(home, jobs, tests)
        size = sum(path.stat().st_size for path in home.glob("stoker.db*")) / 2**20
        print(f"{jobs:,} jobs of {tests:,} tests: {size:.0f} MiB on disk")
        for command in (["blame"], ["tests", "--history", test], ["tests", "--flakiest"]):
            taken = [timed([*STOKER, *command, "--project", PROJECT, "--json"], home) for _ in range(args.rounds)]
            found = [result["machine"] for result in taken[0][2].get("bad_machines", ())]
            print(f"  {' '.join(command[:2]):18} {min(result[0] for result in taken):6.2f} s", *found, flush=True)


def scan(scratch, args):
    from stoker.worker.reports.scan import ReportScan

    for number in range(args.cases):
        path = scratch / f"folder{number // 50}/file{number}.{['cpp', 'h', 'py', 'cu', 'json'][number % 5]}"
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    subprocess.run("git init -q && git add -A", shell=True, cwd=scratch, check=True)
    ways = {
        "git status": lambda: subprocess.run(["git", "status", "-s"], cwd=scratch, capture_output=True, check=True),
        "search for reports": lambda: ReportScan(scratch, 0, lambda: None),
    }
    for name, way in ways.items():
        print(f"{name:20} {min(timeit.repeat(way, number=1, repeat=args.rounds)):6.3f} s for {args.cases:,} files")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["store", "query", "scan"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", type=int, default=100_000, help="or files")
    parser.add_argument("--results", type=int, default=10_000_000)
    parser.add_argument("--tests", type=int, nargs="+", default=[100_000, 2_000, 100], help="in each job")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"store": store, "query": query, "scan": scan}[args.what](Path(scratch), args)


if __name__ == "__main__":
    main()
