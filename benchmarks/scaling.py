"""Checks that ten times the work costs at most twelve times the time.

    python benchmarks/scaling.py [--repeats N]

Whole-process wall time of `stoker run`, the best of its repeats. The status is 1 if a ratio is above 12.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from beside_act import SECRET, check_and_drop_logs, job, measure, printing

LIMIT = 12
CASES = {
    "steps": (200, lambda count: {"a": job(*["true"] * count)}),
    "legs": (
        250,
        lambda count: {f"j{n}": job("true", strategy={"matrix": {"x": [*range(250)]}}) for n in range(count // 250)},
    ),
    "log lines": (10**6, printing),
}


def seconds(jobs: dict[str, object], lines: int) -> float:
    with tempfile.TemporaryDirectory() as top:
        (folder := Path(top, "project/.github/workflows")).mkdir(parents=True)
        (folder / "w.yml").write_text(json.dumps({"on": "push", "jobs": jobs}, indent=1))
        command = [sys.executable, "-m", "stoker", "run", "--event", "push", "--secret", f"S={SECRET}"]
        taken, _ = measure(command, Path(top, "project"), os.environ | {"STOKER_HOME": f"{top}/store"})
        check_and_drop_logs(Path(top, "store"), lines)
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=2)
    repeats, ratios = parser.parse_args().repeats, []
    print("| Work | Time | Ten times the work | Ratio |\n|---|---|---|---|")
    for name, (base, make) in CASES.items():
        small, large = (
            min(seconds(make(count), count if make is printing else 0) for _ in range(repeats))
            for count in (base, 10 * base)
        )
        ratios.append(large / small)
        print(f"| {base:,} {name} | {small:.2f} s | {large:.2f} s | {ratios[-1]:.1f} |", flush=True)
    sys.exit(max(ratios) > LIMIT)


if __name__ == "__main__":
    main()
