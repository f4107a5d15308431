"""Measures what a sandbox adds to a job.

    python benchmarks/sandbox.py [--repeats N]

A chain of empty jobs runs with and without a sandbox, in turns. The status is 1 if one adds over 25 ms to a job.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from beside_act import chain, measure, write_project

JOBS = 40
TARGET_MS = 25
SCRIPT = "case $PPID:$SANDBOX in 1:true) ;; 1:* | *:true) exit 1 ;; esac"
"""Fails unless the job is in a sandbox exactly when it should be."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    seconds: dict[str, list[float]] = {"false": [], "true": []}
    with tempfile.TemporaryDirectory() as top:
        write_project(folder := Path(top, "project"), chain(JOBS, SCRIPT))
        env, settings = os.environ | {"STOKER_HOME": f"{top}/store"}, Path(top, "settings.toml")
        for _ in range(1 + repeats):  # the first warms up
            for setting, times in seconds.items():
                settings.write_text(f'[runners."*"]\nsandbox = {setting}\nenv = {{ SANDBOX = "{setting}" }}\n')
                command = [sys.executable, "-m", "stoker", "run", "--config", str(settings)]
                times.append(measure(command, folder, env)[0])
    without, within = (1000 * statistics.median(times[1:]) / JOBS for times in seconds.values())
    print("| User | A job without | A job within | Ratio | Added |\n|---|---|---|---|---|")
    user = "An ordinary user" if os.geteuid() else "root"
    print(f"| {user} | {without:.1f} ms | {within:.1f} ms | {within / without:.2f} | {within - without:.1f} ms |")
    sys.exit(within - without > TARGET_MS)


if __name__ == "__main__":
    main()
