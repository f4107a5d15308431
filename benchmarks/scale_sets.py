"""How long the service takes from GitHub's message to the start of a runner, beside a bare autoscaler in the same run.

    python benchmarks/scale_sets.py [--rounds N] [--limit SECONDS]

Both start GitHub's real runner, for the tests' stand-in for GitHub, in a network with no way out. The bare one only
registers a runner, links its files into a new folder and starts it. Stoker's GPUs are those of a captured machine, so
its time holds a health check that reads their files, and no test kernel. Between the jobs, the leases are sampled.

It needs root, and `.ci/setup/runner.sh`. The status is 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.box import Box, until
from support.hosts import captured_host
from support.real_runner import RUNNER
from support.scale_sets import closed_github, workflow
from support.scale_sets_checks import gpu_states, scale_set, settle
from support.scale_sets_client import connected

JOB = workflow("mark running; await go")
IDLE_SAMPLES = 10


def listener_started_at(after):
    """Return when the kernel made the runner's process, by the monotonic clock. It counts in ticks of 10 ms."""
    asleep = time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
    starts = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            name, _, fields = (path / "stat").read_text().rpartition(") ")
            is_ours = os.readlink(path / "ns/net") == os.readlink("/proc/thread-self/ns/net")
            if is_ours and name.endswith("(Runner.Listener"):
                starts.append((int(fields.split()[19]) + 1) / os.sysconf("SC_CLK_TCK") - asleep)
    (started_at,) = (start for start in starts if start >= after)
    return started_at


def measure(github, job):
    """Let a queued job run. Return the seconds from its message to its runner's start, and to its first step."""
    github.box.marked("running")
    told = job.times["told"]
    delays = listener_started_at(told) - told, time.monotonic() - told
    github.box.mark("go")
    github.wait(job)
    github.box.clear_marks()
    assert job.result == "succeeded", job.log
    return delays


def bare_round(github, client, set_id, session):
    job = github.queue("bare", JOB)
    while "told" not in job.times:
        client.read(set_id, session)
    config = client.register_runner(set_id, f"bare-{job.id}").config
    with tempfile.TemporaryDirectory(prefix="job-", dir=RUNNER.parent) as root:
        subprocess.run(["cp", "-al", RUNNER / "bin", RUNNER / "externals", root], check=True)
        env = github.box.env | {"ACTIONS_RUNNER_INPUT_JITCONFIG": config}
        with subprocess.Popen([f"{root}/bin/Runner.Listener", "run"], env=env, stdout=subprocess.DEVNULL):
            return measure(github, job)


def count_leased_while_idle(server):
    leased = 0
    for _ in range(IDLE_SAMPLES):
        leased += gpu_states(server).count("leased")
        time.sleep(0.3)
    return leased


def print_row(name, summarise, ours, peer):
    ours, peer = summarise(ours), summarise(peer)
    print(f"| {name} | {ours * 1000:,.0f} ms | {peer * 1000:,.0f} ms | {ours / peer:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--limit", type=float, default=1)
    args = parser.parse_args()
    ours, peer, leased = [], [], 0
    with tempfile.TemporaryDirectory() as top, closing(Box(Path(top))) as box, closed_github(box) as github:
        captured_host(box.host, "mi210-x8")
        github.poll_seconds = 50
        with github.served(scale_set(github, gpus=2, runner=RUNNER)) as server, connected(github) as client:
            set_id, session = client.listen("bare")
            until(lambda: github.capacities.get("gpu"), "the service to listen")
            for _ in range(args.rounds):
                leased += count_leased_while_idle(server)
                ours.append(measure(github, github.queue("gpu", JOB)))
                settle(github, server)
                peer.append(bare_round(github, client, set_id, session))

    (our_starts, our_steps), (peer_starts, peer_steps) = zip(*ours, strict=True), zip(*peer, strict=True)
    print("| From GitHub's message to | Stoker | Bare autoscaler | Ratio |\n|---|---|---|---|")
    print_row("The runner's start, median", statistics.median, our_starts, peer_starts)
    print_row("The runner's start, slowest", max, our_starts, peer_starts)
    print_row("The first step, median", statistics.median, our_steps, peer_steps)
    print(f"\nLeased GPUs in {IDLE_SAMPLES * args.rounds} samples with nothing queued: {leased}")
    sys.exit(0 if max(our_starts) < args.limit and not leased else "a target was missed")


if __name__ == "__main__":
    main()
