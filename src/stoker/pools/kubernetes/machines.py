"""Describes the cluster's nodes as machines of the fleet. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from stoker.gpu.leasing.states import GpuState, LeaseHolder
from stoker.pools.kubernetes.node_gpus import NodeGpus, gpus_of
from stoker.pools.kubernetes.objects import JOB_ANNOTATION, REPOSITORY_ANNOTATION, RUN_ANNOTATION, Node, Pod
from stoker.pools.kubernetes.placement import ARCH_LABEL, CPU_ARCHS
from stoker.protocol.machine_status import MachineStatus
from stoker.wording import plural


def _holder(pod: Pod) -> LeaseHolder:
    notes = pod.metadata.annotations
    run = notes.get(RUN_ANNOTATION, "")
    return LeaseHolder(
        notes.get(JOB_ANNOTATION, pod.name),
        user="",
        pid=0,
        token="",
        repository=notes.get(REPOSITORY_ANNOTATION, ""),
        run=int(run) if run.isdecimal() else 0,
    )


def _gpu_states(gpus: NodeGpus, pods: list[Pod]) -> Iterator[GpuState]:
    """Kubernetes tells how many GPUs a pod has, but not which. So the holders are given the first numbers."""
    holders = [_holder(pod) for pod in pods for _ in range(int(pod.requested(gpus.resource)))]
    for number in range(max(len(holders), int(gpus.node.allocatable(gpus.resource)))):
        gpu = replace(gpus.kind, id=f"{gpus.kind.vendor}-{number}", model=gpus.kind.model or gpus.resource)
        yield GpuState(gpu, "leased", holders[number]) if number < len(holders) else GpuState(gpu, "free")


def _machine(node: Node, pods: list[Pod]) -> MachineStatus:
    offered = gpus_of(node)
    unhealthy = sum(gpus.count - int(node.allocatable(gpus.resource)) for gpus in offered)
    return MachineStatus(
        name=node.name,
        unreachable="" if node.is_ready else "Kubernetes has it as not ready",
        drained="it is cordoned in Kubernetes" if node.spec.unschedulable else "",
        cpu=next((cpu for cpu, arch in CPU_ARCHS.items() if arch == node.metadata.labels.get(ARCH_LABEL)), ""),
        cores=int(node.capacity("cpu")),
        gpu_states=[state for gpus in offered for state in _gpu_states(gpus, pods)],
        notes=[f"the device plugin reports {plural(unhealthy, 'unhealthy GPU')}"] if unhealthy > 0 else [],
    )


def machines_of(nodes: Iterable[Node], pods: Iterable[Pod]) -> list[MachineStatus]:
    by_node = defaultdict(list)
    for pod in pods:
        if not pod.has_finished:
            by_node[pod.spec.node_name].append(pod)
    return [_machine(node, by_node[node.name]) for node in sorted(nodes, key=lambda node: node.name)]
