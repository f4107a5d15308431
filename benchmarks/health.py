"""Times the check before a job beside PyTorch's start, and a job with and without the watch, on a real NVIDIA GPU.

    python benchmarks/health.py [--checks N] [--pairs N]

It needs PyTorch and an idle GPU. The status is 1 if a target is missed.
"""

import argparse
import os
import select
import statistics
import subprocess
import sys
import time
from pathlib import Path

from stoker.config.health import HealthConfig
from stoker.gpu.health.check import HealthCheck
from stoker.gpu.health.monitor import GpuMonitor
from stoker.gpu.inventory import discover

PEER = "import torch; a = torch.ones(1024, 1024, device='cuda'); (a @ a).sum().item()"
# For each line that it reads: large products, which the GPU limits, then small kernels, which the driver limits.
JOB = """
import sys, time, torch
large, small = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16), torch.ones(16, device="cuda")
def timed(work, count):
    start = time.perf_counter()
    for _ in range(count):
        work()
    torch.cuda.synchronize()
    return time.perf_counter() - start
for _ in sys.stdin:
    print(timed(lambda: large @ large, 5000), timed(small.neg_, 250_000), flush=True)
"""


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def verdict(name, figure, met):
    print(f"{name:<58}{figure}{'' if met else '  MISSED'}", flush=True)
    return met


def checks(gpu, count):
    def check():
        return HealthCheck([gpu], HealthConfig(), Path.cwd()).wait()[0]

    def peer():
        subprocess.run([sys.executable, "-c", PEER], check=True)

    peer()  # so that its files are in the page cache
    theirs = statistics.median(timed(peer)[0] for _ in range(3))
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    first = statistics.median(timed(check)[0] for _ in range(3))
    del os.environ["CUDA_CACHE_DISABLE"]
    times, checkups = zip(*(timed(check) for _ in range(count)), strict=True)
    ours, alarms = statistics.median(times), [checkup for checkup in checkups if checkup.result != "pass"]
    share = min(checkup.verified_memory / (checkup.free_memory or 1) for checkup in checkups)
    for checkup in alarms[:3]:
        print(checkup)
    print(f"{'import torch and one product':<58}{theirs:.2f} s")
    print(f"{'Check, with the PTX compiled anew':<58}{first:.2f} s")
    print(f"{'Check, slowest':<58}{max(times):.2f} s")
    return [
        verdict("Check, median (at most 1.5 s)", f"{ours:.2f} s", ours <= 1.5),
        verdict("Check over PyTorch (at most 0.25)", f"{ours / theirs:.3f}", ours <= theirs / 4),
        verdict("Free memory verified, least (at least 95%)", f"{share:.1%}", share >= 0.95),
        verdict(f"Checks of {count} that did not pass (none)", len(alarms), not alarms),
    ]


def watching(gpu, pairs):
    """Each pair runs in the opposite order to the last, so that a warming GPU favours neither side."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", JOB], **pipes) as job:

        def turn(watched):
            watch = GpuMonitor([gpu], HealthConfig()) if watched else None
            if watch:
                select.select([watch], [], [])  # until its first sample
            print(file=job.stdin, flush=True)
            times = list(map(float, job.stdout.readline().split()))
            if watch:
                assert len(watch.finish()) > 2
            return times

        turn(False)
        ratios = []
        for pair in range(pairs):
            times = {watched: turn(watched) for watched in ((True, False) if pair % 2 else (False, True))}
            ratios.append([ours / bare for ours, bare in zip(times[True], times[False], strict=True)])
    met = []
    for name, column in zip(("large products", "small kernels"), zip(*ratios, strict=True), strict=True):
        cost, error = statistics.mean(column) - 1, statistics.stdev(column) / pairs**0.5
        met.append(verdict(f"Cost of watching {name} (under 1%)", f"{cost:+.2%} ± {error:.2%}", cost < 0.01))
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checks", type=int, default=200, help="how many in a row; 0 leaves them out")
    parser.add_argument("--pairs", type=int, default=20, help="of turns with and without the watch; 0 leaves them out")
    options = parser.parse_args()
    gpu = next((gpu for gpu in discover().gpus if gpu.vendor == "nvidia" and not gpu.processes), None)
    if gpu is None:
        sys.exit("this needs an idle NVIDIA GPU")
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu.id
    print(f"{gpu.model}, driver {gpu.driver}")
    met = checks(gpu, options.checks) if options.checks else []
    met += watching(gpu, options.pairs) if options.pairs else []
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
