"""Turns a job's labels into a request for GPUs and a selector of nodes, and tells why no node would do. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stoker.config.labels import GpuRequirements
from stoker.config.pools import KubernetesPoolConfig
from stoker.config.runners import ResolvedRunner
from stoker.errors import MachineError
from stoker.pools.kubernetes.node_gpus import RESOURCES, NodeGpus, gpus_of, term_for_architecture
from stoker.pools.kubernetes.objects import HOST_NAME, Node, Pod, PodSpec, Requirement, SelectorTerm, Taint, Toleration
from stoker.protocol.spec import Payload

ARCH_LABEL = "kubernetes.io/arch"
CPU_ARCHS = {"x64": "amd64", "arm64": "arm64"}
_OS_LABEL = "kubernetes.io/os"
_PASSING_TAINTS = "node.kubernetes.io/"
"""The prefix of the taints that Kubernetes sets while a node is cordoned, not ready or short of something."""
_AUTOSCALING = "if the cluster adds nodes on demand, set 'autoscaling = true' in the pool's table"
_SHOWN_NODES = 5


class NoNodeNowError(MachineError):
    """Nodes fit the job, but none of them takes jobs at present."""


class Placement(Struct, frozen=True):
    resource: str
    """The extended resource for the job's GPUs. It is empty if the job gets none."""
    count: int
    terms: tuple[SelectorTerm, ...]


def wanted_gpus(runner: ResolvedRunner) -> GpuRequirements:
    """A label that names no hardware gets no GPU, since a cluster's GPUs are given only on request."""
    return GpuRequirements() if runner.requirements.optional else runner.requirements


def _named_vendor(need: GpuRequirements) -> str:
    return need.vendor or ("amd" if need.arch.startswith("gfx") else "nvidia" if need.arch or need.model else "")


def _by_name(operator: str, names: Iterable[str]) -> SelectorTerm:
    """A condition on a field takes only one value."""
    return SelectorTerm(match_fields=tuple(Requirement("metadata.name", operator, (name,)) for name in sorted(names)))


def _system_term(runner: ResolvedRunner) -> SelectorTerm:
    cpu = (Requirement(ARCH_LABEL, "In", (CPU_ARCHS[runner.cpu],)),) if runner.cpu else ()
    return SelectorTerm((Requirement(_OS_LABEL, "NotIn", ("windows",)), *cpu))


def _listing(items: Sequence[str]) -> str:
    more = f" and {len(items) - _SHOWN_NODES} more" if len(items) > _SHOWN_NODES else ""
    return ", ".join(items[:_SHOWN_NODES]) + more


def _fitting_gpus(need: GpuRequirements, nodes: Iterable[Node]) -> list[NodeGpus]:
    """Return the GPUs whose labels fit, or else those whose labels say too little. The pod checks what it gets."""
    vendor = _named_vendor(need)
    offered = [gpus for node in nodes for gpus in gpus_of(node) if vendor in ("", gpus.kind.vendor)]
    enough = [gpus for gpus in offered if gpus.count >= (need.count or 1)]
    return [gpus for gpus in enough if gpus.kind.fits(need)] or [gpus for gpus in enough if gpus.kind.may_fit(need)]


def fitting_nodes(runner: ResolvedRunner, nodes: Iterable[Node]) -> list[Node]:
    """Return the nodes that have the runner's hardware, whether or not they take jobs now."""
    need, suitable = wanted_gpus(runner), list(filter(_system_term(runner).accepts, nodes))
    if need.count == 0:
        return suitable
    return list({gpus.node.name: gpus.node for gpus in _fitting_gpus(need, suitable)}.values())


def why_unavailable(node: Node, barred: Collection[str] = ()) -> str:
    if not node.is_ready:
        return "is not ready"
    if node.spec.unschedulable:
        return "is cordoned"
    return "is drained or has a quarantined GPU" if node.name in barred else ""


