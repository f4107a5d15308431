"""Leases, with real processes on a stand-in AMD machine."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.box import alive, until
from support.hosts import amd_host, outsider

from stoker.config.labels import GpuRequirements
from stoker.gpu.inventory import discover
from stoker.gpu.leasing.leases import Lease
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.states import LeaseHolder
from stoker.gpu.leasing.table import read_gpu_states

HOLDS = "- run: remember $PPID; mark $N has $STOKER_GPUS; mark $N up; await $N go"


@pytest.fixture(autouse=True)
def host(box):
    amd_host(box.host, 8)


def hold(box, name, label, *flags):
    """Each from a store of its own: leases belong to the machine."""
    box.steps(HOLDS, job=f"runs-on: {label}\nname: {name}", name=f"{name}.yml")
    env = box.env | {"STOKER_HOME": str(box.top / f"store-{name}")}
    return box.start("run", f"{name}.yml", "--env", f"N={name}", *flags, env=env)


def gpus(box, name):
    box.marked(f"{name} up")
    ids = next(mark.split()[2].split(",") for mark in box.marks if mark.startswith(f"{name} has"))
    return [str(int(gpu.removeprefix("renderD")) - 128) for gpu in ids]


def states(box):
    return [gpu["state"] for gpu in box.stoker("gpus", "--json").json["gpus"]]


def test_no_gpu_is_ever_shared(box):
    box.jobs("""
        a:
          strategy: {matrix: {size: [1, 2, 4, 8], n: [1, 2]}}
          runs-on: mi210-${{ matrix.size }}gpu
          steps:
            - run: |
                cd $STOKER_SYSROOT; mine=${STOKER_GPUS//,/ }
                mkdir $mine; sleep 0.1; rmdir $mine; [ $(echo $mine | wc -w) = ${{ matrix.size }} ]; mark done
    """)
    for run in [box.start("run") for _ in range(2)]:
        run.finish()
    assert (len(box.marks), states(box)) == (16, ["free"] * 8)


def test_a_large_request_is_not_starved(box):
    small = hold(box, "small", "gpu-1")
    box.marked("small up")
    large = hold(box, "large", "gpu-8")
    large.wait_for_output("leased by 'small'")
    late = hold(box, "late", "gpu-1")
    late.wait_for_output("behind 'large'")
    assert [waiter["job"] for waiter in box.stoker("gpus", "--json").json["waiting"]] == ["large", "late"]
    for name in ("late", "large", "small"):
        box.mark(f"{name} go")
    small.finish()
    large.finish()
    late.finish()
    assert [mark for mark in box.marks if mark.endswith(" up")] == ["small up", "large up", "late up"]


def test_higher_priorities_go_first_and_equal_ones_in_turn(box, monkeypatch):
    monkeypatch.setenv("STOKER_SYSROOT", str(box.host))
    asked = {"first": (7, 0), "low": (2, -1), "large": (8, 0), "small": (1, 0), "urgent": (1, 5), "high": (8, 1)}
    leases = {
        name: Lease(
            GpuRequest(GpuRequirements(count), priority=priority),
            LeaseHolder(name, "me", os.getpid(), ""),
            lambda token: True,
        )
        for name, (count, priority) in asked.items()
    }

    def served():
        return [name for name, lease in leases.items() if lease.poll() is None]

    assert served() == ["first", "urgent"]
    assert [waiter.holder.job for waiter in read_gpu_states(discover())[1]] == ["high", "large", "small", "low"]
    for ended, following in [(["first", "urgent"], ["high"]), (["high"], ["large"]), (["large"], ["low", "small"])]:
        for name in ended:
            leases.pop(name).release(clean=True)
        assert served() == following
    for lease in leases.values():
        lease.release(clean=True)


def test_linked_gpus_stay_together(box):
    hold(box, "one", "gpu-1")
    assert gpus(box, "one") == ["0"]
    hold(box, "four", "gpu-4")
    assert gpus(box, "four") == ["4", "5", "6", "7"]
    assert states(box) == ["leased", *["free"] * 3, *["leased"] * 4]


def test_a_gpu_in_outside_use_is_avoided_waited_for_or_shared(box):
    held = outsider(box.host, os.getpid(), 0)
    assert states(box)[0] == "busy"
    box.mark("one go")
    box.mark("shared go")
    box.mark("all go")
    hold(box, "one", "gpu-1").finish()
    hold(box, "shared", "gpu-8", "--share").finish()
    waiting = hold(box, "all", "gpu-8")
    waiting.wait_for_output(f"used outside Stoker by pid {os.getpid()}")
    held.unlink()
    waiting.finish()
    assert gpus(box, "one") != ["0"]
    assert len(gpus(box, "shared")) == len(gpus(box, "all")) == 8


def test_a_waiting_job_can_be_interrupted(box):
    hold(box, "first", "gpu-8")
    box.marked("first up")
    second = hold(box, "second", "gpu-1")
    second.wait_for_output("Waiting for 1 GPU")
    second.process.send_signal(signal.SIGINT)
    second.finish(130)
    assert box.stoker("gpus", "--json").json["waiting"] == []


def test_the_next_job_cleans_up_after_a_dead_supervisor(box):
    box.write("stoker.toml", '[runners."*"]\nsandbox = false')  # in one, nothing outlives the worker
    box.steps("- run: remember $$ $PPID; mark ready; sleep 300", job="runs-on: gpu-8")
    run = box.start("run")
    box.marked("ready")
    step, *family = box.remembered
    for _ in range(3):
        family.append(int(Path(f"/proc/{family[-1]}/stat").read_text().rpartition(") ")[2].split()[1]))
    assert family[-1] == run.process.pid
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in family:
            os.kill(pid, number)
    until(lambda: not any(map(alive, family)))
    assert alive(step)
    hold(box, "next", "gpu-1")
    box.marked("next up")
    assert not alive(step)


@pytest.mark.parametrize(
    ("sandbox", "first", "all_free"), [("true", 0, "0,1,2,3,4,5,6"), ("false", 1, "1,2,3,4,5,6,7")]
)
def test_what_each_kind_of_job_sees(box, sandbox, first, all_free):
    box.write("stoker.toml", f'[runners."*"]\nsandbox = {sandbox}')
    box.env |= {"HIP_VISIBLE_DEVICES": "7", "CUDA_VISIBLE_DEVICES": "7"}
    outsider(box.host, os.getpid(), 0)
    show = "mark $GITHUB_JOB ${ROCR_VISIBLE_DEVICES-unset}/${HIP_VISIBLE_DEVICES-unset}/${CUDA_VISIBLE_DEVICES-unset}"
    box.jobs(f"""
        hosted:
          steps: [{{run: '{show}'}}]
        vague:
          runs-on: self-hosted
          steps: [{{run: '{show}'}}]
        own-first:
          runs-on: rocm-2gpu
          env: {{ROCR_VISIBLE_DEVICES: 0}}
          steps: [{{run: '{show}'}}]
    """)
    assert "names no hardware" in box.run().text
    assert sorted(box.marks) == [
        "hosted //unset",
        f"own-first {first}/0/unset",
        f"vague {all_free}/0,1,2,3,4,5,6/unset",
    ]


def test_an_exclusive_runner_has_the_machine(box):
    box.write("stoker.toml", "[runners.bench]\ngpus = 1\nexclusive = true")
    hold(box, "bench", "bench")
    assert len(gpus(box, "bench")) == 1
    other = hold(box, "cpu", "ubuntu-latest")
    other.wait_for_output("has this machine to itself")
    box.mark("cpu go")
    box.mark("bench go")
    other.finish()


TAKER = """
import os, sys
from stoker.config.labels import GpuRequirements
from stoker.gpu.leasing.leases import Lease
from stoker.gpu.leasing.states import LeaseHolder
from stoker.gpu.leasing.placement import GpuRequest
os.setgid(int(sys.argv[1])); os.setuid(int(sys.argv[1])); os.umask(0o077)
lease = Lease(GpuRequest(GpuRequirements(5)), LeaseHolder("job", sys.argv[1], os.getpid(), ""), lambda token: True)
for _ in sys.stdin:
    wait = lease.poll()
    print(wait.detail if wait else "taken", flush=True)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be two users")
def test_leases_hold_between_users():
    def attempt(process):
        print(file=process.stdin, flush=True)
        return process.stdout.readline()

    with tempfile.TemporaryDirectory() as top:
        amd_host(Path(top), 8)
        (Path(top) / "run/lock").mkdir(parents=True)
        subprocess.run(["chmod", "-R", "a+rwX", top], check=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = os.environ | {"STOKER_SYSROOT": top}
        first, second = (subprocess.Popen([sys.executable, "-c", TAKER, uid], env=env, **pipes) for uid in ("61", "62"))
        with first, second:
            assert attempt(first) == "taken\n"
            assert "leased by 'job' (61" in attempt(second)
            first.kill()
            first.wait()
            assert attempt(second) == "taken\n"


def test_no_lock_is_ever_seen_with_the_mode_that_a_strict_umask_gave_it(tmp_path):
    """Another user would be refused in that moment, and for good if the creator were killed in it."""
    program = """
import os, sys
from pathlib import Path
from stoker.gpu.locks import LockFile, shared_folder

folder = Path(sys.argv[1], "lock", "stoker")
modes = {folder.parent: 0o755, folder: 0o1777, folder / "table": 0o666}

def look(*_):
    assert all(path.stat().st_mode & 0o7777 == mode for path, mode in modes.items() if path.exists())

os.umask(0o077)
sys.addaudithook(look)
LockFile(shared_folder(folder) / "table")
look()
assert os.listdir(folder) == ["table"] and os.listdir(folder.parent) == ["stoker"]
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
