"""The tutorial's commands still work, and print what the page shows."""

import os
import re
import subprocess
import sys

from support.box import PATIENCE
from support.hosts import amd_host
from support.shared import ROOT

# The page was recorded on a real NVIDIA GPU, and this test has a stand-in for an AMD one.
ABOUT_THE_HARDWARE = ("stoker gpus", "stoker doctor")
STEP_GPU_USAGE = re.compile(r" {6}\S.*  peak ")
PYTEST_OUTPUT = re.compile(r" {4}(F|=|E |/|1 failed)")
VARIES = re.compile(r" +\[\d GPU.*\]| \(run \d.*\)|\S*/work/\S*|^(GPU-|renderD)\S+|[\d.]+s\b")


def outputs(page):
    """Return each command on the page with its output, without the parts that differ from run to run."""
    sessions = "".join(re.findall(r"^```console\n(.*?)^```$", page, re.M | re.S))
    found = []
    for command, output in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", sessions, re.M):
        if command in ABOUT_THE_HARDWARE:
            found.append((command, bool(output)))
        else:
            lines = [
                line for line in output.splitlines() if not (STEP_GPU_USAGE.match(line) or PYTEST_OUTPUT.match(line))
            ]
            found.append((command, [VARIES.sub("", line).split() for line in lines]))
    return found


def test_the_tutorial_shows_real_output(box):
    amd_host(box.host, 1)
    folder = box.top / "kernels"
    folder.mkdir()
    env = box.env | {"PATH": f"{os.path.dirname(sys.executable)}:{box.env['PATH']}"}
    command = [sys.executable, ROOT / "scripts/record-tutorial"]
    recorded = subprocess.check_output(command, cwd=folder, env=env, text=True, timeout=3 * PATIENCE)
    shown = outputs((ROOT / "docs/tutorial.md").read_text())
    assert len(shown) > 10
    assert outputs(recorded) == shown