def _misfit_error(spec: Payload, nodes: Sequence[Node]) -> MachineError:
    runner = spec.runner
    if spec.machine and not nodes:
        return MachineError(f"the pool has no node '{spec.machine}'")
    kinds = Counter(gpus.describe() for node in nodes for gpus in gpus_of(node))
    offered = (
        f"nodes with {_listing(list(kinds))}" if kinds else f"no node that offers {' or '.join(RESOURCES.values())}"
    )
    asked = wanted_gpus(runner).describe() + (f" and an {runner.cpu} CPU" if runner.cpu else "")
    hint = f'change the hardware under [runners."{runner.configured_as or runner.label}"]; or, {_AUTOSCALING}'
    return MachineError(f"'{', '.join(runner.labels)}' asks for {asked}, and the pool has {offered}", hint)


def _for_future_node(spec: Payload, nodes: Sequence[Node], common: SelectorTerm) -> Placement:
    """Place a job that fits no known node. If no label can select its GPUs, at least avoid those that do not fit."""
    need = wanted_gpus(spec.runner)
    if need.count == 0:
        return Placement("", 0, (common,))
    vendor = _named_vendor(need) or "nvidia"
    if vendor not in RESOURCES:
        raise _misfit_error(spec, nodes)
    wrong = {gpus.node.name for node in nodes for gpus in gpus_of(node) if not gpus.kind.may_fit(need)}
    term = term_for_architecture(vendor, need.arch) or _by_name("NotIn", wrong)
    return Placement(RESOURCES[vendor], need.count or 1, (term & common,))


def _with_gpus(spec: Payload, offered: list[NodeGpus], pods: Iterable[Pod], common: SelectorTerm) -> Placement:
    """A pod can ask for only one vendor's GPUs, so a job that names none gets the vendor with the most free."""
    need, pods = spec.runner.requirements, list(pods)
    free: Counter[str] = Counter()
    for resource in RESOURCES.values():
        nodes = {gpus.node.name: gpus.node for gpus in offered if gpus.resource == resource}
        taken = sum(pod.requested(resource) for pod in pods if pod.spec.node_name in nodes and not pod.has_finished)
        if nodes:
            free[resource] = int(sum(node.allocatable(resource) for node in nodes.values()) - taken)
    resource = free.most_common(1)[0][0]
    offered = [gpus for gpus in offered if gpus.resource == resource]
    count = need.count
    if count is None or spec.runner.entry.exclusive:  # all the GPUs of one of the smallest nodes
        count = min(int(gpus.node.allocatable(resource)) for gpus in offered)
        common &= _by_name("NotIn", (gpus.node.name for gpus in offered if gpus.node.allocatable(resource) > count))
    if not need.arch and not need.model:
        return Placement(resource, count, (common,))
    kinds = (gpus.term if gpus.kind.fits(need) else _by_name("In", [gpus.node.name]) for gpus in offered)
    return Placement(resource, count, tuple(kind & common for kind in dict.fromkeys(kinds)))


def place(spec: Payload, nodes: Iterable[Node], pods: Iterable[Pod], expects_more_nodes: bool) -> Placement:
    """Raise NoNodeNowError if the job must wait for a node, or MachineError if no node could ever run it."""
    need = wanted_gpus(spec.runner)
    nodes = sorted((node for node in nodes if spec.machine in ("", node.name)), key=lambda node: node.name)
    fitting = fitting_nodes(spec.runner, nodes)
    obstacles = {node.name: why_unavailable(node, spec.barred_machines) for node in fitting}
    offered = [] if need.count == 0 else _fitting_gpus(need, fitting)
    healthy = [gpus for gpus in offered if gpus.node.allocatable(gpus.resource) >= (need.count or 1)]
    for name in {gpus.node.name for gpus in offered} - {gpus.node.name for gpus in healthy}:
        obstacles[name] = obstacles[name] or "has too few healthy GPUs"
    usable = {name for name, obstacle in obstacles.items() if not obstacle}
    avoided = set(spec.avoid_machines) if usable - set(spec.avoid_machines) else set()
    excluded = filter(HOST_NAME.fullmatch, {*spec.barred_machines, *avoided})  # a retry may come from another pool
    common = _system_term(spec.runner) & _by_name("NotIn", excluded)
    if spec.machine:
        common &= _by_name("In", [spec.machine])
    if usable and need.count == 0:
        return Placement("", 0, (common,))
    if usable:
        return _with_gpus(spec, [gpus for gpus in healthy if gpus.node.name in usable - avoided], pods, common)
    if expects_more_nodes and not (spec.machine and nodes):
        return _for_future_node(spec, nodes, common)
    if not fitting:
        raise _misfit_error(spec, nodes)
    reasons = _listing([f"{name} {obstacle}" for name, obstacle in obstacles.items()])
    raise NoNodeNowError(f"no node that fits '{', '.join(spec.runner.labels)}' takes jobs: {reasons}")


