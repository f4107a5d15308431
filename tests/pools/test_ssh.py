"""SSH pools, against real sshds on loopback. Their GPUs are stand-ins."""

import signal
import subprocess
import sys
from itertools import accumulate

import pytest
from support import hosts
from support.box import until
from support.engines import SMALL, container
from support.packing import add_memory
from support.runner_fleet import only_in_full
from support.sshd import keygen

WHERE = "mark $GITHUB_JOB on $RUNNER_NAME $STOKER_GPUS"


def test_a_host_with_only_python_gets_stoker_once_and_a_job_gets_nothing_of_the_login(lab):
    host, box = lab.add("a", versions=None), lab.box
    (host.home / ".bashrc").write_text("printf 'a banner, with no end of line'; echo noise >&2")
    box.env["OF_THE_LAPTOP"] = "private"
    box.steps(
        '- run: mark "[$OF_THE_LAPTOP$SSH_AUTH_SOCK$SSH_CONNECTION]" $GIVEN $RUNNER_NAME',
        "strategy: {matrix: {n: [1, 2, 3]}}",
    )
    lab.run("--env", "GIVEN=given")
    (installed,) = (host.store / "versions").iterdir()
    before = (installed / "__main__.py").stat()
    lab.run()
    assert box.marks == ["[] given a"] * 3 + ["[] a"] * 3
    assert (installed / "__main__.py").stat().st_ino == before.st_ino
    assert host.logins == 2
    until(lambda: not host.processes(), "the host to be left alone")


def test_jobs_go_where_they_fit_and_a_host_that_is_down_is_named(lab):
    box = lab.box
    lab.add("small", gpus=1)
    lab.add("large", gpus=4)
    lab.add("plain")
    lab.add("down").stop()
    # The large job is first, since a small one would take the large host if the small one were slow to answer.
    box.jobs(f"""
        four:
          runs-on: mi210-4
          steps: [{{run: "{WHERE}; await all"}}]
        one:
          runs-on: mi210-1
          steps: [{{run: "{WHERE}; await all"}}]
        next:
          runs-on: mi210-1
          steps: [{{run: "{WHERE}"}}]
        none:
          runs-on: h100
          steps: [{{run: "{WHERE}"}}]
    """)
    run = lab.start()
    until(lambda: len(box.marks) == 2)
    assert sorted(box.marks) == [
        "four on large renderD128,renderD129,renderD130,renderD131",
        "one on small renderD128",
    ]
    run.wait_for_output("[next] Waiting for")
    box.mark("all")
    result = run.finish(3)
    assert result.jobs == {"one": "success", "four": "success", "next": "success", "none": "failure"}
    assert "The host down is left out: connect to host" in result.text
    assert "'h100' asks for all NVIDIA H100 GPUs, and no host of the pool 'lab' can take it" in result.text
    assert "plain: it has no GPU" in result.text


def test_a_hosts_own_leases_decide_and_a_waiting_job_takes_the_host_that_comes_free(lab):
    box, holders = lab.box, {}
    for name in "ab":
        env = box.env | {"STOKER_SYSROOT": str(lab.add(name, gpus=1).host)}
        holders[name] = box.start(
            "exec", "--gpus", 1, "--", "sh", "-c", f"mark {name} held; await {name} free", env=env
        )
        box.marked(f"{name} held")
    box.steps(f"- run: {WHERE}", "runs-on: gpu-1")
    run = lab.start()
    run.wait_for_output("; b runs ")
    box.mark("b free")
    run.finish()
    assert box.marks[-2:] == ["b free", "a on b renderD128"]

    box.write("stoker.toml", '[pools.lab]\nkind = "ssh"\nhosts = ["a"]')
    run = lab.start()
    run.wait_for_output("renderD128 leased by")
    box.mark("a free")
    run.finish()
    assert box.marks[-2:] == ["a free", "a on a renderD128"]


def test_setup_python_works_on_a_host_without_uv(lab):
    lab.add("a", env={"UV_OFFLINE": "1"})
    version = "{}.{}".format(*sys.version_info)
    lab.box.steps(f"""
        - {{uses: actions/setup-python@v5, with: {{python-version: '{version}'}}}}
        - run: mark $(python -c 'import sys, pip; print("%s.%s" % sys.version_info[:2])')
    """)
    lab.run()
    assert lab.box.marks == [version]


