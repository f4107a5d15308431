"""Sends a large file through the cache and artifact services with the real toolkit, and watches Stoker's memory.

    python benchmarks/large_transfer.py [--mib N] [--node 20|24] [--place host|docker|podman]...

It needs what .ci/setup/actions.sh installs, and for a container root and .ci/setup/debian.sh. The status is 1 if
a file comes back changed or the memory passes its limit.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.box import STOKER, Box
from support.engines import FULL, Engine, container
from support.node import TOOLKIT, give_node, script, toolkit_action

LIMIT = 150
TRIPS = {
    "cache v2": "await cache.saveCache(['f'], 'two'); fs.rmSync('f'); await cache.restoreCache(['f'], 'two');",
    "cache v1": """delete process.env.ACTIONS_CACHE_SERVICE_V2;
        await cache.saveCache(['f'], 'one'); fs.rmSync('f'); await cache.restoreCache(['f'], 'one');""",
    "artifact": """const {id} = await artifact.uploadArtifact('a', ['f'], '.', {compressionLevel: 0});
        fs.rmSync('f'); await artifact.downloadArtifact(id);""",
}


def own_processes(box: Box) -> Iterator[Path]:
    """Yield the /proc folders of the engine, fork server, supervisor and worker, and of the relay in a container."""
    command, store = "\0".join(STOKER).encode(), os.fsencode(box.store)
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            line = (process / "cmdline").read_bytes()
            if line.startswith((command, b"stoker-relay")):
                sign = "environ" if line.startswith(command) else "mountinfo"
                if store in (process / sign).read_bytes():
                    yield process


def memory_of(process: Path) -> tuple[float, float]:
    """Return a process's RSS and PSS in MiB. PSS divides each shared page among the processes that share it."""
    rows = dict(line.split()[:2] for line in (process / "smaps_rollup").read_text().splitlines()[1:])
    return int(rows.get("Rss:", 0)) / 1024, int(rows.get("Pss:", 0)) / 1024


def measure(box: Box, place: str, trip: str, mib: int) -> bool:
    job = "" if place == "host" else container(box, box.engine.image(FULL), [f"{TOOLKIT}:{TOOLKIT}:ro"])
    check = "run: mark $(cksum < f)"
    steps = [f"run: dd if=/dev/urandom of=f bs=1M count={mib} iflag=fullblock", check, script(TRIPS[trip]), check]
    box.steps("".join(f"- {step}\n" for step in steps), job=job)
    started, largest, together, count = box.start("run"), 0.0, 0.0, 0
    while started.process.poll() is None:
        with suppress(OSError):
            sizes = [memory_of(process) for process in own_processes(box)]
            largest = max([largest, *(resident for resident, _ in sizes)])
            together, count = max(together, sum(share for _, share in sizes)), max(count, len(sizes))
        time.sleep(0.05)
    started.finish()
    before, after = box.marks
    print(f"| {place} | {trip} | {before == after} | {largest:.0f} MiB | {together:.0f} MiB | {count} |", flush=True)
    return before == after and 0 < together < LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--place", action="append", choices=("host", "docker", "podman"))
    parser.add_argument("--node", type=int, choices=(20, 24), default=24)
    args = parser.parse_args()
    print("| Place | Service | Intact | Largest process (RSS) | All together (PSS) | Processes |\n" + "|---" * 6 + "|")
    passed = True
    for place in args.place or ("host", "docker"):
        with ExitStack() as stack:
            if engine := place != "host" and Engine(place):
                stack.callback(engine.stop)
            for trip in TRIPS:
                with tempfile.TemporaryDirectory() as top:
                    box = engine.attach(Box(Path(top))) if engine else Box(Path(top))
                    give_node(box, args.node)
                    box.env["FORCE_JAVASCRIPT_ACTIONS_TO_NODE24"] = str(args.node == 24)
                    toolkit_action(box)
                    passed &= measure(box, place, trip, args.mib)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
