"""What the Kubernetes pool asks a cluster for, and what it reads from its answers. No cluster is needed."""

import asyncio
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest

from stoker.config.pools import KubernetesPoolConfig
from stoker.config.runners import resolve
from stoker.config.settings import Settings
from stoker.errors import MachineError, StokerError
from stoker.gpu.model import Gpu
from stoker.gpu.pod import granted_gpu_ids
from stoker.pools.kubernetes import docker_options, pod_status, refusals
from stoker.pools.kubernetes.api import ApiError
from stoker.pools.kubernetes.job_containers import JobContainers
from stoker.pools.kubernetes.machines import machines_of
from stoker.pools.kubernetes.manifest import PodBuilder
from stoker.pools.kubernetes.objects import Node, Pod
from stoker.pools.kubernetes.owners import Owner
from stoker.pools.kubernetes.placement import NoNodeNowError, check_schedulable, place
from stoker.pools.kubernetes.turns import Lines
from stoker.pools.kubernetes.watch import Watch
from stoker.protocol.events import Waiting
from stoker.protocol.spec import CommandSpec
from stoker.remote_install import portable
from stoker.worker.job_containers.definitions import ContainerDefinition

NVIDIA, AMD = "nvidia.com/gpu", "amd.com/gpu"
BOOKMARK = {"metadata": {"resourceVersion": "3"}, "spec": {"containers": None}, "status": {}}


