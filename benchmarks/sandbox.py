"""Measures what a sandbox adds to a job.

    python benchmarks/sandbox.py [--repeats N]

A chain of empty jobs runs with and without a sandbox, in turns. The status is 1 if one adds over 25 ms to a job.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from beside_act import job, measure

JOBS = 40
TARGET_MS = 25


def write_project(folder: Path) -> None:
    """Each job fails unless it is in a sandbox exactly when it should be."""
    script = "case $PPID:$SANDBOX in 1:true) ;; 1:* | *:true) exit 1 ;; esac"
    jobs = {f"j{n}": job(script, **({"needs": f"j{n - 1}"} if n else {})) for n in range(JOBS)}
    (folder / ".github/workflows").mkdir(parents=True)
    (folder / ".github/workflows/w.yml").write_text(json.dumps({"on": "push", "jobs": jobs}))
    commit = "git init -qb main && git add -A && git -c user.name=bench -c user.email=bench@localhost commit -qm case"
    subprocess.run(commit, shell=True, cwd=folder, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    seconds: dict[str, list[float]] = {"false": [], "true": []}
    with tempfile.TemporaryDirectory() as top:
        write_project(folder := Path(top, "project"))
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
