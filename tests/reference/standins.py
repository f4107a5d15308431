"""Stand-ins for the programs and packages that a workflow uses. Each prints what it received to the step's log."""

import json
import re
import zipfile
from textwrap import dedent

from support.hosts import NODES, amd_host
from support.shared import SHARED

MI250 = 0x740C

# Secrets are masked in logs, so their values are printed backwards.
PREAMBLE = """#!/usr/bin/python3 -IS
import json, os, subprocess, sys
from pathlib import Path
args = sys.argv[1:]
print("RECEIVED", json.dumps({
    "program": os.path.basename(sys.argv[0]), "args": args, "cwd": os.getcwd(), "uid": os.getuid(),
    "groups": os.getgroups(), "python": "%d.%d" % sys.version_info[:2], "in_container": os.path.exists("/.dockerenv"),
    "nodes": sorted(path.name for path in [*Path("/dev").glob("kfd"), *Path("/dev/dri").glob("*")]),
    "env": {name: value[::-1] for name, value in os.environ.items()},
}), file=sys.stderr, flush=True)
"""


def program(body=""):
    """Return a Python script that prints its arguments and environment, and then runs `body`."""
    return PREAMBLE + dedent(body)


def put(box, path, text=None, folder=None):
    """Write an executable file. By default it only prints what it received."""
    box.write(path, text or program(), folder).chmod(0o755)


def tool(box, name, body=""):
    """Put a stand-in program on the sandbox's PATH."""
    put(box, f"bin/{name}", program(body), box.top)


def install(box, *names):
    """Copy reference workflows into the scratch repository, byte for byte."""
    for name in names:
        box.write(f".github/workflows/{name}", (SHARED / "workflows" / name).read_bytes())


def configure(box, text):
    with (box.home / ".config/stoker/stoker.toml").open("a") as settings:
        settings.write(dedent(text))


def payload(box, **event):
    return box.write(f"event-{len(box.started)}.json", json.dumps(event), box.top)


def machine(box, *gpus):
    """Lay out an AMD machine. Each GPU is given as the properties in which it differs from an MI210."""
    amd_host(box.host, len(gpus))
    for node, changes in enumerate(gpus, 1):
        path = box.host / NODES / f"{node}/properties"
        properties = dict(map(str.split, path.read_text().splitlines())) | changes
        path.write_text("".join(f"{key} {value}\n" for key, value in properties.items()))


def wheel(folder, name, command=None, body=""):
    """Write a wheel that is empty, or that holds one command that prints what it received."""
    folder.mkdir(exist_ok=True)
    info = f"{name}-1.dist-info"
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", program(body) + "\ndef main(): pass\n")
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{command} = {name}:main\n" if command else "")
        archive.writestr(f"{info}/RECORD", "")


class Call:
    """What a stand-in program received in one call."""

    def __init__(self, line):
        vars(self).update(json.loads(line))
        self.env = {name: value[::-1] for name, value in self.env.items()}

    @property
    def line(self):
        return " ".join([self.program, *self.args])


class FinishedJob:
    """A finished job, and its steps' logs by name."""

    def __init__(self, about, logs):
        vars(self).update(about)
        self.logs = {}
        for entry in logs:
            if entry["name"] == self.name:
                self.logs[entry["step_name"]] = self.logs.get(entry["step_name"], "") + entry["text"]
        self.outcomes = {step["name"]: step["outcome"] for step in self.steps}

    def calls(self, step):
        return [Call(line) for line in re.findall(r"^RECEIVED (.*)$", self.logs[step], re.M)]

    def call(self, step):
        (call,) = self.calls(step)
        return call


def jobs_of(box, result):
    """Return the jobs of a command's one run, with their logs."""
    (run,) = result.json["runs"]
    logs = box.stoker("logs", run["id"], "--json").json["logs"]
    return [FinishedJob(about, logs) for about in box.stoker("show", run["id"], "--json", status=None).json["jobs"]]


def artifact(box, result, name):
    """Return the text of each file in an artifact, by name."""
    (found,) = box.stoker("artifacts", result.json["runs"][0]["id"], name, "--json").json["artifacts"]
    with zipfile.ZipFile(found["path"]) as archive:
        return {member: archive.read(member).decode() for member in archive.namelist()}
