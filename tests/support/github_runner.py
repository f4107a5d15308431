"""A stand-in for one job of GitHub's runner: `python github_runner.py RUNNER JOB.json`.

It does what the runner's source does, in its order: reads `.path` and `.env`, calls the job-started hook, starts the
job container through the `docker` on its own PATH, runs the steps, stops the container, calls the job-completed hook,
and last ends the processes that carry its tracking id.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

runner, job = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
os.environ["PATH"] = (runner / ".path").read_text().strip()
os.environ.update(line.split("=", 1) for line in (runner / ".env").read_text().splitlines() if "=" in line)
tracking = os.environ["RUNNER_TRACKING_ID"] = f"github_{uuid.uuid4()}"
work, label = runner / "_work", runner.name
workspace = work / "project/project"
workspace.mkdir(parents=True, exist_ok=True)
context = {"GITHUB_REPOSITORY": "acme/project", "GITHUB_JOB": job["name"], "RUNNER_NAME": runner.name}
context |= {"GITHUB_WORKSPACE": str(workspace), "RUNNER_WORKSPACE": str(workspace.parent)}
exported = {}


def call(command, env=None):
    """Run a command and return its output. Like the runner, read until the output is closed."""
    done = subprocess.run(command, cwd=workspace, env=os.environ | (env or {}), stdout=subprocess.PIPE, text=True)
    print(done.stdout, end="", flush=True)
    done.check_returncode()
    return done.stdout.strip()


def docker(*args, env=None):
    return call([shutil.which("docker"), *args], env)


def hook(stage):
    file = work / f"env-{uuid.uuid4()}"
    file.touch()
    call(["bash", "-e", os.environ[f"ACTIONS_RUNNER_HOOK_JOB_{stage}"]], context | {"GITHUB_ENV": str(file)})
    exported.update(line.split("=", 1) for line in file.read_text().splitlines())


def steps_in_container(image, options):
    network = f"github_network_{uuid.uuid4().hex}"
    docker("version", "--format", "{{.Server.APIVersion}}")
    for stale in docker("ps", "--all", "--quiet", "--no-trunc", "--filter", f"label={label}").split():
        docker("rm", "--force", stale)
    docker("network", "prune", "--force", "--filter", f"label={label}")
    docker("network", "create", "--label", label, network)
    inside = ["--workdir", "/__w/project/project"]
    create = [
        "create",
        "--name",
        uuid.uuid4().hex,
        "--label",
        label,
        *inside,
        "--network",
        network,
        *shlex.split(options),
    ]
    container = docker(*create, "-v", f"{work}:/__w", "--entrypoint", "tail", image, "-f", "/dev/null")
    try:
        docker("start", container)
        assert docker("ps", "--all", "--filter", f"id={container}", "--filter", "status=running", "--format", "{{.ID}}")
        for script in job["steps"]:
            names = (word for name in exported | context for word in ("-e", name))
            docker("exec", "-i", *inside, *names, container, "sh", "-ec", script, env=exported | context)
    finally:
        docker("rm", "--force", container)
        docker("network", "rm", network)


try:
    hook("STARTED")
    if "container" in job:
        steps_in_container(**job["container"])
    else:
        for script in job["steps"]:
            call(["bash", "-ec", script], exported | context)
except subprocess.CalledProcessError as error:
    sys.exit(f"the job failed: {error}")
finally:
    hook("COMPLETED")
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if tracking.encode() in path.read_bytes():
                os.kill(int(path.parent.name), signal.SIGKILL)
