"""The Kubernetes pool on a real cluster. Pods are costly, so each test checks many things."""

import json
import shutil

import msgspec
import pytest
import yaml
from support import forks
from support.box import until
from support.kubernetes import FULL, H100, IN_NAMESPACE, JOBS, MANIFESTS, MI210, NAMESPACE, NODES, PODS, SMALL
from support.nvidia_hosts import NvidiaHost
from support.pools import numbers

from stoker.config.settings import Settings


@pytest.fixture
def pool(kubernetes_pool):
    kubernetes_pool.configure()
    return kubernetes_pool


def reasons(result):
    return {job["name"]: job["reason"] for job in result.json["runs"][0]["jobs"]}


def job_of(pod):
    return pod["metadata"]["annotations"]["stoker/job"]


def cordon(cluster, node, is_cordoned=True):
    cluster.call("PATCH", f"/api/v1/nodes/{node}", {"spec": {"unschedulable": is_cordoned}})


def test_labels_choose_nodes_and_legs_get_gpus_of_their_own(pool, kubernetes):
    box = pool.box
    nvidia = NvidiaHost(box, 2)
    shutil.copytree(box.env.pop("LD_LIBRARY_PATH"), box.host / "driver")
    kubernetes.equip(west=(box.host, H100), east=(box.top / "east", MI210))
    box.jobs("""
        leg:
          strategy: {matrix: {gpu: [linux-h100-1gpu, linux-sm90-1gpu, linux-mi210-1gpu, linux-gfx90a-1gpu]}}
          runs-on: ${{ matrix.gpu }}
          steps:
            - run: pkill -f 'pytho[n]' || true; mark $RUNNER_NAME $STOKER_GPUS; await go
    """)
    earlier = len(kubernetes.requests())
    run = box.start("run", "--json", "--on", "lab")
    until(lambda: len(box.marks) == 4 or run.process.poll() is not None, "all legs to run at once")
    expected = [f"west {gpu}" for gpu in nvidia.ids] + ["east renderD128", "east renderD129"]
    assert sorted(box.marks) == sorted(expected), run.text()
    assert 0 < kubernetes.requests()[earlier:].count(("watch", "pods")) < 4  # a new API server may refuse the first
    assert "NVIDIA-H100-80GB-HBM3" in json.dumps([pod["spec"]["affinity"] for pod in kubernetes.pods()])
    box.mark("go")
    run.finish()
    assert (kubernetes.remains(), kubernetes.items(JOBS)) == ([], [])


def test_a_container_without_python_git_or_node_has_its_user_its_shared_memory_and_its_services(pool, kubernetes):
    box = pool.box
    (box.top / "mark").chmod(0o666)
    box.top.chmod(0o755)
    box.write("tracked", "from git")
    # Stands in for the engine's Node, since the real one takes long to pack.
    box.command("node", 'case $1$3 in -p) echo $0;; *-p) echo 20.0.0 $0;; *) mark "sent to $0";; esac')
    box.write("act/action.yml", "runs: {using: node20, main: action.yml}")
    pool.configure('[actions]\nnode_mirror = ""')
    box.jobs(f"""
        a:
          runs-on: gpu
          container:
            image: {SMALL}
            options: --user user:video --shm-size 200m --privileged --device /dev/kfd -e FROM_OPTION=yes
            env: {{OWN: '${{{{ secrets.KEY }}}}'}}
            credentials: {{username: me, password: '${{{{ secrets.KEY }}}}'}}
          services:
            web:
              image: {SMALL}
              env: {{GREETING: '${{{{ secrets.KEY }}}}'}}
              entrypoint: sh
              command: -c "sleep 1; echo $GREETING > /tmp/index.html; exec httpd -f -p 8000 -h /tmp"
              ports: ['9000:8000']
              options: --health-cmd "wget -qO- 127.0.0.1:8000" --health-interval 10s
          steps:
            - uses: actions/checkout@v4
            - uses: ./act
            - run: |
                mark "$(cat tracked), $(id -u):$(id -g), $(df -m /dev/shm | awk 'END {{print $2}}'), $FROM_OPTION"
                mark $OWN $(wget -qO- web:8000) $(wget -qO- 127.0.0.1:${{{{ job.services.web.ports[8000] }}}})
                mark $(command -v git python3; ls /var/run/secrets 2>/dev/null) $STOKER_GPUS
                await go
        unhealthy:
          services:
            db:
              image: {SMALL}
              env: {{PASSWORD: '${{{{ secrets.KEY }}}}'}}
              command: sh -c "echo wrong password $PASSWORD; sleep 60"
              options: --health-cmd false --health-interval 1s --health-retries 1
          steps: [{{run: mark unhealthy}}]
    """)
    box.commit()
    run = box.start("run", "--json", "--secret", "KEY=hush-hush")
    until(lambda: len(box.marks) == 4 or run.process.poll() is not None, "the step")
    assert box.marks[0].startswith("sent to /stoker/home/tools/"), run.text()
    assert box.marks[1:] == ["from git, 1234:44, 200, yes", "hush-hush hush-hush hush-hush", "renderD128"], run.text()
    assert "hush-hush" not in json.dumps(kubernetes.pods())
    (pod,) = (pod for pod in kubernetes.pods() if job_of(pod) == "a")
    login = kubernetes.call("GET", f"{IN_NAMESPACE}/secrets/{pod['spec']['imagePullSecrets'][0]['name']}")
    assert login["type"] == "kubernetes.io/dockerconfigjson"
    box.mark("go")
    result = run.finish(1)
    assert result.jobs == {"a": "success", "unhealthy": "failure"}
    assert "the service 'db' did not become healthy" in reasons(result)["unhealthy"]
    log = box.stoker("logs").out
    assert "db: wrong password ***" in log
    assert "can give a container --privileged\n" in log + result.text
    assert kubernetes.remains() == []


