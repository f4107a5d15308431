"""The hooks, called by GitHub's real runner."""

import json
import os
import shlex
import shutil
import signal

from support import hosts
from support.box import STOKER, until
from support.engines import SMALL, marking
from support.nvidia_hosts import NvidiaHost
from support.real_runner import RealJob, needs_real_runner, private_runner, skip_pulls
from support.registry import HOST, registry
from support.users import USER, as_user

LEAK = "env -u RUNNER_TRACKING_ID setsid sleep 300 >/dev/null 2>&1 & remember $!"
DEVICES = "--device /dev/kfd --device /dev/dri"
STARTED, COMPLETED = "ACTIONS_RUNNER_HOOK_JOB_STARTED", "ACTIONS_RUNNER_HOOK_JOB_COMPLETED"


def start(box, *steps, gpus=1, env_file="", job=None, options=(), **more):
    """Start a job on a new runner that has the hooks. A step is a script or a mapping, and `job` has further keys."""
    steps = [{"run": step} if isinstance(step, str) else step for step in steps]
    document = {"jobs": {"test": {"steps": steps, **(job or {})}}}
    workflow = box.write(f"job-{len(box.started)}.yml", json.dumps(document), box.top)
    install = shlex.join([*STOKER, "hook", "install", "--gpus", str(gpus)])
    return RealJob(box, workflow, "--prepare", f"printf %s {shlex.quote(env_file)} > .env; {install}", *options, **more)


def finish(started, conclusion="succeeded"):
    done = started.finish()
    assert done["conclusion"] == conclusion, done["log"]
    return done["log"]


def holders(box):
    """Return the lease holder of each GPU that is not free."""
    return [gpu["holder"] for gpu in box.stoker("gpus", "--json").json["gpus"] if gpu["state"] != "free"]


def test_uninstall_puts_back_what_was_there(box):
    box.env["STOKER_HOME"] = str(box.top / "a store")
    env = f"LANG=C.UTF-8\n{STARTED}=/earlier.sh\n"
    runner = box.write("runner/.path", box.env["PATH"], box.top).parent
    box.write(".env", env, runner)
    for gpus in (1, 2):
        box.stoker("hook", "install", "--gpus", gpus, cwd=runner)
    shutil.rmtree(box.env.pop("STOKER_HOME"))
    box.stoker("hook", "install", cwd=runner)
    assert "a store" not in (runner / ".env").read_text()
    box.stoker("hook", "uninstall", "--runner", runner)
    assert (runner / ".env").read_text() == env


def test_a_projects_env_file_is_left_alone(box):
    box.write(".env", "KEY=1\n")
    assert "not a runner's folder" in box.stoker("hook", "install", status=2).err
    assert (box.repo / ".env").read_text() == "KEY=1\n"


def test_a_hook_that_the_runner_could_not_start_is_refused(box):
    box.env["STOKER_HOME"] = str(box.top / "a store")
    runner = box.write("a runner/.path", box.env["PATH"], box.top).parent
    assert "without spaces" in box.stoker("hook", "install", cwd=runner, status=2).err
    assert not (runner / ".env").exists()


@needs_real_runner
def test_the_runners_own_hooks_and_variables(box):
    """One hook is in `.env`. The other is in the service's environment, and needs the runner's own Node."""
    hosts.amd_host(box.host, 4)
    hosts.outsider(box.host, os.getpid(), 0)
    box.command("node", "exit 1")
    box.env["STOKER_HOME"] = str(box.top / "a store")
    box.env[COMPLETED] = str(box.write("later.js", "require('child_process').execSync('mark later hook')", box.top))
    names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    env_file = "".join(f"{name}=3\n" for name in names) + f"{STARTED}={box.write('a.sh', 'mark hook', box.top)}\n"
    step = f"mark $ROCR_VISIBLE_DEVICES {' '.join(f'${name}' for name in names)}; {LEAK}"
    assert "Stoker: Ended 1 process" in finish(start(box, step, gpus=2, env_file=env_file))
    assert box.marks == ["hook", "1,2 0,1 0,1 0,1", "later hook"]
    assert (box.leftovers(), len(holders(box))) == ([], 1)


@needs_real_runner
def test_a_job_chooses_among_its_gpus_and_is_cleaned_up_after_a_dead_lease_holder(box):
    NvidiaHost(box, 3).set(0, pid=os.getpid())
    env = {
        "CUDA_VISIBLE_DEVICES": "${{ vars.NONE }}",
        "NVIDIA_VISIBLE_DEVICES": "${{ secrets.KEY }}",
        "DOCKER_CONFIG": "/own",
    }
    key_file = '--secret=KEY={\n"list": [\n2\n]\n}'  # the runner masks each of its lines in its log
    started = start(box, 'mark "[$CUDA_VISIBLE_DEVICES]" $DOCKER_CONFIG', job={"env": env}, options=[key_file])
    assert "NVIDIA_VISIBLE_DEVICES is hidden as a secret" in finish(started)
    job = {"env": {"CUDA_VISIBLE_DEVICES": 1}}
    started = start(box, f"{LEAK}; mark $CUDA_VISIBLE_DEVICES; mark ready; await go", gpus=2, job=job)
    box.marked("ready")
    os.kill(holders(box)[-1]["pid"], signal.SIGKILL)
    box.mark("go")
    finish(started)
    assert (box.marks[:2], box.leftovers()) == (["[] /own", "2"], [])


