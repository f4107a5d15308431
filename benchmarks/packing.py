"""Times a project's test files as matrix legs on one NVIDIA GPU: in turn, with `pack = true`, and all started by hand.

    python benchmarks/packing.py CHECKOUT FILE... [--repeats N]

All three use this Python and one Triton cache, which a first run by hand has filled. Every test's outcome is compared.
In two last packed runs, a leg suddenly takes the whole GPU: once after its neighbours have memory there, so that it
fails itself, and once before, so that they fail. The status is 1 if a target is missed, or if either repeated no leg.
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
from typing import Any
from xml.etree import ElementTree

MOST_OF_IN_TURN = 0.25
MOST_OF_BY_HAND = 1.25
FINDINGS = ("bad_machines", "bad_boards", "suspects", "flaky_tests", "broken", "undecided")
TAKE_THE_WHOLE_GPU = """
import sys, time, torch
when, seconds = sys.argv[1], float(sys.argv[2])
whole = int(0.985 * torch.cuda.mem_get_info()[1])
deadline = time.monotonic() + seconds
while when == "after" and torch.cuda.mem_get_info()[0] >= whole and time.monotonic() < deadline:
    time.sleep(0.05)
memory = torch.empty(whole, dtype=torch.uint8, device="cuda")
time.sleep(max(0, deadline - time.monotonic()))
"""


class Project:
    """A copy of the checkout, with a workflow that has one leg for each file."""

    def __init__(self, checkout: Path, files: list[str], top: Path) -> None:
        self.files, self.top, self.folder, self.kept = files, top, top / "project", top / "kept"
        self.env = os.environ | {"STOKER_HOME": str(top / "store"), "TRITON_CACHE_DIR": str(self.kept / "triton")}
        shutil.copytree(checkout, self.folder, ignore=shutil.ignore_patterns(".git", ".github"))
        self.kept.mkdir()
        (self.folder / "take_the_whole_gpu.py").write_text(TAKE_THE_WHOLE_GPU)
        script = (
            f'if [ "$GREEDY" = "$FILE" ]; then {sys.executable} take_the_whole_gpu.py $WHEN $HOLD; fi\n'
            f'trap \'cp report.xml "{self.kept}/$(basename "$FILE").xml"\' EXIT\n'
            f'{sys.executable} -m pytest -q "$FILE" --junitxml=report.xml'
        )
        variables = {"FILE": "${{ matrix.file }}", "TRITON_CACHE_DIR": self.env["TRITON_CACHE_DIR"]}
        job = {
            "runs-on": "one-gpu",
            "strategy": {"fail-fast": False, "matrix": {"file": files}},
            "steps": [{"uses": "actions/checkout@v4"}, {"name": "Test", "run": script, "env": variables}],
        }
        (self.folder / ".github/workflows").mkdir(parents=True)
        (self.folder / ".github/workflows/test.yml").write_text(json.dumps({"on": "push", "jobs": {"test": job}}))
        for words in ("init -q -b main", "add -A", "-c user.name=Benchmark -c user.email=b@localhost commit -qm Start"):
            subprocess.run(["git", *words.split()], cwd=self.folder, check=True)

    def stoker(self, *arguments: str) -> Any:
        command = [sys.executable, "-m", "stoker", *arguments, "--json"]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"stoker {arguments[0]} ended with {done.returncode}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
        return json.loads(done.stdout)

    def take_outcomes(self) -> dict[str, list[str]]:
        """Return what the last run's reports say of each test, and delete them."""
        outcomes = {}
        for report in self.kept.glob("*.xml"):
            for case in ElementTree.parse(report).iter("testcase"):
                outcomes[f"{case.get('classname')}::{case.get('name')}"] = [child.tag for child in case]
            report.unlink()
        return outcomes

    def run_by_hand(self) -> float:
        began, children = time.monotonic(), []
        for file in self.files:
            command = [sys.executable, "-m", "pytest", "-q", file, f"--junitxml={self.kept / Path(file).name}.xml"]
            children.append(subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=subprocess.DEVNULL))
        for child in children:
            child.wait()
        return time.monotonic() - began

    def run_workflow(self, pack: bool, **variables: str) -> tuple[float, Any]:
        settings = self.top / "stoker.toml"
        settings.write_text(f'[runners.one-gpu]\ngpus = 1\npack = {json.dumps(pack)}\nkeep = ["{self.kept}"]\n')
        flags = [f"--env={name}={value}" for name, value in variables.items()]
        began = time.monotonic()
        (run,) = self.stoker("run", "--config", str(settings), *flags)["runs"]
        return time.monotonic() - began, run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=Path.home()) as top:
        project = Project(arguments.checkout, arguments.files, Path(top))
        print(f"To fill the cache: {project.run_by_hand():.1f} s", flush=True)
        expected = project.take_outcomes()
        differences = 0 if expected else 1

        def report(name: str, seconds: float, run: Any = None) -> float:
            nonlocal differences
            is_same = project.take_outcomes() == expected
            differences += not is_same
            details = f"{'the same' if is_same else 'OTHER'} outcomes of {len(expected)} tests"
            if run:
                shared = sum(job["shared_gpus"] for job in (*run["jobs"], *run["retried"]))
                details += f"; {shared} legs shared the GPU, and {len(run['retried'])} ran again alone"
            print(f"{name}: {seconds:.1f} s, {details}", flush=True)
            return seconds

        in_turn = report("In turn", *project.run_workflow(pack=False))
        forecast = project.stoker("usage")["total"]
        saving = forecast["packable_gpu_hours"] / forecast["gpu_hours"]
        print(f"'stoker usage' expects packing to save {saving:.0%} of the GPU time", flush=True)
        packed_times, times_by_hand = [], []
        for _ in range(arguments.repeats):
            packed_times.append(report("Packed", *project.run_workflow(pack=True)))
            times_by_hand.append(report("By hand", project.run_by_hand()))
        packed, by_hand = statistics.median(packed_times), statistics.median(times_by_hand)
        print(f"Packed against in turn: {packed / in_turn:.2f} (target {MOST_OF_IN_TURN})")
        print(f"Packed against by hand: {packed / by_hand:.2f} (target {MOST_OF_BY_HAND})", flush=True)

        blamed = runs_without_a_clash = 0
        # Each run takes another leg, since Stoker remembers the peak of the first.
        for when, file in zip(("after", "before"), arguments.files, strict=False):
            seconds, run = project.run_workflow(pack=True, GREEDY=file, WHEN=when, HOLD=str(packed))
            report(f"With a leg that takes the whole GPU {when} its neighbours have memory", seconds, run)
            for job in run["retried"]:
                print(f"  {job['name']}: {job['reason']}")
            runs_without_a_clash += not run["retried"]
            blamed += sum("likely_cause" in job or job["machine_fault"] for job in (*run["jobs"], *run["retried"]))
        usage = project.stoker("usage")["total"]
        blamed += usage["flaky_jobs"] + usage["bad_machine_jobs"]
        findings = project.stoker("blame")
        blamed += sum(len(findings[kind]) for kind in FINDINGS)
        print(f"Jobs, tests, commits and machines that were blamed: {blamed}")
    is_too_slow = packed > min(MOST_OF_IN_TURN * in_turn, MOST_OF_BY_HAND * by_hand)
    return int(is_too_slow or differences > 0 or blamed > 0 or runs_without_a_clash > 0)


if __name__ == "__main__":
    sys.exit(main())