@pytest.mark.parametrize("slots", [1, 2])
def test_jobs_without_gpus_fill_their_slots_and_keep_to_them(lab, slots):
    box = lab.box
    lab.add("a")
    box.steps("- run: mark in; await go; mark out", "strategy: {matrix: {n: [1, 2, 3]}}")
    run = lab.start("--jobs", slots)
    run.wait_for_output("Waiting for a slot for jobs without GPUs")
    until(lambda: len(box.marks) >= slots, "the slots to fill")
    box.mark("go")
    run.finish()
    assert box.marks[: slots + 1] == ["in"] * slots + ["go"]
    changes = [{"in": 1, "out": -1}[mark] for mark in box.marks if mark != "go"]
    assert (len(changes), max(accumulate(changes))) == (6, slots)


def test_each_host_that_cannot_be_used_says_why(lab):
    box = lab.box
    names = ("down", "stranger", "changed", "locked", "ancient")
    down, stranger, changed, locked, ancient = map(lab.add, names)
    down.stop()
    (stranger.top / "known_hosts").write_text("")
    (changed.top / "known_hosts").write_text(f"[127.0.0.1]:{changed.port} {keygen(box.top / 'other')}\n")
    (locked.top / "authorized").write_text("")
    (ancient.bin / "python3").unlink()
    (ancient.bin / "python3").write_text("#!/bin/sh\nexit 1\n")
    (ancient.bin / "python3").chmod(0o755)
    lab.configure('python = "python3"')
    box.steps("- run: mark ran")
    text = lab.run(status=3).json["runs"][0]["jobs"][0]["reason"]
    assert "down: connect to host 127.0.0.1" in text
    assert "stranger: its host key is not known; run 'ssh stranger' once" in text
    assert "changed: its host key is not the known one" in text
    assert "locked: it refused the login" in text
    assert "ancient: 'python3' is not Python 3.11 or later there" in text
    assert (box.marks, (stranger.top / "known_hosts").read_text()) == ([], "")


def test_a_job_leaves_a_host_that_fails_its_check_and_the_host_can_be_repaired_from_here(lab):
    box = lab.box
    lab.add("bad", gpus=1, env={"BROKEN": "1"})
    lab.add("good", gpus=2)
    lab.configure("""[health]\ncommand = '[ -z "$BROKEN" ]'""")
    box.steps(f"- run: {WHERE}", "runs-on: gpu-1")
    assert len(lab.run().json["runs"][0]["retried"]) == 1
    assert box.marks == ["a on good renderD128"]
    assert box.stoker("host", "bad", "gpus", "--json").json["gpus"][0]["state"] == "quarantined"
    assert "renderD128 is released" in box.stoker("host", "bad", "quarantine", "release", "renderD128").out
    assert "has no GPU 'it's'" in box.stoker("host", "bad", "quarantine", "add", "it's", status=2).err
    assert "did you mean 'good'" in box.stoker("host", "god", "gpus", status=2).err


def test_a_gpu_that_breaks_under_a_job_sends_it_to_another_host(lab):
    box, first = lab.box, lab.add("first", gpus=1)
    lab.add("second", gpus=2)
    lab.configure("[health]\nsample_interval = 0.05")
    box.steps(f"- run: {WHERE}; [ $RUNNER_NAME = second ] || await never", "runs-on: gpu-1")
    run = lab.start()
    box.marked("a on first renderD128")
    hosts.vanish(first.host, 0)
    assert run.finish().jobs == {"a": "success"}
    assert box.marks[1:] == ["a on second renderD128"]


def test_a_job_starts_over_as_soon_as_its_host_is_back_from_a_power_cut(lab):
    box, host = lab.box, lab.add("a", gpus=1)
    lab.configure("patience = 20")
    box.steps(f"- run: mark began; ! mkdir {box.top}/once || await never", "runs-on: gpu-1")
    run = lab.start()
    box.marked("began")
    host.stop()
    run.wait_for_output("Lost the connection to a")
    host.start()
    assert "its agent on a is gone" in run.finish().err
    assert (box.marks, lab.remains()) == (["began"] * 2, [])