def node(name, resource, count, labels, healthy=None, ready="True", **spec):
    status = {
        "capacity": {resource: str(count), "cpu": "64"},
        "allocatable": {resource: str(count if healthy is None else healthy), "cpu": "63500m"},
        "conditions": [{"type": "Ready", "status": ready}],
    }
    labels = {"kubernetes.io/arch": "amd64"} | {key.format(resource): value for key, value in labels.items()}
    return msgspec.convert({"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}, Node)


NODES = [
    node("h100", NVIDIA, 8, {"{}.product": "NVIDIA-H100-80GB-HBM3"}),
    node("h100-small", NVIDIA, 2, {"{}.product": "NVIDIA-H100-PCIe"}),
    node("a10g", NVIDIA, 4, {"{}.product": "NVIDIA-A10G", "{}.compute.major": "8", "{}.compute.minor": "6"}),
    node("mig", NVIDIA, 7, {"{}.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"}),
    node("grace", NVIDIA, 1, {"{}.product": "NVIDIA-GH200-480GB", "kubernetes.io/arch": "arm64"}),
    node("mi300", AMD, 8, {"{}.product-name": "AMD_Instinct_MI300X_OAM", "{}.device-id": "74a1"}),
    node("mi325", AMD, 8, {"{}.product-name": "AMD_Instinct_MI325_OAM"}),
    node("old-labeller", AMD, 2, {"beta.{}.device-id.7550": "2"}),
    node("unlabelled", AMD, 1, {}),
    node("cordoned", NVIDIA, 1, {"{}.product": "Tesla-T4"}, unschedulable=True),
    node("down", NVIDIA, 1, {"{}.product": "Tesla-T4"}, ready="Unknown"),
    node("unhealthy", NVIDIA, 1, {"{}.product": "Tesla-T4"}, healthy=0),
]


def job(label, **fields):
    return CommandSpec(name="test", runner=resolve([label], Settings()), timeout=60, command=("true",), **fields)


def build(spec, nodes=NODES, services=None, **entry):
    config = KubernetesPoolConfig(**entry)
    containers = JobContainers(ContainerDefinition("image"), services or {})
    builder = PodBuilder(spec, config, containers, place(spec, nodes, [], config.autoscaling), "")
    return builder.pod("pod", Owner("owner", "uid", 0))


def as_created(manifest):
    """The API server copies limits to requests."""
    for container in manifest["spec"]["containers"]:
        resources = container.setdefault("resources", {})
        resources["requests"] = resources.get("limits", {}) | resources.get("requests", {})
    return msgspec.convert(manifest, Pod)


def where(spec, **entry):
    """Return the GPUs that a job's pod asks for, and the nodes that could take it."""
    pod = as_created(build(spec, **entry))
    asked = pod.spec.containers[0].resources.requests
    has_room = (one for one in NODES if all(one.allocatable(name) >= int(count) for name, count in asked.items()))
    return asked, {one.name for one in has_room if pod.spec.selects(one)}


@pytest.mark.parametrize(
    ("label", "fields", "asked", "nodes"),
    [
        ("linux-h100-2gpu", {}, {NVIDIA: "2"}, "h100 h100-small"),
        ("linux-h100", {}, {NVIDIA: "2"}, "h100-small"),
        ("linux-h100", {"machine": "h100"}, {NVIDIA: "8"}, "h100"),
        ("linux-h100-1gpu", {"avoid_machines": ("h100",)}, {NVIDIA: "1"}, "h100-small"),
        ("linux-h100-4gpu", {"avoid_machines": ("h100",)}, {NVIDIA: "4"}, "h100"),
        ("linux-h100-1gpu", {"barred_machines": ("h100-small",)}, {NVIDIA: "1"}, "h100"),
        ("linux-sm86-1gpu", {}, {NVIDIA: "1"}, "a10g"),
        ("linux-arm64-sm90-1gpu", {}, {NVIDIA: "1"}, "grace"),
        ("linux-a100-1gpu", {}, {NVIDIA: "1"}, "mig"),
        ("linux-gfx942-8gpu", {}, {AMD: "8"}, "mi300 mi325"),
        ("linux-gfx120X-gpu-rocm", {}, {AMD: "2"}, "old-labeller"),
        ("linux-gfx1151-gpu-rocm", {}, {AMD: "1"}, "unlabelled"),
        ("8gpu", {}, {AMD: "8"}, "mi300 mi325"),
        ("self-hosted", {}, {}, " ".join(one.name for one in NODES)),
    ],
)
def test_labels_become_a_request_and_a_selector(label, fields, asked, nodes):
    assert where(job(label, **fields)) == (asked, set(nodes.split()))


def test_a_retry_names_no_machine_of_another_pool_that_the_api_would_refuse():
    affinity = str(build(job("linux-h100-1gpu", avoid_machines=("ci@box:2222", "h100")))["spec"]["affinity"])
    assert ("ci@box" in affinity, "'h100'" in affinity) == (False, True)


def test_a_job_that_fits_no_node_waits_only_if_one_may_come():
    with pytest.raises(NoNodeNowError, match="cordoned is cordoned, down is not ready, unhealthy has too few healthy"):
        build(job("linux-t4"))
    with pytest.raises(NoNodeNowError, match="a10g is drained or has a quarantined GPU"):
        build(job("linux-a10g", barred_machines=("a10g",)))
    for label in ("linux-b200", "linux-a100-2gpu", "linux-xpu"):
        with pytest.raises(MachineError, match="and the pool has nodes with") as raised:
            build(job(label))
        assert not isinstance(raised.value, NoNodeNowError)
    new_node = node("new", AMD, 8, {"{}.device-id": "75a0"})
    pod = as_created(build(job("linux-mi355-2gpu"), autoscaling=True))
    assert [one.name for one in [*NODES, new_node] if pod.spec.selects(one)] == ["new"]
    assert where(job("linux-b200-1gpu"), autoscaling=True) == ({NVIDIA: "1"}, set())


def test_the_created_pod_tells_whether_a_tainted_node_could_ever_take_it():
    taints = [{"key": "team", "value": "ml", "effect": "NoSchedule"}, {"key": NVIDIA, "effect": "NoSchedule"}]
    spec, nodes = job("gpu"), [node("tainted", NVIDIA, 1, {}, taints=taints)]
    check_schedulable(
        spec, as_created(build(spec, nodes, pod={"tolerations": [{"key": "team", "value": "ml"}]})), nodes
    )
    with pytest.raises(MachineError, match="tainted has the taint team, which the pod does not tolerate"):
        check_schedulable(spec, as_created(build(spec, nodes)), nodes)


def test_the_pod_table_is_merged_by_name_and_narrows_the_selector():
    terms = [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]} for name in ("h100", "mig")
    ]
    extra = {
        "metadata": {"labels": {"kueue.x-k8s.io/queue-name": "ci"}},
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}},
        "volumes": [{"name": "stoker", "ephemeral": {}}, {"name": "models", "nfs": {}}],
        "containers": [{"volumeMounts": [{"name": "models", "mountPath": "/models"}]}, {"name": "mine"}],
    }
    assert where(job("linux-h100-1gpu"), pod=extra) == ({NVIDIA: "1"}, {"h100"})
    pod = build(job("linux-h100-1gpu"), services={"My_DB": ContainerDefinition("db")}, pod=extra)
    assert pod["metadata"]["labels"] == extra["metadata"]["labels"] | {"app.kubernetes.io/managed-by": "stoker"}
    assert [volume for volume in pod["spec"]["volumes"] if "emptyDir" not in volume] == extra["volumes"]
    own, service, mine = pod["spec"]["containers"]
    assert [mount["mountPath"] for mount in own["volumeMounts"]] == ["/stoker", "/dev/shm", "/models"]
    assert (service["name"], mine["name"]) == ("service-1-my-db", "mine")
    hidden = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    assert (hidden in own["env"], hidden in service["env"]) == (False, True)


def test_docker_options_carry_over_or_are_named():
    options = "--user=root:44 --shm-size 1.5g --gpus all --device /dev/fuse --group-add video -v /a:/b -v data:/c:ro"
    definition = ContainerDefinition("image", options.split())
    assert docker_options.user(definition) == {"runAsUser": 0, "runAsGroup": 44}
    assert docker_options.shared_memory(definition) == 3 << 29
    assert docker_options.named_volumes(definition) == [("data", "/c", True)]
    assert docker_options.dropped(definition) == ["--device /dev/fuse", "--group-add video", "-v /a:/b"]
    with pytest.raises(StokerError, match="a service in a pod cannot have '--user builder'"):
        docker_options.user(ContainerDefinition("image", ["-u", "builder"]))


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        ({"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]}, "pre-em"),
        ({"conditions": [{"type": "TerminationTarget", "status": "True", "message": "Preempted"}]}, "evicted: Preem"),
        ({"reason": "Evicted", "message": "The node was low on memory"}, "by its node: Evicted: The node was low"),
    ],
)
def test_the_cluster_says_why_it_ended_a_pod(status, cause):
    assert cause in pod_status.disruption(msgspec.convert({"status": status}, Pod))


