"""Measures how long a one-step job takes to record its environment: `python benchmarks/environment.py`."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

JOBS = 30
WORKFLOW = f"""
on: push
jobs:
  a:
    runs-on: ubuntu-latest
    strategy: {{max-parallel: 1, matrix: {{n: {list(range(JOBS))}}}}}
    steps: [run: "true"]
"""


def measure(top: Path, packages: int) -> list[float]:
    """Return the seconds that each job took, with a virtual environment of so many packages on PATH."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", top / "venv"], check=True)
    (folder,) = top.glob("venv/lib/*/site-packages")
    for number in range(packages):
        (folder / f"package_{number}").mkdir()
        (folder / f"package_{number}-1.{number}.dist-info").mkdir()
    os.utime(folder, (0, 0))  # it was there before the job
    (top / "project/.github/workflows").mkdir(parents=True)
    (top / "project/.github/workflows/w.yml").write_text(WORKFLOW)
    env = os.environ | {"STOKER_HOME": str(top / "store"), "STOKER_LOG": "debug"}
    env["PATH"] = f"{top}/venv/bin:{env['PATH']}"

    def stoker(*args: str) -> "subprocess.CompletedProcess[str]":
        command = [sys.executable, "-m", "stoker", *args]
        return subprocess.run(command, cwd=top / "project", env=env, capture_output=True, text=True, check=True)

    log = stoker("run").stderr
    if stoker("show", "--json").stdout.count('"kind": "package"') != JOBS * packages:
        sys.exit("the jobs did not see the virtual environment")
    return [float(seconds) for seconds in re.findall(r"recorded its environment in (\S+) s", log)]


if __name__ == "__main__":
    for count in (0, 300):
        with tempfile.TemporaryDirectory(dir=Path.home()) as scratch:  # a job has a /tmp of its own
            times = measure(Path(scratch), count)
        print(f"{count} packages: median {1000 * statistics.median(times):.1f} ms, least {1000 * min(times):.1f} ms")
