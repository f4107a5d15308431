"""One fleet: several pools behind a label, machines that are taken out of service, and what an operator sees."""

import re

import pytest
from support.box import until
from support.hosts import amd_host
from support.server import Server

WHERE = "mark ${{ matrix.n }} on $RUNNER_NAME"


def machines(server):
    return {machine["name"]: machine for machine in server.stoker("fleet", "--json").json["machines"]}


def states_everywhere(server):
    """Return each machine's state, once the command, the API, the page and the metrics all give the same."""
    listed = machines(server)
    states = {name: machine["state"] for name, machine in listed.items()}
    api = {machine["name"]: machine["state"] for machine in server.http.get("/api/v1/fleet").json()["machines"]}
    page = dict(re.findall(r'(?s)id="machine-([^"]+)".*?tag state (\w+)', server.http.get("/fleet").text))
    metrics = dict(
        re.findall(r'stoker_machine_state\{machine="(.+?)".*state="(\w+)"\} 1', server.http.get("/metrics").text)
    )
    return states if states == api == page == metrics else None


def reasons(server, run):
    return [job["reason"] for job in server.run(run)["jobs"] if job["status"] == "queued"]


def test_one_host_is_drained_in_mid_queue_and_another_is_cut_off_and_no_job_fails(lab, receiver):
    box = lab.box
    amd_host(box.host, 1)
    lab.add("a", gpus=1)
    cut_off = lab.add("b", gpus=1)
    box.steps(f"- run: {WHERE}; await go", "runs-on: gpu\nstrategy: {matrix: {n: [1, 2, 3, 4, 5, 6]}}")
    tables = f'[runners.gpu]\ngpus = 1\npool = ["local", "lab"]\n{lab.table}patience = 4\n'
    server = Server(box, '[[alerts]]\nurl_env = "HOOK"', runners=tables)
    server.env["HOOK"] = receiver.url
    with server:
        here = next(iter(machines(server)))
        until(lambda: states_everywhere(server) == dict.fromkeys([here, "a", "b"], "ready"))
        (run,) = server.push()
        until(lambda: len(box.marks) == 3, "each machine to have a job")
        assert sorted(box.marks) == [f"1 on {here}", "2 on a", "3 on b"]
        queue = server.stoker("fleet", "--json").json["queue"]
        assert [(job["name"], job["repository"]) for job in queue] == [(f"a ({n})", "acme/kernels") for n in (4, 5, 6)]
        assert machines(server)["a"]["gpus"][0]["holder"]["repository"] == "acme/kernels"

        server.stoker("fleet", "drain", "a", "--reason", "new driver")
        cut_off.freeze()
        until(lambda: states_everywhere(server) == {here: "ready", "a": "draining", "b": "unreachable"})
        until(lambda: receiver.alerts, "an alert")
        box.mark("go")
        finished = server.wait(run)
        assert {job["conclusion"] for job in finished["jobs"]} == {"success"}
        assert sorted(box.marks[4:]) == [f"{n} on {here}" for n in (3, 4, 5, 6)]
        until(lambda: states_everywhere(server) == {here: "ready", "a": "drained", "b": "unreachable"})
        assert re.search(r"a +lab +drained +new driver", server.stoker("fleet").out)
    (alert,) = receiver.alerts
    assert (alert["event"], alert["machine"], alert["url"]) == ("unreachable", "b", f"{server.url}/fleet#machine-b")


def test_a_served_job_waits_for_a_drain_and_for_a_quarantine_and_says_why(box):
    amd_host(box.host, 1)
    box.steps("- run: mark ran; await end", "runs-on: gpu-1")
    with Server(box) as server:
        token = server.token()
        assert server.http.post("/api/v1/fleet/drain", json={"machine": "local"}, headers=token).status_code == 200
        server.stoker("fleet", "quarantine", "local", "renderD128", "--reason", "its fan rattles")
        (run,) = server.push()
        until(lambda: "its fan rattles" in str(reasons(server, run)))
        server.stoker("fleet", "release", "local")
        until(lambda: "a drained machine to be resumed" in str(reasons(server, run)))
        assert box.marks == []
        server.stoker("fleet", "resume", "local")
        box.marked("ran")

        waiting_command = box.start("exec", "--gpus", 1, "--name", "notebook", "--", "true")
        until(lambda: [job["name"] for job in server.stoker("fleet", "--json").json["queue"]] == ["notebook"])
        server.stoker("fleet", "quarantine", "local")
        waiting_command.finish(3)
        (machine,) = machines(server).values()
        assert (machine["gpus"][0]["state"], machine["gpus"][0]["leased"]) == ("quarantined", True)
        assert machine["reason"] == "all of its GPUs are quarantined"
        assert server.metric("stoker_machine_gpus", machine=machine["name"], pool="local", state="quarantined") == 1
        box.mark("end")
        assert server.wait(run)["conclusion"] == "success"

        (run,) = server.push()  # the service does not know of this quarantine until it has tried
        until(lambda: "a quarantined GPU to be released" in str(reasons(server, run)))
        box.stoker("quarantine", "release", "--all")
        finished = server.wait(run)
        assert (finished["conclusion"], finished["retried"]) == ("success", [])


