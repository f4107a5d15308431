"""The example workflow, as the README runs it."""

import json
import os
import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
from support import nvidia
from support.shared import ROOT


def run_example(box):
    """Offline: pip finds pytest already on the path. Gives the legs in order, each with its artifact's folder."""
    shutil.copytree(ROOT / "examples", box.repo / "examples")
    shutil.copy(ROOT / "pyproject.toml", box.repo)
    box.command("pytest", f'exec {sys.executable} -P -m pytest "$@"')
    packages = [os.environ.get("PYTHONPATH", ""), str(distribution("pytest").locate_file(""))]
    box.env |= {"PIP_NO_INDEX": "1", "PYTHONPATH": os.pathsep.join(filter(None, packages))}
    box.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a job that installs only pytest has none of our plugins
    box.env["PATH"] += f":{Path(sys.executable).resolve().parent}"
    jobs = sorted(box.run("examples/gpu/workflow.yml").json["runs"][0]["jobs"], key=lambda job: job["started_at"])
    box.stoker("artifacts", "--to", box.top / "got")
    return [(job, box.top / f"got/results-{job['matrix']['size']}") for job in jobs]


def test_without_a_gpu(box):
    legs = run_example(box)
    assert len(legs) == 2
    for _, folder in legs:
        assert 'errors="0" failures="0" skipped="0" tests="2"' in (folder / "report.xml").read_text()
        assert json.loads((folder / "gpu.json").read_text())["device"] == "CPU"


@pytest.mark.gpu
def test_legs_take_turns_on_a_real_gpu_and_find_it_clean(box):
    nvidia.real_gpu()
    del box.env["STOKER_SYSROOT"]
    (first, first_folder), (second, second_folder) = run_example(box)
    before, leaked, after = (
        json.loads(path.read_text())
        for path in (first_folder / "gpu.json", first_folder / "leaked.json", second_folder / "gpu.json")
    )
    print(before, leaked, after, first["finished_at"], second["started_at"])
    assert first["gpus"] == second["gpus"] != []
    assert first["finished_at"] <= second["started_at"]
    assert f'value="{before["device"]}"' in (second_folder / "report.xml").read_text()
    assert before["device"] != "CPU"
    assert leaked["used_mib"] >= before["used_mib"] + 1024
    assert after["used_mib"] <= before["used_mib"] + 16
    assert {gpu["state"] for gpu in box.stoker("gpus", "--json").json["gpus"]} == {"free"}
