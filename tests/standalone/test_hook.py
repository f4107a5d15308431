"""The hooks, called by stand-ins for GitHub's runner."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support import hosts
from support.box import PATIENCE, until
from support.engines import SMALL
from support.nvidia_hosts import NvidiaHost
from support.shared import ROOT
from support.users import USER, as_user

LEAK = "setsid sleep 300 >/dev/null 2>&1 & remember $!"
DEVICES = "--device /dev/kfd --device /dev/dri"


class Runner:
    """The folder of a self-hosted runner, in which a stand-in for GitHub's runner runs one job at a time."""

    def __init__(self, box, name, env=""):
        self.box, self.folder = box, box.top / name
        box.write(".path", box.env["PATH"], self.folder)
        box.write(".env", env, self.folder)

    def install(self, *flags):
        self.box.stoker("hook", "install", *flags, cwd=self.folder)
        return self

    def start(self, *steps, **job):
        path = self.box.write("job.json", json.dumps({"name": "test", "steps": steps, **job}), self.folder)
        command = [*self.box.launcher, sys.executable, ROOT / "tests/support/github_runner.py", self.folder, path]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, env=self.box.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.box.started.append(self)
        return self

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def finish(self, status=0):
        assert self.process.wait(PATIENCE) == status, self.log
        return self.log


def holders(box):
    """Return the lease holder of each GPU that is not free."""
    return [gpu["holder"] for gpu in box.stoker("gpus", "--json").json["gpus"] if gpu["state"] != "free"]


def test_install_keeps_what_was_there_and_uninstall_puts_it_back(box):
    hosts.amd_host(box.host, 4)
    earlier = box.write("earlier.sh", "mark earlier hook", box.top)
    env = f"LANG=C.UTF-8\nACTIONS_RUNNER_HOOK_JOB_STARTED={earlier}\n"
    runner = Runner(box, "runner one", env).install("--gpus", 1).install("--gpus", 2)
    log = runner.start(f"mark $ROCR_VISIBLE_DEVICES $LANG; {LEAK}").finish()
    assert box.marks == ["earlier hook", "0,1 C.UTF-8"]
    assert "Stoker: Ended 1 process" in log
    assert (box.leftovers(), holders(box)) == ([], [])
    box.stoker("hook", "uninstall", "--runner", runner.folder)
    assert (runner.folder / ".env").read_text() == env


def test_the_runners_own_variables_do_not_hide_the_leased_gpus(box):
    hosts.amd_host(box.host, 4)
    hosts.outsider(box.host, os.getpid(), 0)
    names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    runner = Runner(box, "runner", "".join(f"{name}=3\n" for name in names)).install("--gpus", 2)
    runner.start(f"mark $ROCR_VISIBLE_DEVICES {' '.join(f'${name}' for name in names)}").finish()
    assert box.marks == ["1,2 0,1 0,1 0,1"]


def test_a_job_container_gets_its_own_numbers_for_nvidia_gpus(docker_box):
    """The runner hands the hook's variables to each step with `docker exec -e`."""
    box = docker_box
    NvidiaHost(box, 3).set(0, pid=os.getpid())
    runner = Runner(box, "runner").install("--gpus", 2)
    runner.start("mark $CUDA_VISIBLE_DEVICES").finish()
    log = runner.start("echo inside $CUDA_VISIBLE_DEVICES", container={"image": SMALL, "options": ""}).finish()
    assert box.marks == ["1,2"]
    assert "inside 0,1" in log


def test_a_projects_env_file_is_left_alone(box):
    box.write(".env", "KEY=1\n")
    assert "not a runner's folder" in box.stoker("hook", "install", status=2).err
    assert (box.repo / ".env").read_text() == "KEY=1\n"


def test_a_job_waits_for_its_gpus_and_one_that_cannot_have_them_fails(box):
    hosts.amd_host(box.host, 2)
    first = Runner(box, "first").install("--gpus", 2).start("mark first; await go")
    box.marked("first")
    second = Runner(box, "second").install().start("mark second")
    until(lambda: box.stoker("gpus", "--json").json["waiting"])
    too_big = Runner(box, "big").install("--gpus", 3).start()
    assert "::error title=Stoker::This is the machine's fault" in too_big.finish(1)
    box.mark("go")
    first.finish()
    assert "leased by 'acme/project / test / first'" in second.finish()
    assert box.marks == ["first", "go", "second"]


def test_a_broken_gpu_is_reported_on_the_job_and_the_next_job_avoids_it(box):
    hosts.amd_host(box.host, 4)
    hosts.ras(box.host, 0)
    runner = Runner(box, "runner").install().start("mark $STOKER_GPUS; await go; exit 1")
    box.marked("renderD128")
    hosts.ras(box.host, 0, uncorrectable=1)
    box.mark("go")
    assert "it is the machine's fault, not the code's" in runner.finish(1)
    runner.start("mark $STOKER_GPUS").finish()
    assert box.marks[-1] == "renderD129"


def test_the_completed_hook_cleans_up_after_a_dead_lease_holder(box):
    hosts.amd_host(box.host, 1)
    runner = Runner(box, "runner").install().start(f"env -u RUNNER_TRACKING_ID {LEAK}; mark ready; await go")
    box.marked("ready")
    os.kill(holders(box)[0]["pid"], signal.SIGKILL)
    box.mark("go")
    runner.finish()
    assert box.leftovers() == []


@pytest.mark.parametrize("killed", ["container job", "docker steps"])
def test_two_runners_share_a_host(docker_box, killed):
    """One job runs in a container with all of /dev/dri; the other starts a container with a fixed name by itself."""
    box = docker_box
    hosts.amd_host(box.host, 4)
    tools = box.top / "bin"
    runners = {
        name: Runner(box, name.replace(" ", "-")).install("--gpus", 2) for name in ("container job", "docker steps")
    }
    runners["container job"].start(
        f"{tools}/mark job $(ls /dev/dri) ${{ROCR_VISIBLE_DEVICES-0,1}}; {tools}/mark job up; {tools}/await go",
        container={"image": SMALL, "options": f"{DEVICES} -v {box.top}:{box.top}"},
    )
    runners["docker steps"].start(
        f"docker ps -aq -f name=test | xargs -r docker rm -f; docker run -dt --name test {DEVICES} {SMALL} sleep 300",
        f"{LEAK}; mark steps $(docker exec test ls /dev/dri); mark steps up; await go; docker exec test true",
    )
    box.marked("job up")
    box.marked("steps up")
    job, steps = (
        next(mark for mark in box.marks if mark.startswith(f"{who} r")).split()[1:] for who in ("job", "steps")
    )
    assert job.pop() == "0,1"
    assert sorted(job + steps) == [f"renderD{128 + n}" for n in range(4)]
    runners.pop(killed).process.kill()
    until(lambda: len(box.engine.containers()) == 1 and len(holders(box)) == 2, "the killed runner's clean-up")
    box.mark("go")
    (survivor,) = runners.values()
    survivor.finish()
    assert (box.engine.containers(), box.leftovers(), holders(box)) == ([], [], [])
    assert not [name for name in box.engine.networks() if "github" in name]


def test_files_that_a_container_made_go_back_to_the_runners_user(docker_box):
    box = docker_box
    hosts.amd_host(box.host, 1)
    runner = Runner(box, "runner")
    as_user(box)
    runner.install().start("mkdir build; touch build/file", container={"image": SMALL, "options": ""}).finish()
    assert (runner.folder / "_work/project/project/build/file").stat().st_uid == USER
