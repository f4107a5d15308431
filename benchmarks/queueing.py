"""How much of a machine's GPU time the queue uses.

    python benchmarks/queueing.py [--only backlog|mixed|simulation] [--seeds N] [--lengths LEAST MOST STEP]

The real `stoker run` gets a capture of a machine with eight GPUs, and jobs that sleep.

backlog     16 one-GPU legs, and then 8 eight-GPU legs. The share counts only the sleeps, against the whole command.
mixed       For each seed, 40 jobs of 1, 2, 4 or 8 GPUs. The first run has no history, and so is in first-come order.
            The leases are sampled, from the first job's being queued to the last one's end. "In jobs" leaves out the
            health checks. To save time the first runs are made side by side, each on a machine of its own.
simulation  The same jobs for many more seeds, played through the scheduler alone.

The status is 1 if a target is missed.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.box import Box
from support.hosts import captured_host

from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.schedule import MachineState, schedule
from stoker.gpu.model import Gpu, GpuRequirements

GPUS = 8
TARGET = 0.88
SAMPLE_SECONDS = 0.02
SIMULATED_SEEDS = 200


class Job(NamedTuple):
    gpus: int
    seconds: float


class Span(NamedTuple):
    gpus: list[str]
    start: float
    end: float


class Outcome(NamedTuple):
    spans: list[Span]
    queue_seconds: float
    """From the first job's being queued to the last one's end."""
    leased_gpu_seconds: float

    @property
    def lower_bound(self):
        """The time in which the jobs would end if no GPU were ever idle."""
        return self.leased_gpu_seconds / GPUS

    @property
    def leased(self):
        return self.lower_bound / self.queue_seconds

    @property
    def in_jobs(self):
        return sum(len(span.gpus) * (span.end - span.start) for span in self.spans) / GPUS / self.queue_seconds

    @property
    def gaps(self):
        """For each job that had to wait, the time since the last of its GPUs was released."""
        gaps = []
        for span in self.spans:
            before = [other for other in self.spans if other.start < span.start and set(other.gpus) & set(span.gpus)]
            if before:
                gaps.append(span.start - max(other.end for other in before))
        assert min(gaps) >= 0, "two jobs had a GPU at the same time"
        return gaps


def random_jobs(seed, lengths):
    generator = random.Random(seed)
    least, most, step = lengths
    choices = [round(least + number * step, 3) for number in range(round((most - least) / step) + 1)]
    return [Job(generator.choice([1, 2, 4, 8]), generator.choice(choices)) for _ in range(40)]


def new_box(stack, jobs):
    box = stack.enter_context(closing(Box(Path(stack.enter_context(tempfile.TemporaryDirectory())))))
    captured_host(box.host, "mi210-x8")
    legs = [{"n": number, "gpus": job.gpus, "seconds": job.seconds} for number, job in enumerate(jobs)]
    job = f"runs-on: gpu-${{{{ matrix.gpus }}}}\nstrategy: {json.dumps({'matrix': {'include': legs}})}"
    box.steps("- run: sleep ${{ matrix.seconds }}", job=job)
    return box


def run(box):
    """Run the workflow. A GPU is leased while its lock file names a holder, which is read without taking the lock."""
    command, leased, last_look = box.start("run", "--json"), 0, time.monotonic()
    while command.process.poll() is None:
        time.sleep(SAMPLE_SECONDS)
        count = sum(bool(path.read_bytes().strip()) for path in box.host.glob("run/lock/stoker/*.lease"))
        now = time.monotonic()
        leased, last_look = leased + count * (now - last_look), now
    jobs = command.finish().json["runs"][0]["jobs"]

    def moment(job, key):
        return datetime.fromisoformat(job[key]).timestamp()

    spans = [Span(job["gpus"], moment(job, "started_at"), moment(job, "finished_at")) for job in jobs]
    return Outcome(spans, max(span.end for span in spans) - min(moment(job, "queued_at") for job in jobs), leased)


def backlog(seconds):
    jobs = [Job(1, seconds)] * 16 + [Job(8, seconds)] * 8
    ideal = sum(job.gpus * job.seconds for job in jobs) / GPUS
    print(
        "| Backlog | The command took | Lower bound | GPU time used | Median gap between jobs |\n|---|---|---|---|---|"
    )
    shares = []
    with ExitStack() as stack:
        box = new_box(stack, jobs)
        for name in ("No history", "With history"):
            began = time.monotonic()
            outcome = run(box)
            took = time.monotonic() - began
            shares.append(ideal / took)
            gap = statistics.median(outcome.gaps)
            print(f"| {name} | {took:.1f} s | {ideal:.1f} s | {shares[-1]:.1%} | {gap:.3f} s |", flush=True)
    return min(shares) >= TARGET


def mixed(seeds, lengths):
    print("| Seed | First-come order | With backfill | Lower bound | In jobs |\n|---|---|---|---|---|")
    with ExitStack() as stack:
        boxes = [new_box(stack, random_jobs(seed, lengths)) for seed in range(seeds)]
        with ThreadPoolExecutor(seeds) as threads:
            in_order = list(threads.map(run, boxes))
        backfilled = []
        for seed, box in enumerate(boxes):
            backfilled.append(outcome := run(box))
            cells = (f"{one.leased:.1%} in {one.queue_seconds:.1f} s" for one in (in_order[seed], outcome))
            print(f"| {seed} | {' | '.join(cells)} | {outcome.lower_bound:.1f} s | {outcome.in_jobs:.1%} |", flush=True)
    before, after = (statistics.median(one.leased for one in outcomes) for outcomes in (in_order, backfilled))
    print(f"| Median | {before:.1%} | {after:.1%} | | {statistics.median(one.in_jobs for one in backfilled):.1%} |")
    return after >= TARGET


def simulate(jobs, estimates):
    """Return the share of the GPU time that is leased. An estimate of None stands for a job with no history."""
    gpus = [Gpu(str(number), "amd", "gfx90a", "MI210", str(number), str(number)) for number in range(GPUS)]
    requests = [
        GpuRequest(GpuRequirements(job.gpus), seconds=(("MI210", estimate),) if estimate else ())
        for job, estimate in zip(jobs, estimates, strict=True)
    ]
    waiting, ends, expected_ends, now = list(range(len(jobs))), {}, {}, 0
    while waiting:
        machine = MachineState(gpus, {gpu: expected_ends[gpu] for gpu, end in ends.items() if end > now})
        starts, expected, *_ = schedule([requests[number] for number in waiting], machine, now)
        for place, chosen in starts.items():
            for gpu in chosen:
                ends[gpu.id] = now + jobs[waiting[place]].seconds
                expected_ends[gpu.id] = expected[place]
        waiting = [number for place, number in enumerate(waiting) if place not in starts]
        now = min(end for end in ends.values() if end > now)
    return sum(job.gpus * job.seconds for job in jobs) / GPUS / max(ends.values())


def simulation(lengths):
    print(f"| Simulated, {SIMULATED_SEEDS} seeds | Median share leased |\n|---|---|")
    noise = random.Random(0)
    for name, error in {
        "No history": None,
        "Exact lengths": 0,
        "Off by up to 10%": 0.1,
        "Off by up to 50%": 0.5,
    }.items():
        shares = []
        for seed in range(SIMULATED_SEEDS):
            jobs = random_jobs(seed, lengths)
            estimates = [None if error is None else job.seconds * noise.uniform(1 - error, 1 + error) for job in jobs]
            shares.append(simulate(jobs, estimates))
        print(f"| {name} | {statistics.median(shares):.1%} |")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["backlog", "mixed", "simulation"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lengths", type=float, nargs=3, default=[1, 5, 0.1], metavar=("LEAST", "MOST", "STEP"))
    parser.add_argument("--seconds", type=float, default=5, help="The length of each job of the backlog.")
    args = parser.parse_args()
    parts = {
        "backlog": lambda: backlog(args.seconds),
        "mixed": lambda: mixed(args.seeds, args.lengths),
        "simulation": lambda: simulation(args.lengths),
    }
    results = []
    for name in [args.only] if args.only else parts:
        results.append(parts[name]())
        print(f"\nThe load was {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores.\n", flush=True)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
