"""Times `stoker parallel` beside one pytest run and pytest-xdist, and compares the outcome of every test.

    python benchmarks/parallel.py CHECKOUT FILE... [--per-gpu K] [--workers N] [--only NAME]... [--keep FOLDER]

The files are relative to the checkout, and this Python must be able to run their tests. A first pass, which is not
compared, fills the caches that all then share (Triton's, Python's and the kernel's), and gives Stoker the files' times.
With --keep, a later call with the same folder goes on from there, so the work can be divided with --only.
The status is 1 if any outcome differs from that of the single run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

WARM_UP, SINGLE, XDIST, PARALLEL = "warm-up", "pytest", "xdist", "parallel"
SHOWN_DIFFERENCES = 20


def read_outcomes(report: Path) -> Counter[tuple[str, str]]:
    """Count each test's name and outcome. This does not use Stoker's reader, so that it checks the merged report."""
    found: Counter[tuple[str, str]] = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        kinds = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        found[f"{case.get('classname')}::{case.get('name')}", "+".join(kinds) or "passed"] += 1
    return found


def commands(args: argparse.Namespace) -> dict[str, list[str]]:
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={args.keep / 'report.xml'}"]
    stoker = [sys.executable, "-m", "stoker", "parallel", f"--per-gpu={args.per_gpu}", "--json"]
    parallel = [*stoker, "--", *pytest, "{}", ":::", *args.files]
    return {
        WARM_UP: parallel,
        PARALLEL: parallel,
        XDIST: [*pytest, "-n", str(args.workers or args.per_gpu), *args.files],
        SINGLE: [*pytest, *args.files],
    }


def measure(name: str, command: list[str], checkout: Path, keep: Path) -> None:
    """Run one way of testing, keep its time, report and output under its name, and say how it went."""
    env = os.environ | {"STOKER_HOME": str(keep / "store"), "TRITON_CACHE_DIR": str(keep / "triton")}
    env |= {"TORCHINDUCTOR_CACHE_DIR": str(keep / "inductor")}
    (report := keep / "report.xml").unlink(missing_ok=True)
    with (keep / f"{name}.out").open("wb") as out, (keep / f"{name}.err").open("wb") as err:
        start = time.perf_counter()
        status = subprocess.call(command, cwd=checkout, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        seconds = time.perf_counter() - start
    if status not in (0, 1) or not report.exists():
        ends = ((keep / f"{name}.{stream}").read_text(errors="replace")[-3000:] for stream in ("out", "err"))
        sys.exit(f"{name} ended with the status {status}:\n{''.join(ends)}")
    totals = Counter(outcome for _, outcome in read_outcomes(report).elements())
    report.rename(keep / f"{name}.xml")
    (keep / f"{name}.seconds").write_text(str(seconds))
    print(f"{name}: {seconds:.1f} s, status {status}, {dict(totals)}", flush=True)
    if name in (WARM_UP, PARALLEL):
        for item in json.loads((keep / f"{name}.out").read_text())["items"]:
            print(f"    {item['item']}: {item['seconds']:.1f} s, tries: {item['tries']}", flush=True)


def compare(keep: Path) -> bool:
    """Print a table of what has been measured so far. Return False if any outcome differs from the single run's."""
    if not (keep / f"{SINGLE}.xml").exists():
        return True
    expected, base = read_outcomes(keep / f"{SINGLE}.xml"), float((keep / f"{SINGLE}.seconds").read_text())
    differences = []
    print("\n| How | Time | Ratio to one pytest run | Tests | Outcomes that differ |\n|---|---|---|---|---|")
    for name in (name for name in (SINGLE, XDIST, PARALLEL) if (keep / f"{name}.xml").exists()):
        found, seconds = read_outcomes(keep / f"{name}.xml"), float((keep / f"{name}.seconds").read_text())
        different = sorted({test for test, _ in (found - expected) + (expected - found)})
        differences += (f"{name} differs in {test}" for test in different[:SHOWN_DIFFERENCES])
        print(f"| {name} | {seconds:.1f} s | {seconds / base:.2f} | {found.total()} | {len(different)} |")
    print(*differences, sep="\n")
    return not differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--per-gpu", type=int, default=8)
    parser.add_argument("--workers", type=int, help="for pytest-xdist; by default as many as --per-gpu")
    parser.add_argument("--only", action="append", choices=(PARALLEL, XDIST, SINGLE))
    parser.add_argument("--keep", type=Path, help="a folder for the caches, logs and reports")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.keep = (args.keep or Path(scratch)).absolute()
        args.keep.mkdir(parents=True, exist_ok=True)
        for name, command in commands(args).items():
            is_wanted = not (args.keep / f"{name}.xml").exists() if name == WARM_UP else name in (args.only or [name])
            if is_wanted:
                measure(name, command, args.checkout, args.keep)
        sys.exit(0 if compare(args.keep) else 1)


if __name__ == "__main__":
    main()
