"""Whatever a step starts in a container engine is removed with the job, however the job ends."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from support.box import alive, parent_of, until
from support.engines import SMALL
from support.hosts import amd_host
from support.users import USER, as_user

from stoker.containers import engine_records
from stoker.containers.engine import ContainerEngine

STARTS = """
- run: |
    $E network create net
    $E run -d --name left --restart always --network net -v /anonymous -v "$PWD:/w" $IMAGE sh -c \\
      'mkdir -p /w/roots/in; touch /w/roots/in/file; chmod 700 /w/roots; exec sleep 300'
    until [ -d roots ]; do sleep 0.05; done
"""
HANGS = "- run: remember $PPID; $E run --rm $IMAGE sh -c 'echo attached; sleep 300' | { read -r _; mark ready; cat; }"


def prepared(box, steps, job=""):
    box.env |= {"E": box.engine.name, "IMAGE": SMALL}
    amd_host(box.host, 1)
    box.steps(steps, f"runs-on: gpu\n{job}")
    return box


def leftovers(box):
    volumes = box.engine("volume", "ls", "-q").split()
    return [*box.engine.containers(), *box.engine.networks(), *volumes, *box.leftovers(), *box.host.rglob("*.engines")]


@pytest.fixture(autouse=True)
def no_volumes_from_earlier_tests(request):
    if "docker_box" in request.fixturenames or "engine_box" in request.fixturenames:
        box = request.getfixturevalue("docker_box" if "docker_box" in request.fixturenames else "engine_box")
        box.engine("volume", "prune", "-f")


def kill_everything(box, run):
    """Kill all of a run's processes. They are stopped first, so that none can clean up after another."""
    box.marked("ready")
    chain = [box.remembered[0]]
    while chain[-1] != run.process.pid:
        chain.append(parent_of(chain[-1]))
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in chain:
            os.kill(pid, number)
    until(lambda: not any(map(alive, chain)))
    assert len(box.engine.containers()) == 2


def test_nothing_is_left_after_a_failure(engine_box):
    box = prepared(engine_box, f"{STARTS}- run: exit 1")
    box.run(status=1)
    assert leftovers(box) == []


@pytest.mark.parametrize("height", [0, 1], ids=["worker", "supervisor"])
def test_nothing_is_left_after_a_kill(docker_box, height):
    """The job is tried once more, and then stops at its first step."""
    first = f"- run: mark found $({shutil.which('docker')} ps -aq); ! grep -q ready {docker_box.top}/mark"
    box = prepared(docker_box, first + STARTS + HANGS)
    run = box.start("run")
    box.marked("ready")
    os.kill(parent_of(box.remembered[0]) if height else box.remembered[0], signal.SIGKILL)
    run.finish(1)
    assert box.marks == ["found", "ready", "found"]
    assert leftovers(box) == []


@pytest.mark.parametrize(
    ("engine_box", "taker"), [("docker", "lease"), ("podman", "workspace")], indirect=["engine_box"]
)
def test_when_all_processes_die_the_next_job_cleans_up(engine_box, taker):
    box = prepared(engine_box, STARTS + HANGS)
    kill_everything(box, box.start("run"))
    if taker == "lease":
        box.env["STOKER_HOME"] = str(box.top / "another-store")
    real = shutil.which(box.engine.name)
    box.steps(f"- run: mark found $({real} ps -aq)", "runs-on: gpu" if taker == "lease" else "")
    box.run()
    assert (box.marks[-1], box.engine.networks()) == ("found", [])


def test_roots_files_do_not_outlast_an_ordinary_users_job(docker_box):
    precious = docker_box.write("outside/precious", "x", docker_box.top)
    box = prepared(
        docker_box, f"- run: mark $(id -u) $(ls -A); ln -s {precious.parent} link{STARTS}- run: '! rm -r roots'"
    )
    images = box.engine("images", "-q")
    as_user(box)
    assert "could not be removed" not in box.run().text + box.run().text
    assert box.marks == ["4321", "4321"]
    assert (leftovers(box), box.engine("images", "-q"), precious.exists()) == ([], images, True)


def test_an_engine_that_is_not_running_holds_no_gpu(docker_box):
    box = prepared(docker_box, "- run: docker run $IMAGE true")
    box.env["DOCKER_HOST"] = f"unix://{box.top}/nothing.sock"
    assert "check that Docker is running" in box.run(status=1).text
    assert [gpu["state"] for gpu in box.stoker("gpus", "--json").json["gpus"]] == ["free"]
    assert leftovers(box) == []


def test_container_that_cannot_be_removed_keeps_the_gpu(docker_box):
    box = prepared(docker_box, "- run: docker run -d $IMAGE sleep 300")
    box.command("docker", f'[ "$1" = rm ] && [ -e {box.top}/stuck ] && exit; exec {shutil.which("docker")} "$@"')
    stuck = box.write("stuck", "", box.top)
    assert "could not remove the job's containers" in box.run(status=None).text
    stuck.unlink()
    box.env["STOKER_HOME"] = str(box.top / "another-store")
    box.steps(f"- run: mark found $({shutil.which('docker')} ps -aq)", "runs-on: gpu")
    box.run()
    assert box.marks == ["found"]


def test_a_job_that_uses_no_engine_calls_none(box):
    box.command("docker", 'mark docker "$@"')
    amd_host(box.host, 1)
    box.steps("- run: 'true'", "runs-on: gpu")
    box.run()
    assert box.marks == []


def test_what_a_stopped_daemon_holds_is_removed_when_it_is_back(docker_box):
    box, socket = docker_box, docker_box.top / "docker.sock"
    box.env["DOCKER_HOST"] = f"unix://{socket}"
    socket.symlink_to("/run/docker.sock")
    prepared(box, f"- run: docker create $IMAGE; rm {socket}").run()
    assert len(box.engine.containers()) == 1
    socket.symlink_to("/run/docker.sock")
    prepared(box, "- run: docker create $IMAGE").run()
    assert leftovers(box) == []


def test_roots_files_can_be_given_back(docker_box, shell):
    box, job = docker_box, shell()
    (work := job.top / "work").mkdir()
    job("docker create $IMAGE")
    as_user(box)
    outside = box.write("roots", "", box.top)
    box.write("in/file", "", work)
    (work / "link").symlink_to(outside)
    give = (
        f"from stoker.containers.cleanup import *; assert restore_ownership(Path('{work}'), Path('{job.scope.folder}'))"
    )
    subprocess.run([*box.launcher, sys.executable, "-c", give], env=box.env, check=True)
    assert ({path.lstat().st_uid for path in work.rglob("*")}, outside.stat().st_uid) == ({USER}, 0)


def test_another_users_record_never_chooses_the_program(tmp_path):
    if os.geteuid():
        pytest.skip("making another user's file needs root")
    engine_records.share(
        ContainerEngine("docker", ("/their/program",), {"LD_PRELOAD": "theirs"}), path := tmp_path / "record"
    )
    os.chown(path, USER, USER)
    assert engine_records.read(path) == [ContainerEngine("docker", (shutil.which("docker") or "docker",))]