def _untolerated_taint(spec: PodSpec, node: Node) -> Taint | None:
    for taint in node.spec.taints:
        is_lasting = taint.effect != "PreferNoSchedule" and not taint.key.startswith(_PASSING_TAINTS)
        if is_lasting and not any(toleration.allows(taint) for toleration in spec.tolerations):
            return taint
    return None


def operator_rules(pool: str, entry: KubernetesPoolConfig) -> PodSpec:
    """Return what the pool's `pod` says about the nodes that its jobs may use."""
    rules = {key: value for key, value in entry.pod.items() if key in ("nodeSelector", "affinity", "tolerations")}
    try:
        return msgspec.convert(rules, PodSpec)
    except msgspec.ValidationError as error:
        raise MachineError(f"'pod' under [pools.{pool}] is not valid: {error}") from None


def usable_nodes(runner: ResolvedRunner, rules: PodSpec, nodes: Iterable[Node]) -> list[Node]:
    """Return the nodes that could take a job of this runner now."""
    for_gpus = [] if wanted_gpus(runner).count == 0 else [Toleration(key, "Exists") for key in RESOURCES.values()]
    rules = replace(rules, tolerations=[*rules.tolerations, *for_gpus])
    fitting = fitting_nodes(runner, filter(rules.selects, nodes))
    return [node for node in fitting if not why_unavailable(node) and not _untolerated_taint(rules, node)]


def _lasting_obstacle(pod: Pod, node: Node) -> str:
    """Return why a node could not run a pod even if it were idle, or an empty string."""
    if not pod.spec.selects(node):
        return "does not match the pod's selector"
    for resource in sorted({name for container in pod.spec.containers for name in container.resources.requests}):
        most = node.capacity(resource) if resource in RESOURCES.values() else node.allocatable(resource)
        if pod.requested(resource) > most:
            return f"has too little {resource}"
    taint = _untolerated_taint(pod.spec, node)
    return f"has the taint {taint.key}, which the pod does not tolerate" if taint else ""


def check_schedulable(spec: Payload, pod: Pod, nodes: Iterable[Node]) -> None:
    """Raise as `place` does, for a pod that the scheduler has turned down.

    Only the created pod shows all that it asks for, since the pool's `pod` and the cluster's own rules add to it.
    """
    fitting = [node for node in fitting_nodes(spec.runner, nodes) if spec.machine in ("", node.name)]
    lasting = {node.name: _lasting_obstacle(pod, node) for node in fitting}
    passing = {node.name: why_unavailable(node, spec.barred_machines) for node in fitting}
    if any(not lasting[name] and not passing[name] for name in lasting):
        return
    if waits_for := [name for name in lasting if passing[name] and (not lasting[name] or name in spec.barred_machines)]:
        reasons = _listing([f"{name} {passing[name]}" for name in waits_for])
        raise NoNodeNowError(f"no node that fits '{', '.join(spec.runner.labels)}' takes jobs: {reasons}")
    reasons = _listing([f"{name} {obstacle}" for name, obstacle in lasting.items()])
    hint = f"change the runner's limits or the pool's 'pod'; or, {_AUTOSCALING}"
    raise MachineError(f"no node could ever run its pod: {reasons}", hint)
