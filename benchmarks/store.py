"""Measures how much the store grows, and how long its clean-up delays other writers.

    python benchmarks/store.py snapshots [--stoker PATH]   runs after small edits, beside a large untracked file
    python benchmarks/store.py samples                     a day of eight busy GPUs, and webhooks while gc removes it

`--stoker` names another release's command, to compare with.
"""

import argparse
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import msgspec
from support import box as boxes
from support.server import Server

from stoker.gpu.health.records import GpuSample
from stoker.store.store import Store

MIB = 1 << 20
_PAGE_PRAGMAS = ("page_count", "freelist_count", "page_size")


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def snapshots(box: boxes.Box, options: argparse.Namespace) -> None:
    box.steps("- run: 'true'", name="bare.yml")
    box.steps("- uses: actions/checkout@v4\n- run: test -s weights.bin", name="checkout.yml")
    box.commit()
    with (box.repo / "weights.bin").open("wb") as file:
        for _ in range(options.mebibytes):
            file.write(os.urandom(MIB))
    for edit, workflow in enumerate(("bare.yml", "bare.yml", "checkout.yml"), 1):
        box.write("edit", str(edit))
        before = children_cpu()
        box.run(f".github/workflows/{workflow}")
        stored = sum(path.stat().st_size for path in box.store.rglob("*") if path.is_file())
        print(f"edit {edit}, {workflow}: {children_cpu() - before:.1f} s of CPU, store {stored / MIB:.0f} MiB")


def one_second(rng: random.Random, second: int) -> list[GpuSample]:
    """Return a sample for each of eight GPUs. Every measure changes each second, which compresses badly."""
    return [
        GpuSample(
            f"GPU-{gpu}c6e1a52-7f0b-4d1e-9a57-3c2b8d90e4f1",
            1_800_000_000 + second + rng.random() / 50,
            rng.randrange(60, 101) / 100,
            rng.randrange(60_000, 70_000, 2) * MIB,
            rng.randrange(400_000, 700_000) / 1000,
            rng.randrange(60, 75),
        )
        for gpu in range(8)
    ]


def samples(box: boxes.Box, options: argparse.Namespace) -> None:
    box.steps("- run: 'true'")
    box.commit()
    for job, form in enumerate(("a row each, as in 0.1.0", "packed"), 1):
        box.run()
        rng = random.Random(1)
        with Store(box.store) as store:
            execute = store.database.execute
            with store.database.transaction():
                for second in range(int(3600 * options.hours)):
                    if form == "packed":
                        store.gpu_health.add_telemetry(job, 1, one_second(rng, second))
                        continue
                    for sample in one_second(rng, second):
                        execute("INSERT INTO sightings VALUES (?, 1, ?)", (job, msgspec.json.encode(sample).decode()))
            pages, free, size = (execute(f"PRAGMA {name}").fetchone()[0] for name in _PAGE_PRAGMAS)
        with Server(box) as server:
            gc, waits = box.start("gc", "--days", 0), []
            while gc.process.poll() is None:
                began = time.monotonic()
                server.post("ping", {"repository": server.repository()}).raise_for_status()
                waits.append(time.monotonic() - began)
                time.sleep(0.01)
            gc.finish()
        print(
            f"{form}: store {(pages - free) * size / MIB:.1f} MiB, slowest of {len(waits)} webhooks {max(waits):.2f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["snapshots", "samples"])
    parser.add_argument("--stoker")
    parser.add_argument("--mebibytes", type=int, default=1024)
    parser.add_argument("--hours", type=float, default=24)
    options = parser.parse_args()
    boxes.PATIENCE = 900
    if options.stoker:
        boxes.STOKER[:] = [options.stoker]
    with tempfile.TemporaryDirectory() as top:
        box = boxes.Box(Path(top))
        try:
            (snapshots if options.what == "snapshots" else samples)(box, options)
        finally:
            box.close()


if __name__ == "__main__":
    main()