@needs_real_runner
def test_a_job_that_waits_can_be_cancelled_and_one_that_cannot_have_its_gpus_fails(box):
    hosts.amd_host(box.host, 2)
    holder = box.start("exec", "--gpus", 2, "--", "sh", "-c", "mark holding; await go")
    box.marked("holding")
    steps = "mark ran", {"run": 'mark "always [${ROCR_VISIBLE_DEVICES-all}]"', "if": "always()"}
    assert "##[error]This is the machine's fault" in finish(start(box, *steps, gpus=3), "failed")
    waiting = start(box, *steps, options=("--cancel-when", box.top / "cancel"))
    until(lambda: box.stoker("gpus", "--json").json["waiting"])
    (box.top / "cancel").touch()
    assert "##[error]" not in finish(waiting, "canceled")
    assert box.marks == ["holding", "always []", "always []"]
    assert not box.stoker("gpus", "--json").json["waiting"]
    box.mark("go")
    holder.finish()


@needs_real_runner
def test_a_job_waits_its_turn_and_a_gpu_that_breaks_is_reported_on_it(box):
    hosts.amd_host(box.host, 1)
    hosts.ras(box.host, 0)
    holder = box.start("exec", "--", "sh", "-c", "mark holding; await free")
    box.marked("holding")
    started = start(box, "mark started; await go; exit 1")
    until(lambda: box.stoker("gpus", "--json").json["waiting"])
    box.mark("free")
    holder.finish()
    box.marked("started")
    assert "acme/repo / test / real" in holders(box)[0].values()
    hosts.ras(box.host, 0, uncorrectable=1)
    box.mark("go")
    assert "it is the machine's fault, not the code's" in finish(started, "failed")
    assert box.stoker("gpus", "--json").json["gpus"][0]["state"] == "quarantined"


@needs_real_runner
def test_two_runners_share_a_host(docker_box):
    """One job runs in a container with all of /dev/dri, and its runner is killed. The other calls Docker itself."""
    box = docker_box
    hosts.amd_host(box.host, 4)
    skip_pulls(box)
    container = {"image": SMALL, "options": DEVICES, "volumes": marking(box), "env": {"HIP_VISIBLE_DEVICES": 1}}
    in_container = start(
        box,
        "mark job $(ls /dev/dri) $ROCR_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES "
        "${DOCKER_CONFIG-unset} ${{ job.container.network }}",
        "mark job up; await never",
        gpus=2,
        job={"container": container},
    )
    with registry(box):
        on_host = start(
            box,
            f"docker ps -aq | xargs -r docker rm -f; docker run -dt --name test {DEVICES} {SMALL} sleep 300",
            f'echo x | docker login -u me --password-stdin {HOST}; grep -q {HOST} "$DOCKER_CONFIG/config.json"',
            f"{LEAK}; mark steps $(docker exec test ls /dev/dri); mark steps up; await go; docker exec test true",
            gpus=2,
        )
        box.marked("steps up")
    box.marked("job up")
    (*job, numbers, logins, network), steps = (
        next(mark for mark in box.marks if mark.startswith(f"{who} r")).split()[1:] for who in ("job", "steps")
    )
    assert (numbers, logins, [network]) == ("0,1/1", "unset", box.engine.networks())
    assert sorted(job + steps) == [f"renderD{128 + n}" for n in range(4)]
    in_container.kill_runner()
    until(lambda: len(box.engine.containers()) == 1 and len(holders(box)) == 2, "the killed runner's clean-up")
    box.mark("go")
    finish(on_host)
    assert (box.engine.containers(), box.engine.networks(), box.leftovers(), holders(box)) == ([], [], [], [])
    assert not (box.home / ".docker/config.json").exists()


@needs_real_runner
def test_a_container_of_an_ordinary_users_runner(docker_box):
    """It gets its own numbers for NVIDIA GPUs, and the files that it makes go back to the runner's user."""
    box = docker_box
    NvidiaHost(box, 3).set(0, pid=os.getpid())
    skip_pulls(box)
    later = box.write("later.sh", 'mark $(stat -c %u "$GITHUB_WORKSPACE/build/file")', box.top)
    runner = private_runner(box)
    as_user(box)
    step = "mkdir build; touch build/file; echo inside $CUDA_VISIBLE_DEVICES"
    started = start(box, step, gpus=2, job={"container": SMALL}, env_file=f"{COMPLETED}={later}", runner=runner)
    assert "inside 0,1" in finish(started)
    assert box.marks == [str(USER)]
