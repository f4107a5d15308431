#!/usr/bin/env python3
"""Provokes the failures of log_failures.toml with real tools, and scores the log rules on their output.

`--save` needs only the standard library, so it can run on a GPU machine that has no Stoker. The cases use the Python
that runs this script.
"""

import argparse
import contextlib
import fnmatch
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from pathlib import Path

CASES = tomllib.loads(Path(__file__).with_name("log_failures.toml").read_text())
TIME_LIMIT = 40
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
IN_NAMESPACES = 'ip link set lo up && mkdir small && mount -t tmpfs -o size=256k none small && exec "$@"'


def is_available(need):
    if need == "gpu":
        return is_available("nvidia-smi") and is_available("module:torch")
    if need == "unshare" and not is_available("ip"):
        return False
    if need.startswith("module:"):
        return importlib.util.find_spec(need.removeprefix("module:")) is not None
    return shutil.which(need, path=PATH) is not None


def provoke(case):
    """Run a case in an empty folder. Returns its output, or None if it passed or ran out of time."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        script = f'ulimit -c 0; python() {{ "{sys.executable}" "$@"; }}\n{case["run"]}\n'
        for name, text in {**case.get("files", {}), "step.sh": script}.items():
            Path(folder, name).write_text(text)
        command = ["bash", "-e", "step.sh"]
        if "unshare" in case.get("needs", []):
            command = ["unshare", "--map-root-user", "--mount", "--net", "sh", "-c", IN_NAMESPACES, "-", *command]
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"PATH": PATH, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(TIME_LIMIT)
        failed = bool(process.returncode)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its ranks
        process.wait()
        log.seek(0)
        return log.read() if failed else None


def save(names, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if missing := [need for need in CASES[name].get("needs", []) if not is_available(need)]:
            print(f"{name}: skipped, for lack of {', '.join(missing)}", flush=True)
        elif (output := provoke(CASES[name])) is None:
            print(f"{name}: skipped, since it did not fail within {TIME_LIMIT} s", flush=True)
        else:
            (folder / f"{name}.log").write_bytes(output)


def score(names, folders, verbose):
    from stoker.verdicts.logs.matcher import find_failure

    logs = {path.stem: path for folder in folders for path in folder.glob("*.log")}
    outcomes = {}
    for name in filter(logs.__contains__, names):
        found = find_failure(logs[name].read_bytes().decode(errors="replace").split("\n"))
        kind, expected = (found and found.kind) or "none", CASES[name]["kind"]
        outcomes[name] = "right" if kind == expected else "unclassified" if kind == "none" else "wrong"
        if verbose or kind != expected:
            print(f"{outcomes[name]:12} {name} ({expected}): {kind}: {found.line[:150] if found else ''}")
    if absent := [name for name in names if name not in logs]:
        print(f"No output of: {', '.join(absent)}")
    print("\n| Cases | Number | Right | Wrong | Not classified |\n|---|---|---|---|---|")
    groups = {
        "All": list(outcomes),
        "On a GPU": [name for name in outcomes if "gpu" in CASES[name].get("needs", [])],
        "Of no kind": [name for name in outcomes if CASES[name]["kind"] == "none"],
        "Written to mislead": [name for name in outcomes if name.startswith("hard-")],
    }
    for title, group in groups.items():
        if counts := Counter(outcomes[name] for name in group):
            cells = [f"{counts[key]} ({counts[key] / len(group):.0%})" for key in ("right", "wrong", "unclassified")]
            print(f"| {title} | {len(group)} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="the cases to take, such as 'nccl-*'")
    parser.add_argument("--gpu", action="store_true", help="take only the cases that need a GPU")
    parser.add_argument("--save", type=Path, metavar="DIR", help="save each case's output, and score nothing")
    parser.add_argument("--score", type=Path, metavar="DIR", action="append", help="score saved output")
    parser.add_argument("--verbose", action="store_true", help="also list the cases that are classified rightly")
    options = parser.parse_args()
    names = [
        name
        for name, case in CASES.items()
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns)
        and ("gpu" in case.get("needs", []) or not options.gpu)
    ]
    if options.save:
        save(names, options.save)
    elif options.score:
        score(names, options.score, options.verbose)
    else:
        with tempfile.TemporaryDirectory() as folder:
            save(names, Path(folder))
            score(names, [Path(folder)], options.verbose)


if __name__ == "__main__":
    main()