def test_a_container_runs_on_the_host(docker_box, lab):
    docker_box.engine.inside("mkdir", "-p", "/run/sshd")
    host = lab.add("a", launcher=docker_box.engine.launcher)
    lab.configure('[containers]\npull = "never"')
    docker_box.jobs(f"""
        inside:
          {container(docker_box).strip()}
          steps: [{{run: mark $(readlink /bin/sh)}}]
        beside:
          needs: inside
          steps: [{{run: docker run --detach {SMALL} sleep 300}}]
    """)
    assert "Removed 1 container" in lab.run().err
    assert (docker_box.marks[0].endswith("busybox"), docker_box.engine.containers(), host.logins) == (True, [], 1)


def test_a_served_job_waits_for_a_host_to_come_back(ssh_pool, lab):
    lab.hosts["a"].stop()
    lab.box.steps("- run: mark ran")
    with ssh_pool.server(patience=16) as server:
        (run,) = server.push()
        until(lambda: "an unreachable machine to come back: a: connect to host" in str(server.run(run)))
        lab.hosts["a"].start()
        assert server.wait(run)["conclusion"] == "success"


def test_a_second_interrupt_does_not_wait_for_a_host_that_has_hung(lab):
    host, box = lab.add("a"), lab.box
    lab.configure("patience = 12")
    box.steps("- run: mark began; await never")
    run = lab.start()
    box.marked("began")
    subprocess.run(["kill", "-STOP", *map(str, host.named("stoker-agent"))], check=True)
    run.process.send_signal(signal.SIGINT)
    run.wait_for_output("Cancelling")
    run.process.send_signal(signal.SIGINT)
    run.process.wait(10)
    run.finish(130)


@pytest.mark.parametrize("hosts", ["", "hosts = []", 'hosts = ["-oProxyCommand=x"]', 'hosts = ["a b"]'])
def test_bad_hosts_are_refused(box, hosts):
    box.write("stoker.toml", f'[pools.lab]\nkind = "ssh"\n{hosts}')
    box.steps("- run: mark ran")
    assert "'hosts'" in box.stoker("plan", status=2).err


def test_this_side_loads_nothing_that_only_linux_has():
    program = (
        "import sys, stoker.cli.workflows.run, stoker.cli.gpus.host, stoker.pools.ssh.backend; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"stoker.gpu.probe", "stoker.processes.reaping"}.isdisjoint(loaded)


def test_a_home_made_beforehand_on_a_host_is_closed_to_its_other_users(lab):
    host = lab.add("a", versions=None)
    host.store.mkdir(parents=True, exist_ok=True)
    host.store.chmod(0o755)
    lab.box.steps("- run: 'true'")
    lab.run()
    assert host.store.stat().st_mode & 0o777 == 0o700


@only_in_full
def test_a_host_serves_jobs_in_order_and_backfills_by_their_history(lab):
    box = lab.box
    lab.add("a", gpus=2)
    matrix = "{include: [{n: 0, size: 1}, {n: 1, size: 2}, {n: 2, size: 2}, {n: 3, size: 2}, {n: 4, size: 1}]}"
    box.steps(
        "- run: mark ${{ matrix.n }}; await go", "runs-on: gpu-${{ matrix.size }}\nstrategy:\n  matrix: " + matrix
    )
    box.mark("go")
    lab.run()
    assert box.marks == ["go", "0", "1", "2", "3", "4"]
    box.clear_marks()
    box.backdate_jobs()
    run = lab.start()
    box.marked("4")
    run.wait_for_output("expected to start in about 1 h 2 min")
    box.mark("go")
    run.finish()
    assert box.marks[-3:] == ["1", "2", "3"]


def test_small_jobs_share_the_gpu_of_one_host_and_leave_the_other_free(lab):
    box = lab.box
    for name in "ab":
        add_memory(box, lab.add(name, gpus=1).host, 0)
    lab.configure("[runners.small]\ngpus = 1\npack = true\n")
    box.steps("- run: meet ${{ matrix.n }}", "runs-on: small\nstrategy: {matrix: {n: [1, 2, 3]}}")
    box.command("meet", "sleep 0.2")
    lab.run()
    box.command("meet", "mark $1; mark on $RUNNER_NAME; await 1; await 2; await 3")
    (run,) = lab.run().json["runs"]
    assert [job["shared_gpus"] for job in run["jobs"]] == [True] * 3
    assert len({mark for mark in box.marks if mark.startswith("on")}) == 1
