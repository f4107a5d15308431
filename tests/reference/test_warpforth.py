"""warpforth's gpu.yml: gated by a label or a finished run, with sudo, uv, a secret and `gh`."""

import pytest
from reference import standins
from reference.standins import jobs_of, payload, tool, wheel
from support.shared import needs_shared

pytestmark = needs_shared

PROJECT = """
    [project]
    name = "warpforth"
    version = "0"
    requires-python = ">=3.8"
    dependencies = ["pytest"]
"""
ABOUT = {"repository": {"full_name": "owner/warpforth", "default_branch": "canon"}, "sender": {"login": "owner"}}
LABELED = {"action": "labeled", "label": {"name": "gpu-test"}, "pull_request": {"number": 5}}
TESTS, LABEL = "Run GPU tests on Vast.ai", "Remove GPU test trigger label"


@pytest.fixture
def warpforth(docker_box):
    box = docker_box
    standins.install(box, "gpu.yml")
    box.write("pyproject.toml", PROJECT)
    box.write("version", "tested")
    box.commit()
    wheel(box.top / "wheels", "pytest", "pytest", 'print("version:", Path("version").read_text())')
    box.env |= {"UV_OFFLINE": "1", "UV_NO_INDEX": "1", "UV_FIND_LINKS": str(box.top / "wheels")}
    box.write(".config/uv/uv.toml", "no-index = true\n", box.home)
    tool(box, "wget", 'print("a signing key")')
    tool(box, "sudo", 'print(sys.stdin.read(), end="")')
    tool(box, "cmake")
    tool(box, "gh")
    return box


def run(box, name, event, *flags, status=0):
    secret = ("--secret", "GITHUB_TOKEN=github-token")
    result = box.run("--event", name, "--payload", payload(box, **ABOUT, **event), *secret, *flags, status=status)
    (job,) = jobs_of(box, result)
    return job


def test_a_labelled_pull_request(warpforth):
    job = run(warpforth, "pull_request", LABELED, "--allow-sudo", "--secret", "VASTAI_API_KEY=vast-key")
    assert set(job.outcomes.values()) == {"success"}
    installing = "Install LLVM 20 and MLIR"
    assert sorted(call.line for call in job.calls(installing)) == [
        "sudo add-apt-repository -y deb http://apt.llvm.org/noble/ llvm-toolchain-noble-20 main",
        "sudo apt-get install -y clang-20 llvm-20-dev libmlir-20-dev mlir-20-tools",
        "sudo apt-get update",
        "sudo tee /etc/apt/trusted.gpg.d/apt.llvm.org.asc",
        "wget -qO- https://apt.llvm.org/llvm-snapshot.gpg.key",
    ]
    assert "a signing key" in job.logs[installing]
    assert {"-DCMAKE_CXX_COMPILER=clang++-20", "-DMLIR_DIR=/usr/lib/llvm-20/lib/cmake/mlir"} < {
        *job.call("Configure").args
    }
    assert job.call("Build").line == "cmake --build build"
    assert "VASTAI_API_KEY" not in job.call("Build").env
    tests, label = job.call(TESTS), job.call(LABEL)
    assert (tests.line, tests.env["VASTAI_API_KEY"]) == ("pytest -v -m gpu", "vast-key")
    assert tests.env["VIRTUAL_ENV"] == f"{tests.cwd}/.venv"
    assert label.line == "gh api --method DELETE repos/owner/warpforth/issues/5/labels/gpu-test"
    assert label.env["GH_TOKEN"] == "github-token"


def test_after_ci_it_tests_the_commit_that_ci_tested(warpforth):
    box = warpforth
    finished = {"name": "CI", "head_branch": "canon", "event": "push", "conclusion": "success"}
    event = {"action": "completed", "workflow_run": finished | {"head_sha": box.git("rev-parse", "HEAD")}}
    box.write("version", "newer")
    box.commit()
    job = run(box, "workflow_run", event, "--allow-sudo", "--secret", "VASTAI_API_KEY=vast-key")
    assert "version: tested" in job.logs[TESTS]
    assert job.outcomes[LABEL] == "skipped"


def test_without_sudo_it_stops_early_and_still_removes_the_label(warpforth):
    settings = warpforth.write("no-sudo.toml", '[runners."ubuntu-*"]\nsudo = false', warpforth.top)
    job = run(warpforth, "pull_request", LABELED, "--config", settings, status=1)
    assert "--allow-sudo" in job.logs["Install LLVM 20 and MLIR"]
    assert (job.outcomes[TESTS], job.call(LABEL).program) == ("skipped", "gh")
