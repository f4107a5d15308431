"""What is particular to Slurm, on a real cluster of two nodes."""

import os
import re
import shutil
import signal
import socket
from itertools import pairwise

import pytest
from support import hosts, slurm
from support.box import until
from support.pools import numbers

from stoker.config.pools import SlurmPoolConfig
from stoker.config.runners import resolve
from stoker.config.settings import RunnerConfig, Settings
from stoker.pools.slurm import commands
from stoker.pools.slurm.batch_script import explain_end
from stoker.pools.slurm.commands import SlurmNode
from stoker.pools.slurm.sbatch_flags import resources
from stoker.remote_install import bootstrap

QUEUED = 500 if os.environ.get("STOKER_TESTS_FULL") else 24
HOLD = "- run: mark on $SLURMD_NODENAME; await go"


@pytest.fixture
def pool(slurm_pool):
    slurm_pool.configure()
    return slurm_pool


def record_calls(box):
    """Return a function that lists the time and the command of each call to Slurm."""
    for name in slurm.COMMANDS:
        box.command(name, f'echo $(date +%s.%N) {name} "$@" >> {box.top}/calls; exec {shutil.which(name)} "$@"')
    return lambda: [(float(at), call) for at, call in re.findall(r"(\S+) (.*)", (box.top / "calls").read_text())]