def test_a_pod_waits_for_a_quota_unless_it_could_never_fit():
    text = "exceeded quota: q, requested: limits.memory=2Gi,pods=1, used: limits.memory=0,pods=4, limited: {}"
    for limits in ("limits.memory=0,pods=4", "limits.memory=2048Mi,pods=4"):
        assert refusals.full_quota(ApiError(403, f"forbidden: {text.format(limits)}")) == text.format(limits)
    with pytest.raises(MachineError, match="more than the namespace's whole quota"):
        refusals.full_quota(ApiError(403, text.format("limits.memory=1500Mi,pods=4")))


def test_a_pod_that_sees_other_gpus_takes_only_its_own(monkeypatch):
    gpus = [Gpu(name, "nvidia", "sm90", "H100", name, name) for name in ("GPU-a", "GPU-b")]
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "GPU-b")
    assert granted_gpu_ids(gpus, 1) == ()
    monkeypatch.setenv("STOKER_NODE", "east")
    assert (granted_gpu_ids(gpus, 1), granted_gpu_ids(gpus, 2)) == (("GPU-b",), ())


def test_nodes_are_reported_with_their_gpus_and_holders():
    manifest = build(job("linux-a10g-2gpu", repository="acme/kernels", run_id=7))
    manifest["spec"]["nodeName"] = "a10g"
    machines = {machine.name: machine for machine in machines_of(NODES, [as_created(manifest)])}
    states = machines["a10g"].gpu_states
    assert [(one.gpu.arch, one.state) for one in states] == 2 * [("sm86", "leased")] + 2 * [("sm86", "free")]
    assert (states[0].holder.job, states[0].holder.repository, states[0].holder.run) == ("test", "acme/kernels", 7)
    assert [name for name, machine in machines.items() if machine.drained] == ["cordoned"]
    assert [name for name, machine in machines.items() if machine.unreachable] == ["down"]
    assert machines["unhealthy"].describe() == "no GPU, the device plugin reports 1 unhealthy GPU"


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_the_copy_of_node_can_start_itself_again(tmp_path):
    for name, source in portable.tool_files("node").items():
        (target := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, Path):
            target.symlink_to(source)
        else:
            target.write_text(source)
            target.chmod(0o755)
    script = "child_process.execFileSync(process.execPath, ['-p', 'process.execPath']).toString().trim()"
    assert subprocess.check_output([tmp_path / "node/run", "-p", script], text=True) == f"{tmp_path}/node/run\n"


def test_jobs_are_taken_over_only_by_a_pool_in_the_same_place():
    earlier = KubernetesPoolConfig(namespace="a")
    later = [{"namespace": "a", "image": "new"}, {"namespace": "b"}, {"namespace": "a", "context": "other"}]
    assert [KubernetesPoolConfig(**keys).can_find_jobs_of(earlier) for keys in later] == [True, False, False]


def test_a_higher_priority_takes_the_turn_and_those_behind_hear_why_they_wait():
    lines, shown = Lines(1), []
    first, second = (lines.join("gpu", 0, list, shown.append) for _ in range(2))
    assert lines.join("cpu", 0, list, list).may_create_pod
    first.set_has_pod(True)
    first.report(Waiting("a node"))
    assert [waiting.reason for waiting in shown] == ["its turn in the cluster", "a node", "a node"]
    urgent = lines.join("gpu", 1, list, shown.append)
    assert (urgent.may_create_pod, first.has_come, second.may_create_pod) == (True, False, False)
    urgent.leave()
    first.leave()
    assert second.may_create_pod


def test_a_watch_goes_on_from_a_bookmark_and_lists_again_only_when_its_version_has_expired():
    calls, changes = [], []
    scripts = [
        [("ADDED", {"metadata": {"name": "b", "resourceVersion": "2"}}), ("BOOKMARK", BOOKMARK)],
        [("ERROR", {"status": "Failure", "code": 410})],
    ]

    class Api:
        async def request(self, method, path):
            calls.append("list")
            return msgspec.json.encode({"metadata": {"resourceVersion": "1"}, "items": [{"metadata": {"name": "a"}}]})

        async def watch(self, path, seconds, **query):
            calls.append(query["resourceVersion"])
            for kind, item in scripts.pop(0) if scripts else await asyncio.Future():
                yield msgspec.json.encode({"type": kind, "object": item})

    async def follow():
        watch = Watch(Api(), "/pods", Pod, lambda pod, is_gone: changes.append((pod.name, is_gone)))
        await watch.start()
        while len(calls) < 5:
            await asyncio.sleep(0.05)
        await watch.close()

    asyncio.run(follow())
    assert calls == ["list", "1", "3", "list", "1"]
    assert changes == [("a", False), ("b", False), ("a", False), ("b", True)]
