"""`stoker exec`, which runs one command on leased GPUs."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from support import hosts
from support.box import PATIENCE, STOKER, parent_of, until
from support.engines import SMALL
from support.shared import needs_shared

LEAKS = "setsid sleep 300 >/dev/null 2>&1 & remember $! $$; "


@pytest.fixture(autouse=True)
def host(box):
    hosts.amd_host(box.host, 4)


def count_free_gpus(box):
    return sum(gpu["state"] == "free" for gpu in box.stoker("gpus", "--json").json["gpus"])


def test_the_command_keeps_its_input_output_folder_and_status(box):
    box.env["HIP_VISIBLE_DEVICES"] = "3"
    script = f'{LEAKS}cat; echo $ROCR_VISIBLE_DEVICES ${{HIP_VISIBLE_DEVICES-unset}} $PWD "$@"; yes | head -1; exit 7'
    with box.write("in", "typed\n", box.top).open() as typed:
        result = box.stoker("exec", "--gpus", 2, "sh", "-c", script, "sh", "--json", "-q", stdin=typed, status=7)
    assert result.out == f"typed\n0,1 0,1 {box.repo} --json -q\ny\n"
    assert "Ended 1 process" in result.err
    assert (box.leftovers(), count_free_gpus(box)) == ([], 4)


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("--gpus 5 -- true", 3, "this machine has 4 x Instinct MI210"),
        ("--vendor nvidia -- true", 3, "NVIDIA"),
        ("--gpus many -- true", 2, "a number, or 'all'"),
        ("-- no-such-program --json", 127, "cannot start no-such-program"),
        ("", 2, "COMMAND"),
    ],
)
def test_refusals(box, args, status, message):
    result = box.stoker("exec", *args.split(), status=status)
    assert (message in result.err, result.out) == (True, "")


def test_a_signal_reaches_the_command_once(box):
    run = box.start("exec", "sh", "-c", "trap 'mark TERM; exit 5' TERM; mark ready; while :; do sleep 0.05; done")
    box.marked("ready")
    run.process.terminate()
    run.finish(5)
    assert box.marks == ["ready", "TERM"]


def test_waiting_can_be_interrupted(box):
    box.start("exec", "--gpus", "all", "--name", "training", "sh", "-c", "mark ready; sleep 300")
    box.marked("ready")
    waiting = box.start("exec", "mark", "ran", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    waiting.wait_for_output("leased by 'training'")
    waiting.process.send_signal(signal.SIGINT)
    waiting.finish(130)
    assert box.marks == ["ready"]


@pytest.mark.parametrize("victim", ["caller", "group", "supervisor"])
def test_nothing_is_left_after_kill_9(box, victim):
    run = box.start("exec", "sh", "-c", f"trap '' TERM; {LEAKS}mark ready; sleep 300", start_new_session=True)
    box.marked("ready")
    targets = {"caller": run.process.pid, "group": -run.process.pid, "supervisor": parent_of(box.remembered[1])}
    os.kill(targets[victim], signal.SIGKILL)
    run.finish(3 if victim == "supervisor" else -9)
    until(lambda: not box.leftovers() and count_free_gpus(box) == 4, "the clean-up")


def test_a_bad_gpu_is_skipped_and_a_gpu_that_breaks_is_blamed(box):
    hosts.ras(box.host, 0, uncorrectable=1)
    result = box.stoker("exec", "sh", "-c", f"mark $STOKER_GPUS; rm {box.host}/dev/dri/$STOKER_GPUS; exit 1", status=3)
    assert box.marks == ["renderD129"]
    assert "is not its own fault" in result.err


def test_inside_a_job_it_uses_that_jobs_gpus(box):
    stoker = f"{sys.executable} -m stoker"
    box.steps(
        f"- run: {stoker} exec --gpus 2 -- sh -c 'mark $STOKER_GPUS'; {stoker} exec --gpus 3 true", "runs-on: gpu-2"
    )
    assert "holds only" in box.run(status=1).text
    assert box.marks == ["renderD128,renderD129"]


def test_its_containers_get_its_gpus_and_are_removed_when_it_ends(docker_box):
    box = docker_box
    script = f"docker run -d --name left --device /dev/dri {SMALL} sleep 300 >&2; docker exec left ls /dev/dri"
    assert box.stoker("exec", "--gpus", 2, "sh", "-c", script).out.split() == ["renderD128", "renderD129"]
    assert box.engine.containers() == []


# Each holder locks a file for each of its GPUs, and so does a process that it leaks.
HOLDER = """
for GPU in $(echo $STOKER_GPUS | tr , ' '); do
    flock -n "$TOP/held/$GPU" setsid sh -c 'sleep 300 >/dev/null 2>&1 &' || echo $GPU >> $TOP/shared
done
echo $(echo $STOKER_GPUS | tr , ' ' | wc -w) $PPID; sleep $1
"""


def as_user(uid):
    """Return a prefix that runs a command as this user, who may read everything, since Python may be in root's home."""
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search", "--securebits=+no_setuid_fixup"]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *reading]


@needs_shared
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be two users")
def test_many_calls_of_two_users_never_share_a_gpu_and_never_lose_one():
    """The full soak is STOKER_TESTS_CALLS=200."""

    def call(number, size=None):
        chance = random.Random(number)
        uid, fate = chance.choice([61, 62]), None if size else chance.choice([None] * 5 + ["early", "caller", "both"])
        size = size or chance.choice([1, 1, 1, 2, 2, 3, 4, 8])
        home = {"HOME": f"{top}/{uid}", "STOKER_HOME": f"{top}/{uid}/store"}
        env = {"PATH": os.defpath, "TOP": top, "STOKER_SYSROOT": f"{top}/host", **home}
        env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        wait = "300" if fate else "0.02"
        command = [*as_user(uid), *STOKER, "exec", "-q", "--gpus", str(size), "sh", "-c", HOLDER, "sh", wait]
        with subprocess.Popen(command, env=env, cwd=top, stdout=subprocess.PIPE, text=True, umask=0o077) as process:
            if fate == "early":
                with suppress(subprocess.TimeoutExpired):
                    process.wait(chance.uniform(0.2, 1.5))
                process.kill()
                return
            count, supervisor = map(int, process.stdout.readline().split())
            assert count == size
            if fate is None:
                assert process.wait(PATIENCE) == 0
                return
            victims = [process.pid, supervisor] if fate == "both" else [process.pid]
            for sent in (signal.SIGSTOP, signal.SIGKILL):
                for pid in victims:
                    os.kill(pid, sent)
        if fate == "both":  # only their owner can end what is left, which that user's next command does
            time.sleep(0.5)
            subprocess.run([*as_user(uid), *STOKER, "exec", "--gpus", "0", "true"], env=env, cwd=top, check=True)

    with tempfile.TemporaryDirectory() as top:
        hosts.captured_host(Path(top, "host"), "mi210-x8")
        for folder in ("host/run/lock", "host/var/lib", "held", "61", "62"):
            Path(top, folder).mkdir(parents=True, exist_ok=True)
        for device in Path(top, "host/dev/dri").glob("renderD*"):
            Path(top, "held", device.name).touch()
        Path(top, "shared").touch()
        subprocess.run(["chmod", "-R", "a+rwX", top], check=True)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(call, range(int(os.environ.get("STOKER_TESTS_CALLS", 24)))))
        call(0, size=8)
        assert Path(top, "shared").read_text() == ""
