"""Runs a job on GitHub's real runner, which `.ci/setup/runner.sh` installs.

A tool in ../shared plays GitHub's service on loopback, and gives each job a throwaway copy of the runner.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.box import PATIENCE, alive
from support.node import TOOLS, find_node
from support.shared import SHARED

RUNNER = TOOLS / "actions-runner/lib/actions-runner"
OWN_NETWORK = ["unshare", "--net", "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]
# The runner reuses its connections. If the tool closed each one, a request would fail now and then, and lose the log.
_TOOL = f"""
import signal, sys
for number in (signal.SIGINT, signal.SIGHUP):  # pytest may have been started with these ignored
    signal.signal(number, signal.default_int_handler)
sys.path[0] = {str(SHARED / "tools")!r}
import real_runner
real_runner.Handler.protocol_version = "HTTP/1.1"
real_runner.main()
"""
# GitHub's service turns these on for every job.
FEATURES = ("DistributedTask.EnhancedAnnotations", "DistributedTask.UseContainerPathForTemplate")
# The runner is started for one short job, so optimising its code costs more than it saves.
QUICK_START = {"DOTNET_TC_CallCounting": "0", "DOTNET_EnableWriteXorExecute": "0", "DOTNET_EnableDiagnostics": "0"}

needs_real_runner = pytest.mark.skipif(
    not (RUNNER.is_dir() and SHARED.is_dir() and find_node(20) and os.geteuid() == 0),
    reason="needs GitHub's runner (.ci/setup/runner.sh), Node 20, ../shared, and root for a network namespace",
)


def _descendants(pid):
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children.read_text().split()):
                found += [child, *_descendants(child)]
    return found


class RealJob:
    """The one job of a workflow, started on the real runner with the box's repository as its workspace."""

    def __init__(self, box, workflow, *options, runner=RUNNER):
        self._result, self._messages = (box.top / f"runner-{len(box.started)}.{kind}" for kind in ("json", "log"))
        command = [*(box.launcher or OWN_NETWORK), sys.executable, "-B", "-c", _TOOL]
        command += [runner, workflow, box.repo, "--node", find_node(20), "--actions", box.top / "remotes", *options]
        command += (f"--flag={feature}=true" for feature in FEATURES)
        with self._result.open("w") as result, self._messages.open("w") as messages:
            self.process = subprocess.Popen(
                command,
                env=box.env | QUICK_START,
                stdin=subprocess.DEVNULL,
                stdout=result,
                stderr=messages,
            )
        box.started.append(self)

    def kill_runner(self):
        """Kill the runner's own processes, and none that they have started."""
        for pid in _descendants(self.process.pid):
            with suppress(OSError):
                if Path(f"/proc/{pid}/comm").read_text().startswith("Runner."):
                    os.kill(pid, signal.SIGKILL)

    def close(self):
        if alive(self.process.pid):
            self.kill_runner()
        self.process.wait(PATIENCE)

    def finish(self):
        """Wait for the job. Return its `conclusion`, `steps`, `outputs` and `log`."""
        assert self.process.wait(3 * PATIENCE) == 0, self._messages.read_text()
        return json.loads(self._result.read_text())


def private_runner(box):
    """Return a copy of the runner in the box. It needs the libraries beside it, and a folder that it can write to."""
    folder = box.top / "runner-package/lib"
    shutil.copytree(RUNNER, folder / RUNNER.name, ignore=shutil.ignore_patterns("node16*"))
    for path in RUNNER.parent.iterdir():
        if path != RUNNER and not path.name.startswith("job-"):
            (folder / path.name).symlink_to(path.resolve())
    return folder / RUNNER.name


def skip_pulls(box):
    """Stand in for a registry. The runner pulls every image, even one that the engine has."""
    box.command("docker", f'test "$1" = pull || exec {shutil.which("docker")} "$@"')