def occupy(cluster):
    return cluster("sbatch", "--parsable", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 600")


def jobs_of(result, key="jobs"):
    return result.json["runs"][0][key]


@pytest.mark.parametrize(
    ("label", "entry", "flags"),
    [
        ("linux-gfx120X-gpu-rocm", {}, "--constraint=gfx1201 --gres=gpu:1 --exclusive"),
        ("linux-mi300x-2gpu", {}, "--gres=gpu:mi300x:2"),
        ("h100-4", {}, "--constraint=H100 --gres=gpu:nvidia_h100_80gb_hbm3:4"),
        ("amd-1gpu", {}, "--constraint=gfx1201|rocm --gres=gpu:mi300x:1"),
        ("bigmem", {"gpus": 0}, "--constraint=bigmem"),
        ("builder", {}, ""),
        ("any", {"gpus": 8, "sbatch": ("--gpus=8", "-C", "x")}, "--gpus=8 -C x"),
    ],
)
def test_what_a_label_asks_for(label, entry, flags):
    nodes = [SlurmNode("a", ("mi300x", "nvidia_h100_80gb_hbm3"), ("gfx1201", "rocm", "H100", "bigmem"), True, 60, "")]
    runner = resolve([label], Settings(runners={label: RunnerConfig(**entry)}))
    assert resources(runner, SlurmPoolConfig(), nodes) == ["--nodes=1", *flags.split()]


def test_each_leg_lands_on_its_node_with_one_visibility_variable(pool, cluster):
    """The matrix is shaped like that of llama.cpp's HRX workflow. Stoker finds halo's GPUs, and none on navi."""
    box, calls = pool.box, record_calls(pool.box)
    shutil.rmtree(cluster.root("navi") / "sys")
    for gpu in (1, 2):
        path = cluster.root("halo") / hosts.NODES / f"{gpu}/properties"
        path.write_text(path.read_text().replace("90010", "110501"))
    box.steps(
        '- run: mark ${{ matrix.target }} $SLURMD_NODENAME "$ROCR_VISIBLE_DEVICES" ${CUDA_VISIBLE_DEVICES-unset}',
        """
        runs-on: ${{ matrix.runs_on }}
        timeout-minutes: 15
        strategy:
          matrix:
            include:
              - {target: gfx1151, runs_on: linux-gfx1151-gpu-rocm}
              - {target: gfx1201, runs_on: linux-gfx120X-gpu-rocm}
        """,
    )
    result = box.run("--on", "lab")
    assert sorted(box.marks) == ["gfx1151 halo 0,1 unset", "gfx1201 navi 0,1 unset"]
    assert [job["machine"] for job in jobs_of(result)] == ["halo", "navi"]
    assert "are not checked or watched" in result.text
    first = next(call for _, call in calls() if call.startswith("sbatch"))
    assert {"--no-requeue", "--partition=ci", "--time=30", "--constraint=gfx1151", "--gres=gpu:1"} < {*first.split()}


def test_the_allocation_is_the_lease(pool, cluster):
    box = pool.box
    cluster("sbatch", "--nodelist=halo", "--gres=gpu:1", "--output=/dev/null", "--wrap=sleep 600")
    until(lambda: cluster.queue("%T") == ["RUNNING"], "another user's job")
    pool.configure('[runners.one]\ngpus = 1\npool = "lab"\nsbatch = ["--constraint=gfx1151"]')
    box.steps("- run: mark $STOKER_GPUS $ROCR_VISIBLE_DEVICES ${CUDA_VISIBLE_DEVICES-unset}", "runs-on: one")
    box.run()
    assert box.marks == ["renderD129 0 unset"]


@pytest.mark.parametrize(("spared", "patience"), [("", 4), ("slurmstepd", None)])
def test_a_job_whose_node_dies_finishes_on_another(pool, cluster, spared, patience):
    """With its step's daemon alive, Slurm has the job completing until it misses the node, which takes minutes."""
    box = pool.box
    pool.configure(patience=patience)
    box.steps(HOLD, "runs-on: gpu")
    run = box.start("run", "--json")
    box.marked("on halo")
    cluster.kill("halo", spared)
    box.marked("on navi")
    box.mark("go")
    result = run.finish()
    (lost,), (job,) = jobs_of(result, "retried"), jobs_of(result)
    assert (lost["machine"], lost["machine_fault"], job["machine"]) == ("halo", True, "navi")


@pytest.mark.parametrize("how", ["pre-empted", "went down with its node", "cancelled in Slurm"])
def test_a_job_that_slurm_ends_is_attributed_to_the_machine(pool, cluster, how):
    box = pool.box
    box.steps(HOLD, "runs-on: gpu\nenvironment: production")
    run = box.start("run", "--json")
    box.marked("on halo")
    if how == "pre-empted":
        cluster("sbatch", "--partition=urgent", "--nodelist=halo", "--exclusive", "--output=/dev/null", "--wrap=true")
    elif how == "cancelled in Slurm":
        cluster("scancel", *cluster.queue())
    else:
        cluster("scontrol", "update", "NodeName=halo", "State=DOWN", "Reason=test")
    (job,) = jobs_of(run.finish(3))
    assert job["machine_fault"] and how in job["reason"]


def test_waiting_jobs_say_why_hold_no_secret_and_a_cancel_leaves_the_queue_empty(pool, cluster):
    box = pool.box
    box.env["PRIVATE"] = "of-the-caller"
    job = "runs-on: gpu\nenv: {KEY: '${{ secrets.KEY }}'}\nstrategy: {matrix: {n: [1, 2, 3, 4, 5, 6, 7]}}"
    box.steps(HOLD, job)
    run = box.start("run", "--json", "--secret", "KEY=hush-hush")
    until(lambda: len(box.marks) >= 3 and re.search(r"Slurm to start job \d+: (Resources|Priority)", run.text()))
    stored = b"".join(path.read_bytes() for path in cluster.folder.glob("state/hash.*/job.*/*"))
    assert b"STOKER_DIAL" in stored and b"hush-hush" not in stored and b"of-the-caller" not in stored

    script = cluster("scontrol", "write", "batch_script", min(cluster.queue(), key=int), "-")
    host, port, fingerprint, _, key, token = re.search(r"STOKER_DIAL='(.*?)'", script)[1].split()
    for greeting in (f"{key} mine {token} halo 1", f"{key} {token}", "", "\0" * 100_000):
        with bootstrap.pinned_tls().wrap_socket(socket.create_connection((host, port))) as connection:
            assert bootstrap.fingerprint(connection.getpeercert(True)) == fingerprint
            connection.sendall(f"{greeting}\n".encode())
            assert connection.recv(100) == b"no\n"
    run.process.send_signal(signal.SIGINT)
    assert set(run.finish(130).jobs.values()) == {"cancelled"}
    assert cluster.remains() == []


def test_many_queued_jobs_all_finish_on_one_query_a_second(pool):
    """With STOKER_TESTS_FULL=1 there are 500."""
    box, calls = pool.box, record_calls(pool.box)
    matrix = f"strategy: {{matrix: {{n: {list(range(QUEUED // 2))}}}}}\n  steps: [run: 'true']"
    box.jobs(f"a:\n  {matrix}\nb:\n  {matrix}")
    run = box.start("run", "--json")
    run.process.wait(QUEUED * 4)
    assert list(run.finish().jobs.values()) == ["success"] * QUEUED
    asked = [at for at, call in calls() if not call.startswith(("sbatch", "scancel"))]
    print(f"{QUEUED} jobs, {len(asked)} queries in {asked[-1] - asked[0]:.0f} s")
    assert min(later - earlier for earlier, later in pairwise(asked)) >= 1


@pytest.mark.parametrize("drain", [False, True])
def test_a_node_with_a_quarantined_gpu_gets_no_more_jobs(pool, cluster, drain):
    box = pool.box
    pool.table += f"drain = {str(drain).lower()}\n"
    pool.configure("[health]\ncommand = '[ $SLURMD_NODENAME != halo ]'")
    box.steps("- run: mark on $SLURMD_NODENAME", "runs-on: gpu")
    assert ("is drained" if drain else "Jobs avoid the node halo") in box.run().text
    assert jobs_of(box.run(), "retried") == []
    assert box.marks == ["on navi"] * 2
    assert cluster("sinfo", "--noheader", "--nodes=halo", "--partition=ci", "--format=%E").startswith("Stoker") == drain


def test_queued_jobs_outlive_a_restart_and_those_of_a_dead_engine_cancel_themselves(pool, cluster):
    box = pool.box
    box.steps("- run: seq -f 'line %.0f' 100; mark ran", "runs-on: gpu\nstrategy: {matrix: {n: [1, 2]}}")
    other = occupy(cluster)
    with pool.server() as server:
        (run,) = server.push()
        until(lambda: all("to start job" in job["reason"] for job in server.run(run)["jobs"]), "both to be submitted")
        server.kill()
        cluster("scancel", other)
        server.start()
        done = server.wait(run)
        assert (done["conclusion"], done["retried"], box.marks) == ("success", [], ["ran"] * 2)
        assert numbers(server.stoker("logs", run).out) == list(range(1, 101)) * 2

    pool.configure(patience=1)
    box.steps("- run: mark never", "runs-on: gpu\nstrategy: {matrix: {a: [1, 2, 3, 4, 5], b: [1, 2, 3, 4]}}")
    other = occupy(cluster)
    started = box.start("run")
    until(lambda: len(cluster.queue()) == 21, "all to be submitted")
    started.process.kill()
    (name,) = set(cluster.queue("%j")) - {"wrap"}
    cluster("scancel", other)
    pool.becomes_clean()
    assert len(cluster("squeue", "--noheader", "--states=CANCELLED", f"--name={name}").splitlines()) >= 12


@pytest.mark.parametrize(
    ("printed", "words"),
    [
        ("32512", "found no Python"),
        ("127:0", "found no Python"),
        ("9", "killed by signal 9"),
        ("0:9", "killed by signal 9"),
        ("5:0", "exited with status 5"),
    ],
)
def test_exit_codes_as_slurm_prints_them_before_and_since_23_02(box, monkeypatch, printed, words):
    box.command("squeue", f"echo '7|FAILED|halo|{printed}|NonZeroExitCode|key'")
    monkeypatch.setenv("PATH", box.env["PATH"])
    (job,) = commands.list_jobs()
    assert words in explain_end(job).describe()


def test_a_sweep_tries_each_fitting_node(pool):
    box = pool.box
    box.steps("- {name: Test, run: '[ $SLURMD_NODENAME != navi ]'}", "runs-on: gpu")
    found = box.stoker("sweep", "w.yml", "--job", "a", "--step", "Test", "--repeat", "20", "--json", status=1).json
    assert [place["machine"] for place in found["bad"]] == ["navi"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"ci"', '"none"', "invalid partition"),
        ("poll", 'sbatch = ["--gres=gpu:9"]\npoll', "asks for: --partition=ci --gres=gpu:9"),
        ("poll", 'python = "/bin/false"\npoll', "found no Python 3.11"),
        ("poll", 'folder = "/proc/none"\npoll', "check the pool's 'folder'"),
        (f'"{slurm.ADDRESS}"', '"198.51.100.1"\npatience = 1', "could not reach this machine at 198.51.100.1:"),
    ],
)
def test_a_wrong_set_up_is_named(pool, old, new, words):
    pool.table = pool.table.replace(old, new)
    pool.configure()
    pool.box.steps("- run: mark never", "runs-on: gpu")
    assert words in jobs_of(pool.box.run(status=3))[0]["reason"]
