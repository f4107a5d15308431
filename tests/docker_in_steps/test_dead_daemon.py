"""A job's container outlives Docker's daemon. Its GPU is leased again only once the container is known to be gone."""

import shutil
import signal

import pytest
from support.box import alive
from support.engines import SMALL
from support.hosts import amd_host
from support.users import as_user

STEP = """
- run: |
    remember-on-host $(docker inspect -f '{{{{.State.Pid}}}}' $(docker run -d {options} {image} sleep 300))
    mark ready; await daemon gone
"""


@pytest.fixture
def spare_box(box, spare_docker):
    amd_host(box.host, 1)
    return spare_docker.attach(box)


def run_until_the_daemon_is_gone(box, number):
    run = box.start("run")
    box.marked("ready")
    box.engine.end_daemon(number)
    assert all(map(alive, box.remembered))
    box.mark("daemon gone")
    return run.finish().text


def test_after_a_stop_with_live_restore_the_container_is_ended_without_the_daemon(spare_box):
    box = spare_box
    box.engine.end_daemon(signal.SIGTERM)
    box.engine.start_daemon("--live-restore")
    box.steps(STEP.format(options="", image=SMALL), "runs-on: gpu")
    run_until_the_daemon_is_gone(box, signal.SIGTERM)
    assert box.leftovers() == []
    assert [gpu["state"] for gpu in box.stoker("gpus", "--json").json["gpus"]] == ["free"]


def test_a_daemon_that_reports_its_version_and_then_hangs_counts_as_down(spare_box):
    box = spare_box
    hangs = f'[ "$1" = ps ] && grep -q wedged {box.top}/mark && exec sleep 300'
    box.command("docker", f'{hangs}; exec {shutil.which("docker")} "$@"')
    box.steps(STEP.format(options="", image=SMALL).replace("await daemon gone", "mark wedged"), "runs-on: gpu")
    box.run()
    assert box.leftovers() == []
    assert [gpu["state"] for gpu in box.stoker("gpus", "--json").json["gpus"]] == ["free"]


@pytest.mark.parametrize("why", ["another user's processes", "a restart policy"])
def test_a_container_that_may_still_run_keeps_the_gpu_until_the_daemon_is_back(spare_box, why):
    box = spare_box
    options = "--restart always" if why == "a restart policy" else ""
    box.steps(STEP.format(options=options, image=SMALL), "runs-on: gpu")
    if why == "another user's processes":
        as_user(box)
    assert "Its GPUs stay out of use" in run_until_the_daemon_is_gone(box, signal.SIGKILL)
    box.steps("- run: mark next job", "runs-on: gpu")
    waiting = box.start("run")
    waiting.wait_for_output("held by leftover processes")
    assert "next job" not in box.marks
    box.engine.start_daemon()
    waiting.finish()
    assert (box.marks[-1], box.engine("ps", "--quiet"), box.leftovers()) == ("next job", "", [])
