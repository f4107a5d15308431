"""Runs each job as a pod in one namespace of a cluster."""

import msgspec

from stoker.config.pools import KubernetesPoolConfig
from stoker.config.runners import ResolvedRunner
from stoker.errors import MachineError
from stoker.pools.base.backend import require_linux
from stoker.pools.base.session import AgentSession
from stoker.pools.kubernetes import placement
from stoker.pools.kubernetes.cluster import Cluster
from stoker.pools.kubernetes.job_pod import JobPod
from stoker.pools.kubernetes.launch import PodLaunch
from stoker.pools.kubernetes.machines import machines_of
from stoker.pools.kubernetes.objects import NODES, Node, ObjectList
from stoker.pools.pool import PoolContext
from stoker.protocol.choices import SweepTarget
from stoker.protocol.lost_jobs import Loss
from stoker.protocol.machine_status import MachineStatus
from stoker.protocol.spec import JobSpec


class KubernetesBackend:
    """The `PoolBackend` of a Kubernetes pool."""

    def __init__(self, name: str, entry: KubernetesPoolConfig, context: PoolContext) -> None:
        self._name = name
        self._entry = entry
        self._cluster = Cluster(name, entry, context)
        self._has_left_pods = False

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        """Return whole nodes, since Kubernetes chooses the GPUs."""
        listing = self._cluster.api.kubectl.output("get", "--raw", NODES)
        rules = placement.operator_rules(self._name, self._entry)
        nodes = placement.usable_nodes(runner, rules, msgspec.json.decode(listing, type=ObjectList[Node]).items)
        return [SweepTarget(node.name) for node in nodes]

    async def report_machines(self) -> list[MachineStatus]:
        cluster = self._cluster
        await cluster.start()
        if error := cluster.nodes.error or cluster.pods.error:
            raise MachineError(error.message, error.hint)
        return machines_of(cluster.pool_nodes(), cluster.pods.objects.values())

    async def run(self, session: AgentSession) -> Loss | None:
        spec = session.spec
        require_linux(spec.runner)
        if isinstance(spec, JobSpec) and spec.untrusted and not self._entry.forks:
            message = f"a fork's job would share its pod with Stoker and with the volumes of the pool '{self._name}'"
            raise MachineError(message, "give forks a pool of their own, with 'forks = true'")
        with JobPod(self._cluster, session) as job_pod:
            try:
                return await PodLaunch(job_pod).run()
            finally:
                self._has_left_pods |= bool(job_pod.name)

    async def close(self) -> None:
        await self._cluster.close(self._has_left_pods)
