"""Queues many jobs on a real Kubernetes with three stand-in GPUs, and counts Stoker's requests in the audit log.

    python benchmarks/kubernetes.py [--jobs N] [--image full|small]

It needs root and what the scripts in .ci/setup install. The small image has neither Python nor git. The status is 1 if
a job fails or a pod is left.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import kubernetes
from support.box import Box

from stoker.processes.reaping import descendants


def measure(cluster: kubernetes.Cluster, box: Box, jobs: int, image: str) -> bool:
    kubernetes.attach(cluster, box).configure()
    matrix = f"strategy: {{matrix: {{n: {list(range(jobs))}}}}}"
    box.steps("- run: mark $RUNNER_NAME", f"runs-on: gpu\ncontainer: {image}\n{matrix}")
    began, cpu_before, most_pods, most_processes = time.monotonic(), cluster.cpu_seconds(), 0, 0
    run = box.start("run", "--json")
    while run.process.poll() is None:
        most_pods = max(most_pods, len(cluster.pods()))
        most_processes = max(most_processes, len(descendants(run.process.pid)))
        time.sleep(1)
    passed, left = Counter(run.finish(None).jobs.values())["success"], cluster.remains()
    print(f"{passed} of {jobs} jobs passed in {time.monotonic() - began:.0f} s, and {len(left)} pods are left")
    print(f"At most {most_pods} pods, and {most_processes} processes beside the engine")
    print(f"The cluster used {(cluster.cpu_seconds() - cpu_before) / jobs:.2f} CPU-seconds for each job")
    requests = Counter(cluster.requests())
    print(f"{requests.total()} requests, or {requests.total() / jobs:.2f} for each job:")
    for (verb, resource), count in requests.most_common():
        print(f"{count:7} {verb} {resource}")
    return passed == jobs and not left


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--image", choices=("full", "small"), default="full")
    options = parser.parse_args()
    if obstacle := kubernetes.obstacle():
        sys.exit(obstacle)
    with ExitStack() as stack:
        stack.callback((cluster := kubernetes.Cluster()).stop)
        stack.callback((box := Box(Path(stack.enter_context(tempfile.TemporaryDirectory())))).close)
        image = kubernetes.FULL if options.image == "full" else kubernetes.SMALL
        return 0 if measure(cluster, box, options.jobs, image) else 1


if __name__ == "__main__":
    sys.exit(main())
