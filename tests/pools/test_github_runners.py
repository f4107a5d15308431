"""GitHub's real runner, started by the service in each kind of pool, and with a job container on this machine."""

import json

from support.box import until
from support.engines import SMALL
from support.hosts import amd_host
from support.networks import entered
from support.real_runner import RUNNER, needs_real_runner, skip_pulls
from support.scale_sets import closed_github, workflow
from support.scale_sets_checks import places_with_credentials, scale_set, settle, stored_jobs

pytestmark = needs_real_runner


def run_through_a_crash(github, table, *stores, while_running=lambda: None):
    """Run one job in the pool `lab`, and kill the service in the middle of it. Return the job as Stoker stored it."""
    box = github.box
    with github.served(scale_set(github, runner=RUNNER, pool="lab") + table) as server:
        job = github.queue("gpu", workflow('mark "on $STOKER_GPUS"; await go', "echo the end"))
        box.marked("on renderD128")
        while_running()
        assert not places_with_credentials(github)
        server.kill()
        box.mark("go")
        github.wait(job)
        settle(github, server.start())
        assert (job.result, job.times_run, github.capacities["gpu"][0] > 0) == ("succeeded", 1, True)
        assert "renderD128" in job.log
        (stored,) = stored_jobs(server)
        assert (stored["conclusion"], stored["gpus"]) == ("success", ["renderD128"])
        assert "the end" in server.stoker("logs", str(server.runs()[0]["id"])).out
    assert not places_with_credentials(github, box.store, *stores)
    return stored


def test_over_ssh(lab):
    with closed_github(lab.box) as github:
        host = lab.add("a", gpus=2)
        assert run_through_a_crash(github, lab.table, host.store)["machine"] == "a"
    assert not lab.remains()


def test_in_slurm(slurm_pool):
    with closed_github(slurm_pool.box) as github:
        run_through_a_crash(github, slurm_pool.table)
        slurm_pool.becomes_clean()


def test_in_kubernetes(kubernetes, kubernetes_pool):
    """The pod mounts the runner's package, as an image could hold it."""
    volume = f'{{name = "runner", hostPath.path = "{RUNNER.resolve().parents[1]}"}}'
    mount = f'{{name = "runner", mountPath = "{RUNNER.parents[1]}"}}'
    table = kubernetes_pool.table.replace("volumes = [", f"volumes = [{volume}, ")
    table = table.replace("volumeMounts = [", f"volumeMounts = [{mount}, ")

    def pod_spec_has_no_credentials():
        (runner,) = github.runners.values()
        (pod,) = kubernetes.items("/api/v1/namespaces/stoker-jobs/pods")
        assert runner.config[:400] not in json.dumps(pod)

    with closed_github(kubernetes_pool.box, cluster=kubernetes) as github:
        assert run_through_a_crash(github, table, while_running=pod_spec_has_no_credentials)["machine"] == "east"
        kubernetes_pool.becomes_clean()


def test_two_jobs_with_containers_at_once(docker_box):
    """Each runner begins by removing the containers that have its label, and in a sandbox all have the same."""
    box = docker_box
    amd_host(box.host, 2)
    skip_pulls(box)
    (box.top / "meeting").mkdir()
    text = json.loads(workflow("touch /meeting/$STOKER_GPUS; until [ $(ls /meeting | wc -l) = 2 ]; do sleep 0.1; done"))
    text["jobs"]["test"]["container"] = {"image": SMALL, "volumes": [f"{box.top}/meeting:/meeting"]}
    with (
        entered(box.engine.network_namespace),
        closed_github(box) as github,
        github.served(scale_set(github, runner=RUNNER)) as server,
    ):
        first = github.queue("gpu", json.dumps(text))
        until((box.top / "meeting/renderD128").exists, "the first job's container")
        second = github.queue("gpu", json.dumps(text))
        settle(github, server, first, second)
        assert (first.result, second.result) == ("succeeded", "succeeded"), first.log + second.log
    assert not (box.engine.containers() or box.engine.networks() or places_with_credentials(github, box.store))