def test_what_cannot_run_fails_with_its_reason_and_running_out_of_memory_is_not_retried(pool, kubernetes):
    box = pool.box
    limited = pool.table.replace("pools.lab", "pools.limited").replace(
        "env =", 'resources.limits.memory = "250Mi", env ='
    )
    pool.configure(f"""
        {limited}tools_image = "{FULL}"
        [pools.typo]
        kind = "kubernetes"
        image = "{FULL}"
        pod.toleratons = []
        [runners]
        limited = {{gpus = 0, pool = "limited"}}
        typo = {{gpus = 0, pool = "typo"}}
        huge = {{gpus = 0, memory_gib = 100000, pool = "lab"}}
        "linux-*".pool = "lab"
    """)
    box.jobs(f"""
        refused:
          strategy: {{fail-fast: false, matrix: {{label: [linux-a100-1gpu, linux-mi210-4gpu, huge, typo]}}}}
          runs-on: ${{{{ matrix.label }}}}
          steps: [{{run: mark ran}}]
        image:
          strategy: {{fail-fast: false, matrix: {{name: [Not/Valid, stoker-test/pause:1]}}}}
          container: ${{{{ matrix.name }}}}
          steps: [{{run: mark ran}}]
        user:
          container: {{image: {FULL}, options: --user absent}}
          steps: [{{run: mark ran}}]
        memory:
          runs-on: limited
          container: {SMALL}
          steps: [{{run: 'mark $(ls /stoker); awk "BEGIN {{ for (s = 1;;) s = s s }}"'}}]
    """)
    result = box.run(status=3)
    expected = {
        "refused (linux-a100-1gpu)": "asks for 1 NVIDIA A100 GPU, and the pool has nodes with 2 x AMD Instinct MI210",
        "refused (linux-mi210-4gpu)": "asks for 4 AMD gfx90a GPUs",
        "refused (huge)": "no node could ever run its pod: east has too little memory, west has too little memory",
        "refused (typo)": 'unknown field "spec.toleratons"',
        "image (Not/Valid)": "cannot pull the image Not/Valid",
        "image (stoker-test/pause:1)": '"sh": executable file not found',
        "user": "cannot run the job with '--user absent': the image has no such user",
        "memory": "memory",
    }
    assert {name: reason for name, reason in reasons(result).items() if expected[name] not in reason} == {}
    assert box.marks == ["git home runtime"]
    assert kubernetes.remains() == []


def test_a_job_outlasts_the_api_server_and_is_retried_after_a_deletion_a_drain_or_a_lost_node(pool, kubernetes):
    box = pool.box
    box.jobs("""
        a:
          strategy: {max-parallel: 1, matrix: {fate: [deleted, drained]}}
          steps:
            - run: |
                seq -f 'line %.0f' 1 1000; mark ${{ matrix.fate }} on $RUNNER_NAME
                [ $RUNNER_NAME = west ] || await never
                await restarted; seq -f 'line %.0f' 1001 2000
    """)
    run = box.start("run", "--json")
    box.marked("deleted on east")
    kubernetes.call("DELETE", f"{PODS}/{kubernetes.pods()[0]['metadata']['name']}")
    box.marked("deleted on west")
    kubernetes.do("stop api", "api")
    box.mark("restarted")
    kubernetes.wait_for_api()
    box.marked("drained on east")
    cordon(kubernetes, "west")
    kubernetes.kubectl("drain", "east", "--force", "--delete-emptydir-data")
    run.wait_for_output("east is cordoned, west is cordoned")
    cordon(kubernetes, "west", False)
    result = run.finish()
    assert box.marks == ["deleted on east", "deleted on west", "restarted", "drained on east", "drained on west"]
    assert "on east was deleted" in result.text
    assert "on east was evicted" in result.text
    assert numbers(box.stoker("logs", "--job", "a (deleted)").out)[-2000:] == list(range(1, 2001))
    assert kubernetes.remains() == []

    box.clear_marks()
    cordon(kubernetes, "east", False)
    pool.configure(patience=6)
    box.steps("- run: mark on $RUNNER_NAME; [ $RUNNER_NAME = west ] || await never")
    run = box.start("run", "--json")
    box.marked("on east")
    kubernetes.do("stop east/kubelet")
    try:  # The controller would say the same after most of a minute.
        lost = {"type": "Ready", "status": "Unknown"}
        kubernetes.call("PATCH", "/api/v1/nodes/east/status", {"status": {"conditions": [lost]}})
        assert "the node east of its pod" in run.finish().text
        assert (box.marks, kubernetes.remains()) == (["on east", "on west"], [])
    finally:
        kubernetes.do(f"agents east {NODES['east']}")


