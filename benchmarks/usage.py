"""Times `stoker usage` on simulated jobs, beside a plain SQL scan of the same store. Both include start-up.

    python benchmarks/usage.py [--jobs N] [--home FOLDER]

With `--home`, the store is kept, and is used again if it exists.
"""

import argparse
import json
import math
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stoker.gpu.health.records import GpuIdentity, GpuSample, MachineIdentity
from stoker.results.model import JobObservation, ParsedReport
from stoker.store.history.gpu_samples import pack
from stoker.store.history.records import JobRecord, RunRecord, StepRecord
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store

PROJECTS = ("acme/kernels", "acme/kernels", "acme/compiler", "acme/serving")
WORKFLOWS = ("ci.yml", "ci.yml", "ci.yml", "nightly.yml", "wheels.yml")
RUNNERS = {"h100-1gpu": 1, "h100-2gpu": 2, "mi300-1gpu": 1, "mi300-8gpu": 8}
TESTS = [f"tests/test_ops.py::test_case[{number}]" for number in range(100)]
JOBS_PER_RUN = 20
SCAN = """
import sqlite3, sys
query = "SELECT total((finished_at - started_at) * json_array_length(gpus)) / 3600 FROM jobs"
print(sqlite3.connect(sys.argv[1]).execute(query).fetchone()[0])
"""


def add_job(store: Store, rng: random.Random, run: RunRecord, leg: int, queued_at: float, block: bytes) -> None:
    """Store a job with its steps, samples and tests. Two tests are flaky, and one of 32 machines is bad."""
    label, machine = list(RUNNERS)[leg % 4], f"rig-{leg % 4}-{rng.randrange(8)}"
    gpus = tuple(f"GPU-{machine}-{gpu}c6e1a52-7f0b-4d1e-9a57" for gpu in range(RUNNERS[label]))
    failed = [test for test in (7, 42) if rng.random() < 0.015]
    if machine == "rig-1-3" and rng.random() < 0.3:
        failed.append(rng.randrange(len(TESTS)))
    name, conclusion = f"test ({label}, {leg // 4})", "failure" if failed else "success"
    job = JobRecord(run=run.id, attempt=1, key=name, path="test", name=name, labels=("self-hosted", label))
    store.runs.save_job(job)
    job.status, job.conclusion, job.machine, job.gpus, job.boards = "completed", conclusion, machine, gpus, gpus
    job.identity = MachineIdentity(
        machine, "6.8.0", tuple(GpuIdentity(gpu, gpu, "nvidia", label, "sm90") for gpu in gpus)
    )
    job.queued_at, job.started_at = queued_at, queued_at + rng.expovariate(1 / (60 * len(gpus)))
    job.finished_at = job.started_at + rng.lognormvariate(6, 0.7)
    store.runs.save_job(job)
    for number in range(1, 5):
        store.runs.save_step(
            StepRecord(job.id, number, "Step", "success", "success", "", job.started_at, job.finished_at)
        )
    store.gpu_health.add_telemetry(job.id, 1, [GpuSample(gpu, job.started_at, rng.random()) for gpu in gpus])
    store.gpu_health.pack_samples(job.id)
    store.database.execute("INSERT INTO sample_blocks (job, samples, body) VALUES (?, 400, ?)", (job.id, block))
    observed = JobObservation(project=run.project, source=source_for_job(job.id), time=job.started_at, run=str(run.id))
    observed.workflow, observed.job, observed.commit, observed.branch = run.file, name, run.sha, run.branch
    observed.machine, observed.boards, observed.hardware, observed.conclusion = machine, gpus, label, conclusion
    failures = dict.fromkeys(failed, "wrong sum")
    report = ParsedReport(digest="1", tests=TESTS, seconds=[0.1] * len(TESTS), failures=failures, holds_tests=True)
    store.results.add(observed, [report])


def fill(home: Path, jobs: int) -> None:
    """To save time, most of each job's samples are copies of one block. They take their room, and are in no sum."""
    rng, start = random.Random(1), time.time() - 90 * 86_400
    block = pack(
        [
            (1, GpuSample("0", start + second, rng.randrange(100) / 100, 2**34, rng.randrange(700)))
            for second in range(400)
        ]
    )
    with Store(home) as store, store.database.transaction():
        for number in range(0, jobs, JOBS_PER_RUN):
            file = f".github/workflows/{rng.choice(WORKFLOWS)}"
            about = {
                "event": "push",
                "ref": "refs/heads/main",
                "branch": "main",
                "actor": "dev",
                "sha": f"{number:040x}",
            }
            run = RunRecord(project=rng.choice(PROJECTS), file=file, workflow="CI", status="completed", **about)
            store.runs.create(run, b"{}")
            for leg in range(JOBS_PER_RUN):
                add_job(store, rng, run, leg, start + 89 * 86_400 * number / jobs, block)


def measure(name: str, command: list[str], home: Path, rounds: int) -> str:
    """Print the median times of a command, and return its output."""
    walls, cpus = [], []
    for _ in range(rounds):
        began, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
        output = subprocess.check_output(command, cwd=home, env=os.environ | {"STOKER_HOME": str(home)}, text=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        walls.append(time.monotonic() - began)
        cpus.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    print(f"{name:28} {statistics.median(walls):.2f} s, {statistics.median(cpus):.2f} s of CPU")
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--home", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = (options.home or Path(scratch)).absolute()
        if not (home / "stoker.db").exists():
            fill(home, options.jobs)
        scan = [sys.executable, "-c", SCAN, str(home / "stoker.db")]
        gpu_hours = float(measure("SQL scan, GPU hours only", scan, home, options.rounds))
        for flags in ("--by project", "--by workflow", "--by job", "--by runner", "--by project --judge-all"):
            command = [sys.executable, "-m", "stoker", "usage", "--json", *flags.split()]
            report = json.loads(measure(flags, command, home, options.rounds))
            assert math.isclose(sum(row["gpu_hours"] for row in report["rows"]), gpu_hours), "the totals differ"
            lost = report["total"]["flaky_gpu_hours"], report["total"]["bad_machine_gpu_hours"]
            print("    GPU hours lost to flaky tests and to bad machines: {:.0f} and {:.0f}".format(*lost))


if __name__ == "__main__":
    main()