def test_the_wait_for_a_machine_has_a_limit_and_a_command_does_not_wait_at_all(box):
    box.steps("- run: mark ran")
    assert "has no machine 'locl'" in box.stoker("fleet", "drain", "locl", status=2).err
    assert (
        box.stoker("fleet", "drain", "local", "--reason", "<repairs>", "--json").json["machines"][0]["state"]
        == "drained"
    )
    assert "it is drained (<repairs>)" in box.run(status=3).text
    with Server(box, server="machine_wait_hours = 0.0002") as server:
        (job,) = server.wait(*server.push())["jobs"]
        assert job["machine_fault"] and re.match("it waited .* for a machine, .* it is drained", job["reason"])
        assert "&lt;repairs&gt;" in server.http.get("/fleet").text
    assert box.marks == []


@pytest.mark.parametrize("pools", ['["local", "lab"]', '["lab", "local"]'])
def test_a_label_takes_the_first_of_its_pools_that_fits(lab, pools):
    box = lab.box
    amd_host(box.host, 1)
    lab.add("a", gpus=2)
    lab.configure(f'[runners."*"]\npool = {pools}')
    box.jobs("""
        small:
          runs-on: mi210-1
          steps: [{run: mark small $RUNNER_NAME}]
        large:
          runs-on: mi210-2
          needs: small
          steps: [{run: mark large $RUNNER_NAME}]
        none:
          runs-on: h100
          steps: [{run: mark none}]
    """)
    text = box.run(status=3).text
    assert (box.marks[0] == "small a", box.marks[1:]) == (pools.startswith('["lab'), ["large a"])
    assert "no host of the pool 'lab' can take it" in text and "no host of the pool 'local' can take it" in text


def test_a_gpu_of_a_host_is_quarantined_from_here_with_no_service(lab):
    box = lab.box
    lab.add("a", gpus=2)
    lab.add("down").stop()
    shown = box.stoker("fleet", "quarantine", "a", "renderD129", "--reason", "-x", "--json").json["machines"]
    assert [(machine["state"], [gpu["state"] for gpu in machine["gpus"]]) for machine in shown[1:]] == [
        ("ready", ["free", "quarantined"]),
        ("unreachable", []),
    ]
    assert "down: connect to host" in box.stoker("fleet", "release", "down", status=3).err
    assert "a: this machine has no GPU 'renderD7'" in box.stoker("fleet", "release", "a", "renderD7", status=2).err


def test_slurm_nodes_are_listed_drained_and_released(slurm_pool, cluster):
    box = slurm_pool.box
    slurm_pool.configure(f"[health]\ncommand = '[ $SLURMD_NODENAME != halo -o -e {box.top}/mended ]'")
    box.steps("- run: mark on $RUNNER_NAME", "runs-on: gpu")
    with slurm_pool.server() as server:
        box.stoker("fleet", "drain", "navi")
        assert "fits only on nodes that are drained or quarantined (halo, navi)" in box.run(status=3).text
        (run,) = server.push()
        until(lambda: "a machine to be back in service" in str(reasons(server, run)))
        nodes = machines(server)
        assert (nodes["navi"]["state"], {gpu["state"] for gpu in nodes["halo"]["gpus"]}) == ("drained", {"quarantined"})
        (box.top / "mended").touch()
        server.stoker("fleet", "release", "halo")
        assert server.wait(run)["conclusion"] == "success"
    assert box.marks == ["on halo"]


def test_a_machine_is_rented_only_for_what_this_one_cannot_start(vast_pool, vast):
    box = vast_pool.box
    amd_host(box.host, 1)
    box.write("stoker.toml", f'[runners.gpu]\ngpus = 1\npool = ["local", "lab"]\n{vast.table}max_rentals = 1')
    box.steps(f"- run: {WHERE}; await go", "runs-on: gpu\nstrategy: {matrix: {n: [1, 2, 3]}}")
    run = box.start("run", "--json")
    until(lambda: len(box.marks) == 2, "two jobs to start")
    here, rented = box.stoker("fleet", "--json").json["machines"]
    assert sorted(box.marks) == [f"1 on {here['name']}", f"2 on {rented['name']}"]
    assert (rented["pool"], rented["gpus"][0]["holder"]["job"], len(vast.live)) == ("lab", "a (2)", 1)
    box.mark("go")
    assert set(run.finish().jobs.values()) == {"success"}
