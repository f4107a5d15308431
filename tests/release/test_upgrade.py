"""The released program itself, taken from git, leaves things that the current one takes over."""

import subprocess
import sys

import pytest
from support import sandbox
from support.server import Server
from support.shared import ROOT, SHARED, needs_shared

RELEASE = "b3599cb"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The command line that starts release 0.1.0."""
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks the release, {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    command = ["env", f"PYTHONPATH={folder / 'src'}", sys.executable, "-m", "stoker"]
    assert b"no command 'trust'" in subprocess.run([*command, "trust"], capture_output=True).stderr
    return command


@needs_shared
def test_every_answer_of_the_release_still_holds(box, release):
    box.command("released", f'exec {" ".join(release)} "$@"')
    box.command("current", f'exec {" ".join(sandbox.STOKER)} "$@"')
    command = [sys.executable, SHARED / "tools/upgrade.py", "released", "current"]
    done = subprocess.run(command, env=box.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_job_that_the_released_service_started_goes_on_after_the_upgrade(box, release, monkeypatch):
    box.steps("""
        - run: mark began; await upgraded; echo after > file; echo still here
        - {uses: actions/upload-artifact@v4, with: {path: file}}
    """)
    box.commit()
    server = Server(box)
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "STOKER", release)
        server.start().deliver("push", server.push_payload())
    box.marked("began")
    server.kill()
    with server:
        box.mark("upgraded")
        assert server.wait(1)["conclusion"] == "success"
        assert "still here" in server.stoker("logs", 1).out
    assert box.marks == ["began", "upgraded"]
