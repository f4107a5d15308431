"""Times `stoker check` over 100 real workflows beside `act -l`, which only lists their jobs.

    python benchmarks/check.py PROJECT... [--act PATH] [--repeats N]

The PROJECTs are checkouts. Their workflows are pooled in one folder, each with all that it calls. Both programs run on
two cores, in turns, inside a network namespace with no way out, since act calls an outside host when it starts. The
status is 1 if the target is missed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from beside_act import isolate

import stoker
from stoker.errors import StokerError
from stoker.project import catalog

COUNT = 100
TARGET = 3


def timed(command: list[str], folder: Path) -> tuple[float, subprocess.CompletedProcess[str]]:
    env = os.environ | {"HOME": str(folder), "XDG_CONFIG_HOME": str(folder), "XDG_CACHE_HOME": str(folder)}
    start = time.perf_counter()
    result = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return time.perf_counter() - start, result


def pool(projects: list[Path], top: Path, act: str) -> list[Path]:
    """Copy COUNT workflows into one folder, taking from each project in turn, and return the copies.

    A workflow that either program refuses is left out, since act stops at the first refusal.
    """
    folder = top / ".github/workflows"
    folder.mkdir(parents=True)
    files = [(n, path, root) for root in projects for n, path in enumerate(catalog.files_in(root))]
    chosen: dict[str, Path] = {}
    for _, path, root in sorted(files):
        try:
            family = [root / member.file for member in catalog.load_file(path, root).workflow.with_callees()]
        except StokerError:
            continue
        together = {file.name: file for file in family} | chosen
        fits = len(together) <= COUNT and all(together[file.name] == file for file in family)
        if (
            fits
            and together != chosen
            and not any(timed([act, "-l", "-W", str(file)], top)[1].returncode for file in family)
        ):
            chosen = together
    if len(chosen) < COUNT:
        sys.exit(f"these projects give {len(chosen)} workflows, and {COUNT} are needed")
    return [Path(shutil.copy(path, folder)) for path in chosen.values()]


def compare(projects: list[Path], top: Path, act: str, repeats: int) -> float:
    subprocess.run(["git", "init", "-q", top], check=True)
    files = pool(projects, top, act)
    ours, theirs = [], []
    for _ in range(1 + repeats):
        ours.append(timed([str(Path(sys.executable).with_name("stoker")), "check", "--json"], top))
        theirs.append(timed([act, "-l"], top))
    if any(result.returncode > 1 or result.stderr for _, result in ours) or any(run.returncode for _, run in theirs):
        sys.exit(f"a run failed:\n{ours[-1][1].stderr[-2000:]}{theirs[-1][1].stderr[-2000:]}")
    own, peer = (statistics.median(seconds for seconds, _ in runs[1:]) for runs in (ours, theirs))  # the first warms up
    lines = sum(path.read_bytes().count(b"\n") for path in files)
    print(f"{len(files)} workflows, {lines:,} lines, {len(json.loads(ours[-1][1].stdout)['findings'])} findings")
    print(f"stoker check {own:.3f} s, act -l {peer:.3f} s: ratio {own / peer:.2f}, target {TARGET}")
    return own / peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("projects", nargs="+", type=Path)
    parser.add_argument("--act", default="act")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not (act := shutil.which(args.act)):
        sys.exit("this needs act: give --act PATH")
    isolate(args.isolated, Path(stoker.__file__).parent)
    print(subprocess.check_output([act, "--version"], text=True).strip())
    with tempfile.TemporaryDirectory() as top:
        ratio = compare([path.resolve() for path in args.projects], Path(top), os.path.abspath(act), args.repeats)
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
