"""A job's rendezvous port, its CPUs and its memory."""

import json
import os
import resource
import signal
import socket
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.box import IN_SANDBOX, until
from support.users import as_user

from stoker.config.pools import SlurmPoolConfig
from stoker.config.runners import resolve
from stoker.config.settings import RunnerConfig, Settings
from stoker.gpu.model import Gpu
from stoker.pools.slurm import sbatch_flags
from stoker.pools.slurm.commands import SlurmNode
from stoker.processes import reaping
from stoker.supervisor.limits.cpu_choice import Cpu, choose_cpus
from stoker.supervisor.limits.cpu_lease import CpuLease, format_cpu_list
from stoker.supervisor.limits.memory_limit import CgroupLimit, Kills
from stoker.supervisor.rendezvous_port import RendezvousPort
from stoker.worker.process import PIPE_GRACE
from stoker.worker.steps import kernel_kills
from stoker.worker.steps.out_of_memory import OutOfMemoryWatch

CPUS = sorted(os.sched_getaffinity(0))
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
SERVER = [Cpu(number, number % 8, number % 8 // 4) for number in range(16)]
"""Two nodes of four cores. CPUs n and n + 8 are the threads of one core."""
HOG = f"{sys.executable} -IS -c 'import time; held = [b\"x\" * (1 << 20) for _ in range(400)]; time.sleep(60)'"
OWN_CGROUP = reaping.find_cgroup("memory")
needs_memory_cgroup = pytest.mark.skipif(
    not OWN_CGROUP or not os.access(OWN_CGROUP / "memory.limit_in_bytes", os.W_OK),
    reason="needs a memory cgroup of version 1 to write to",
)


@pytest.fixture
def small_machine(box):
    """Run Stoker in a cgroup with 300 MiB, which can run out with no harm to the real machine."""
    cgroup = reaping.make_cgroup(f"test-{os.getpid()}", "memory")
    CgroupLimit(300 << 20, cgroup)
    box.launcher = ["sh", "-c", f'echo 0 > {cgroup}/cgroup.procs && exec "$@"', "sh"]
    yield cgroup
    box.close()
    until(lambda: reaping.remove_cgroup(cgroup) or not cgroup.exists(), "the cgroup to be empty")


def job_cgroups(parent):
    return [path.name.removeprefix("stoker-") for path in parent.glob("stoker-*")]


def give_to_user(box):
    if os.geteuid() == 0:
        as_user(box)


def limit(box, **keys):
    box.write("stoker.toml", "[runners.ubuntu-latest]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items()))


def jobs_of(result):
    return {job["name"]: job for job in result.json["runs"][0]["jobs"]}


@needs_memory_cgroup
def test_an_item_that_the_kernel_kills_while_it_shares_is_repeated_alone(box, small_machine):
    box.env["STOKER_GPUS"] = ""
    script = f"case {{}} in big) mkdir tried || exit 0; exec {HOG} ;; esac"
    items = box.stoker("parallel", "--json", "--per-gpu", 2, "sh", "-c", script, ":::", "big", "small").json["items"]
    assert [item["tries"] for item in items] == [2, 1]


def test_a_port_is_neither_another_jobs_nor_in_use():
    token = os.urandom(16).hex()
    with closing(RendezvousPort(token)) as first, closing(RendezvousPort(token)) as second:
        assert first.variables["MASTER_PORT"] != second.variables["MASTER_PORT"]
        with socket.create_server(("127.0.0.1", int(first.variables["MASTER_PORT"]))):
            first.close()
            with closing(RendezvousPort(token)) as third:
                assert third.variables not in ({}, first.variables, second.variables)


@needs_two_cpus
def test_jobs_at_once_have_their_own_ports_and_cpus(box):
    limit(box, cpus=1)
    box.env |= {"OMP_NUM_THREADS": "7", "MASTER_PORT": "29500"}
    box.steps(
        """
        - run: |
            mark $(nproc) $(grep Cpus_allowed_list /proc/self/status | cut -f2) $MASTER_PORT $PET_MASTER_PORT
            mark up${{ matrix.n }}; await up1; await up2
        - run: test $MASTER_PORT = 1234
          env: {MASTER_PORT: 1234}
        """,
        job="strategy: {matrix: {n: [1, 2]}}",
    )
    box.run()
    counts, cpus, ports, torchrun_ports = zip(*(line.split() for line in box.marks if " " in line), strict=True)
    assert counts == ("1", "1") and len(set(cpus)) == 2
    assert len(set(ports)) == 2 and ports == torchrun_ports
    assert not [path for path in box.host.glob("run/lock/stoker/*") if path.suffix in (".cpus", ".job")]


@pytest.mark.parametrize(
    ("count", "taken", "gpu_nodes", "chosen"),
    [
        (4, [], [1], "4-5,12-13"),
        (3, [], [1], "4-5,12"),
        (2, [4], [1], "5,13"),
        (4, [], [0, 1], "0,4,8,12"),
        (8, [], [0, 1, 1, 1], "0,4-6,8,12-14"),
        (4, [4, 5, 6, 12, 13, 14], [1], "0,7-8,15"),
        (4, [0, 8], [], "4-5,12-13"),
        (4, [*range(1, 8), *range(9, 16), 4, 12], [1], "0,5,8,13"),
        (99, [], [-1], "0-15"),
    ],
)
def test_cpus_are_free_then_near_the_gpus_then_whole_cores(count, taken, gpu_nodes, chosen):
    assert format_cpu_list(choose_cpus(count, SERVER, Counter(taken), gpu_nodes)) == chosen


@needs_two_cpus
def test_the_topology_comes_from_sysfs_and_cpus_are_shared_only_when_none_is_free(box, monkeypatch):
    monkeypatch.setenv("STOKER_SYSROOT", str(box.host))
    box.write("sys/devices/system/node/node0/cpulist", format_cpu_list(CPUS[:-1]), box.host)
    box.write("sys/devices/system/node/node1/cpulist", f"{CPUS[-1]},9000-9003\n", box.host)
    gpus = [Gpu("gpu", "nvidia", "", "", "", "", numa=1)]
    near, rest, late = (CpuLease(count, gpus, name) for name, count in {"a": 1, "b": len(CPUS) - 1, "c": 1}.items())
    assert (near.cpus, rest.cpus, rest.shared, late.shared) == (CPUS[-1:], CPUS[:-1], [], CPUS[-1:])
    for lease in (near, rest, late):
        lease.release()


def test_limits_above_the_machines_are_explained(box):
    limit(box, cpus=60_000, memory_gib=900_000)
    box.steps("- run: mark $(nproc)")
    text = box.stoker("run").text
    assert box.marks == [str(len(CPUS))]
    assert "'cpus = 60000', but Stoker may use only" in text and "'memory_gib = 900000', but this machine has" in text


@pytest.mark.parametrize("user", [pytest.param("root", marks=needs_memory_cgroup), "ordinary"])
def test_a_job_over_its_memory_limit_is_named_and_others_are_not(box, user):
    limit(box, memory_gib=0.2)
    shm = f"/dev/shm/stoker-test-{os.getpid()}"
    sharing = f"""
        import mmap, os, time
        own = b"x" * (50 << 20)
        file = os.open("{shm}-mapped", os.O_RDWR | os.O_CREAT)
        os.ftruncate(file, 70 << 20)
        mapped, reserved = mmap.mmap(file, 0), mmap.mmap(-1, 1 << 30)
        for offset in range(0, len(mapped), 4096):
            mapped[offset] = 1
        os.fork(), os.fork()
        sum(mapped[::4096])
        time.sleep(0.8)
    """
    box.jobs(
        f"""
        hog:
          steps:
            - run: {HOG}
            - run: mark went on
              if: always()
        shm:
          steps: [{{run: "(head -c 250M /dev/zero; sleep 60) > {shm}-full"}}]
        killed:
          steps: [{{run: kill -9 $$}}]
        sharing:
          steps: [{{run: "{sys.executable} -IS {box.write("sharing.py", sharing, box.top)}"}}]
        """
    )
    if user == "ordinary":
        give_to_user(box)
    try:
        result = box.run(status=1)
    finally:
        for name in ("mapped", "full"):
            Path(f"{shm}-{name}").unlink(missing_ok=True)
    jobs = jobs_of(result)
    for name in ("hog", "shm"):
        assert jobs[name]["reason"].startswith("it ran out of memory (its limit is 205 MiB)"), jobs[name]
    assert "memory" not in jobs["killed"]["reason"] and jobs["sharing"]["conclusion"] == "success"
    assert box.marks == ["went on"]
    killer = "the kernel killed 1 process" if user == "root" else "Stoker killed its largest process"
    assert f"The job ran out of memory, and {killer}" in result.text


@needs_memory_cgroup
def test_a_kill_is_named_without_a_limit_but_not_to_a_neighbour_that_kills_itself(box, small_machine):
    box.jobs(
        f"""
        hog:
          steps:
            - run: await started; {HOG}
            - run: mark over
              if: always()
        killed:
          steps:
            - run: dd if=/dev/zero of=/dev/null bs=80M count=1
            - run: sleep 0.1; mark started; await over; kill -9 $$
        """
    )
    jobs = jobs_of(box.run(status=1))
    assert "exit code 137. The machine ran out of memory" in jobs["hog"]["reason"]
    assert jobs["killed"]["reason"].endswith("exit code 137.")


@needs_memory_cgroup
@pytest.mark.skipif(IN_SANDBOX or os.geteuid() != 0, reason="needs root, outside a sandbox")
def test_a_kill_under_the_sudo_of_a_throwaway_root_gives_a_warning(box, small_machine):
    box.steps(f"- run: sudo {HOG}")
    assert "The kernel killed a process for lack of memory" in box.run(status=1).text


@needs_memory_cgroup
def test_a_job_within_its_limit_is_told_that_the_machine_ran_out(box, small_machine):
    limit(box, memory_gib=1)
    box.steps(f"- run: {HOG}")
    result = box.run(status=1)
    assert jobs_of(result)["a"]["reason"].startswith("the machine ran out of memory, and step")
    assert "The job ran out" not in result.text


@pytest.mark.parametrize(
    ("delay", "has_own_cgroup", "is_named"), [(PIPE_GRACE + 1, False, True), (60, False, False), (0, True, True)]
)
def test_a_kill_is_named_if_the_step_ends_soon_after(tmp_path, monkeypatch, delay, has_own_cgroup, is_named):
    """A step's end waits for what still has its output open. Under cgroup v2, a job with GPUs has its own cgroup."""
    kernel = SimpleNamespace(now=0, kills=0, peaks={resource.RUSAGE_SELF: 40, resource.RUSAGE_CHILDREN: 0})
    monkeypatch.setattr(kernel_kills, "time", SimpleNamespace(monotonic=lambda: kernel.now))
    monkeypatch.setattr(kernel_kills, "_read_count", lambda path: kernel.kills)
    monkeypatch.setattr(resource, "getrusage", lambda who: SimpleNamespace(ru_maxrss=kernel.peaks[who]))
    monkeypatch.setattr(reaping, "is_in_jobs_cgroup", lambda controller, token: has_own_cgroup)
    watch = OutOfMemoryWatch(tmp_path, "0" * 32, on_host=False)
    kernel.now, kernel.kills, kernel.peaks[resource.RUSAGE_CHILDREN] = 1, 1, 4000
    watch.poll()
    kernel.now += delay
    kill = watch.find_kill(137)
    assert kill.is_the_jobs if is_named else kill is None


@needs_memory_cgroup
def test_all_is_released_when_the_supervisor_is_killed(box, small_machine):
    limit(box, cpus=1, memory_gib=0.2, retry_lost="false")
    box.steps("- run: mark up; await never")
    started = box.start("run")
    box.marked("up")
    (record,) = until(lambda: [path for path in box.host.glob("run/lock/stoker/*.job") if path.stat().st_size])
    assert job_cgroups(small_machine) == [record.stem]
    os.kill(json.loads(record.read_text())["pid"], signal.SIGKILL)
    assert "out of memory" not in started.finish(None).text
    until(lambda: not job_cgroups(small_machine) and not record.exists(), "the clean-up")


def test_a_cgroup_of_version_2_is_limited_and_read(tmp_path):
    for name in ("memory.max", "memory.swap.max", "memory.events"):
        (tmp_path / name).touch()
    limited = CgroupLimit(1 << 30, tmp_path)
    assert [(tmp_path / name).read_text() for name in ("memory.max", "memory.swap.max")] == [str(1 << 30), "0"]
    (tmp_path / "memory.events").write_text("max 9\noom 0\noom_kill 1\noom_group_kill 0\n")
    assert limited.take_kills() == Kills("the kernel killed 1 process", is_at_limit=False)
    (tmp_path / "memory.events").write_text("max 9\noom 3\noom_kill 3\noom_group_kill 0\n")
    assert [limited.take_kills(), limited.take_kills()] == [Kills("the kernel killed 2 processes"), None]


@pytest.mark.parametrize(
    ("own", "node_mib", "flags"),
    [
        ((), 64_000, "--cpus-per-task=8 --mem=2304M"),
        ((), 2100, "--cpus-per-task=8 --mem=2100M"),
        ((), 1, "--cpus-per-task=8"),
        (("--cpus-per-gpu=4", "--mem-per-cpu", "1G"), 64_000, "--cpus-per-gpu=4 --mem-per-cpu 1G"),
    ],
)
def test_slurm_is_asked_for_the_limits(own, node_mib, flags):
    runner = resolve(["builder"], Settings(runners={"builder": RunnerConfig(cpus=8, memory_gib=2, sbatch=own)}))
    nodes = [SlurmNode("a", (), (), True, 60, "", node_mib)]
    assert sbatch_flags.resources(runner, SlurmPoolConfig(), nodes) == ["--nodes=1", *flags.split()]