def test_jobs_wait_for_a_node_and_a_quota_by_priority_and_the_cluster_cleans_up_after_a_dead_server(pool, kubernetes):
    box = pool.box
    box.steps("- run: mark routine", "runs-on: gpu", name="routine.yml")
    box.steps("- run: remember $$; mark urgent; await never", "runs-on: gpu", name="urgent.yml")
    quota = {"metadata": {"name": "gpus"}, "spec": {"hard": {"requests.amd.com/gpu": "0"}}}
    kubernetes.call("POST", f"{IN_NAMESPACE}/resourcequotas", quota)
    for node in NODES:
        cordon(kubernetes, node)
    with pool.server(patience=8, repo='priorities = {"urgent.yml" = 50}') as server:
        runs = server.push()

        def all_wait_for(words):
            until(lambda: all(words in json.dumps(server.run(run)["jobs"]) for run in runs), words)

        all_wait_for("east is cordoned, west is cordoned")
        cordon(kubernetes, "west", False)
        all_wait_for("exceeded quota: gpus")
        kubernetes.call("DELETE", f"{IN_NAMESPACE}/resourcequotas/gpus")
        box.marked("urgent")
        until(lambda: kubernetes.pods("Pending"), "the other job's pod")
        server.kill()
        pool.becomes_clean()
        assert (box.marks, kubernetes.items(JOBS)) == (["urgent"], [])


def test_pods_go_at_once_with_a_killed_run_even_those_that_never_had_a_node(pool, kubernetes):
    box = pool.box
    pool.configure('pod.schedulingGates = [{name = "example.org/admission"}]\nmax_pending = 3\n')
    box.steps("- run: mark ran", "strategy: {matrix: {n: [1, 2, 3, 4, 5]}}")
    run = box.start("run")
    run.wait_for_output("the cluster's queue to admit it")
    until(lambda: len(kubernetes.pods("Pending")) == 3, "the pods")
    run.process.kill()
    pool.becomes_clean()
    assert kubernetes.items(JOBS) == []


def test_a_fork_runs_only_in_a_pool_for_forks_and_with_few_privileges(pool, kubernetes):
    box = pool.box
    box.jobs(
        """
        own:
          runs-on: for-forks
          steps: [{run: 'mark $(grep -E "CapBnd|NoNewPrivs" /proc/self/status)'}]
        shared:
          runs-on: for-all
          steps: [{run: mark shared}]
        image:
          runs-on: for-forks
          container: example.org/unlisted
          steps: [{run: mark image}]
    """,
        head="on: pull_request",
    )
    box.commit()
    config = f"""
        {pool.table.replace("pools.lab", "pools.forks")}forks = true
        [runners]
        for-forks = {{gpus = 0, forks = true, pool = "forks"}}
        for-all = {{gpus = 0, forks = true, pool = "lab", image = "{SMALL}"}}
    """
    with pool.server(config=config) as server:
        jobs = forks.finished(server, *forks.propose(server), "shared", "image")
    assert box.marks == ["CapBnd: 00000000000000fb NoNewPrivs: 1"]
    assert "give forks a pool of their own" in jobs["shared"]["reason"]
    assert "cannot have the image example.org/unlisted" in jobs["image"]["reason"]


def test_a_sweep_tries_the_nodes_of_the_pool_and_a_pod_that_sees_no_gpu_is_the_machines_fault(pool):
    pool.table = pool.table.replace("env = [", 'env = [{name = "STOKER_SYSROOT", value = "/tmp"}, ')
    pool.configure('pod.nodeSelector."kubernetes.io/hostname" = "west"')
    pool.box.steps("- run: mark ran", "runs-on: gpu")
    said = pool.box.stoker("sweep", "--job", "a", "--repeat", "1", status=None).text
    assert "Kubernetes granted the pod 1 GPU, but it sees no GPU" in " ".join(said.split())
    assert ("west" in said, "east" in said, pool.box.marks) == (True, False, [])


def test_a_change_reaches_a_node_that_has_the_name_of_a_host(pool):
    pool.configure('[pools.box]\nkind = "ssh"\nhosts = ["east"]\noptions = ["-oProxyCommand=false"]')
    machines = pool.box.stoker("fleet", "drain", "east", "--json").json["machines"]
    assert {(one["pool"], one["name"]) for one in machines if one["drain"]} == {("box", "east"), ("lab", "east")}


def test_the_manifest_for_the_service_is_valid(kubernetes, box):
    text = (MANIFESTS / "serve.yaml").read_text()
    kubernetes.apply(text, dryRun="All")
    settings = msgspec.toml.decode(next(yaml.safe_load_all(text))["data"]["stoker.toml"], type=Settings)
    assert settings.pools["cluster"].namespace == NAMESPACE
