"""Times `stoker run` beside act on the same workflows, with logs stored and masking on.

    python benchmarks/beside_act.py [--act PATH] [--repeats N] [--only NAME]

Both run on two cores, in turns, inside a network namespace with no way out, since act calls an outside host when it
starts. The status is 1 if a target is missed.
"""

import argparse
import compileall
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SECRET = "a-secret-that-both-must-hide"
MEMORY_LIMIT = 80
ACT_FLAGS = (
    "-P ubuntu-latest=-self-hosted --action-offline-mode --no-cache-server --container-daemon-socket - "
    "-s GITHUB_TOKEN=dummy"
).split()


@dataclass(frozen=True)
class Case:
    """A workflow to time, and its target."""

    name: str
    jobs: dict[str, object]
    target: float | None
    """The highest ratio of wall times. Without one, only Stoker runs, for its memory."""
    lines: int = 0
    """How many lines the stored log must hold."""


def job(*scripts: str, **keys: object) -> dict[str, object]:
    return {"runs-on": "ubuntu-latest", "steps": [{"run": script} for script in scripts], **keys}


def chain(length: int, script: str) -> dict[str, object]:
    return {f"j{n}": job(script, **({"needs": f"j{n - 1}"} if n else {})) for n in range(length)}


def printing(count: int) -> dict[str, object]:
    return {"a": job(f"seq -f 'line %.0f of a long and ordinary log' {count}; echo {SECRET}")}


CASES = (
    Case("64-leg matrix", {"a": job("true", strategy={"matrix": {"x": [*range(8)], "y": [*range(8)]}})}, 0.7),
    Case("20-job chain", chain(20, "true"), 0.75),
    Case("a million lines", printing(10**6), 0.2, 10**6),
    Case("200 steps", {"a": job(*["true"] * 200)}, 1.3),
    Case("one step", {"a": job("true")}, 2.8),
    Case("20 million lines", printing(20 * 10**6), None, 20 * 10**6),
    Case("one line of 512 MiB", {"a": job(f"head -c 512M /dev/zero | tr '\\0' x; echo; echo {SECRET}")}, None, 512),
)


def write_project(folder: Path, jobs: dict[str, object]) -> None:
    """Create a repository with one workflow of these jobs."""
    (folder / ".github/workflows").mkdir(parents=True)
    (folder / ".github/workflows/w.yml").write_text(json.dumps({"on": "push", "jobs": jobs}, indent=1))
    commit = "git init -qb main && git add -A && git -c user.name=bench -c user.email=bench@localhost commit -qm case"
    subprocess.run(commit, shell=True, cwd=folder, check=True)


def measure(command: list[str], folder: Path, env: dict[str, str]) -> tuple[float, float]:
    """Run a command. Return the seconds that it took, and the peak MiB of its largest process."""
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(max(0, output.tell() - 2000))
            sys.exit(f"{command[0]} failed:\n{output.read().decode(errors='replace')}")
    return seconds, usage.ru_maxrss / 1024


def check_and_drop_logs(home: Path, lines: int) -> None:
    """Exit unless a stored log has all its lines and ends with the masked secret. Then delete the logs."""
    for path in home.glob("logs/*/*.log") if lines else ():
        with path.open("rb") as log:
            count = sum(chunk.count(b"\n") for chunk in iter(lambda: log.read(1 << 20), b""))
            log.seek(-5, os.SEEK_END)
            if count > lines and log.read() == b"\n***\n":
                shutil.rmtree(home / "logs")
                return
    if lines:
        sys.exit("the log was not stored whole and masked")


def compare(case: Case, stoker: str, act: str, repeats: int, top: Path) -> bool:
    """Time one case, print its row, and return whether it met its targets."""
    folder = top / "project"
    write_project(folder, case.jobs)
    (top / "limits.toml").write_text('[runners."*"]\nmax_log_mib = 1024\n')  # the largest logs are past the default
    limits = [] if case.target else ["--config", str(top / "limits.toml")]
    env = os.environ | {"STOKER_HOME": str(top / "store"), "HOME": str(top), "XDG_CACHE_HOME": str(top / "cache")}
    ours, theirs = [], []
    for _ in range(1 + repeats if case.target else 1):
        ours.append(measure([stoker, "run", "--event", "push", "--secret", f"S={SECRET}", *limits], folder, env))
        check_and_drop_logs(top / "store", case.lines)
        if case.target:
            theirs.append(measure([act, "push", *ACT_FLAGS, "-s", f"S={SECRET}"], folder, env))
    memory = max(peak for _, peak in ours)
    if case.target is None:
        print(f"| {case.name} | {ours[0][0]:.3f} s | | | | {memory:.0f} MiB |", flush=True)
        return memory < MEMORY_LIMIT
    own, peer = (statistics.median(seconds for seconds, _ in runs[1:]) for runs in (ours, theirs))  # the first warms up
    print(
        f"| {case.name} | {own:.3f} s | {peer:.3f} s | {own / peer:.2f} | {case.target} | {memory:.0f} MiB |",
        flush=True,
    )
    return own / peer <= case.target and memory < MEMORY_LIMIT


def isolate(is_isolated: bool, package: Path) -> None:
    """Start the script again, with `--isolated`, in a network with no outside route, and keep it to two cores."""
    if not is_isolated:
        as_root = ["--map-root-user"] if os.geteuid() else []
        os.execvp("unshare", ["unshare", "--net", *as_root, sys.executable, *sys.argv, "--isolated"])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    compileall.compile_dir(package, quiet=1)  # as an installer does


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--act", default="act")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only", default="")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    act, stoker = shutil.which(args.act), shutil.which("stoker", path=Path(sys.executable).parent)
    package = importlib.util.find_spec("stoker")
    if not act or not stoker or not package or not package.origin:
        sys.exit("this needs act (give --act PATH), and a Python in which Stoker is installed")
    isolate(args.isolated, Path(package.origin).parent)
    print(subprocess.check_output([act, "--version"], text=True))
    print("| Workflow | Stoker | act | Ratio | Target | Stoker's largest process |\n|---|---|---|---|---|---|")
    missed = []
    for case in (case for case in CASES if args.only in case.name):
        with tempfile.TemporaryDirectory() as top:
            if not compare(case, stoker, os.path.abspath(act), args.repeats, Path(top)):
                missed.append(case.name)
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
