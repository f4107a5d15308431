"""The current program takes over the store and the running jobs of the release, which is taken from git."""

import subprocess
import sys

import pytest
from support import box as boxes
from support import release as released
from support.server import Server
from support.shared import SHARED, needs_shared

release = pytest.fixture(scope="module")(released.release)


@needs_shared
def test_every_answer_of_the_release_still_holds(box, release):
    box.command("released", f'exec {" ".join(release.command)} "$@"')
    box.command("current", f'exec {" ".join(boxes.STOKER)} "$@"')
    command = [sys.executable, SHARED / "tools/upgrade.py", "released", "current"]
    done = subprocess.run(command, env=box.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_job_that_the_released_service_started_goes_on_after_the_upgrade(box, release):
    box.steps("""
        - run: mark began; await upgraded; echo after > file; echo still here
        - {uses: actions/upload-artifact@v4, with: {path: file}}
    """)
    box.commit()
    server = Server(box)
    release.call(server.start).deliver("push", server.push_payload())
    box.marked("began")
    server.kill()
    with server:
        box.mark("upgraded")
        assert server.wait(1)["conclusion"] == "success"
        assert "still here" in server.stoker("logs", 1).out
    assert box.marks == ["began", "upgraded"]
