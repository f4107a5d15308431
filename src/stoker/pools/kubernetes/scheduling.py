"""Gets a launch a pod on a node, and says what the job waits for meanwhile."""

import sys
import time

import msgspec

from stoker.errors import MachineError, StokerError
from stoker.gpu.inventory import cpu_architecture
from stoker.pools.base.remote_shell import UnreachableError
from stoker.pools.kubernetes import job_containers, placement, pod_status, refusals
from stoker.pools.kubernetes.api import ApiError
from stoker.pools.kubernetes.job_containers import JobContainers
from stoker.pools.kubernetes.job_pod import JobPod
from stoker.pools.kubernetes.manifest import PodBuilder
from stoker.pools.kubernetes.objects import Pod
from stoker.pools.kubernetes.placement import NoNodeNowError, Placement
from stoker.pools.kubernetes.turns import Turn
from stoker.pools.pool import WAITING_WHILE_PAUSED
from stoker.protocol import job_api
from stoker.protocol.events import Waiting
from stoker.retry import backoff
from stoker.wording import one_line

_RECHECK_SECONDS = 2
_WATCH_DELAY = 10
_LONGEST_QUOTA_PAUSE = 5
_OUTAGE_SECONDS = 60
"""How long `stoker run` waits for nodes that it has used, so that a short drain does not fail all of its jobs."""
_SECRETS_SECONDS = 600
"""After this a job's secrets are fetched again, since its token expires."""


class PodScheduling:
    """A launch's wait for its turn, for room in the quota, and for a node."""

    def __init__(self, job_pod: JobPod) -> None:
        self._job_pod = job_pod
        self._cluster = job_pod.cluster
        self._session = job_pod.session
        spec = job_pod.session.spec
        self._hardware = msgspec.json.encode([spec.runner.requirements, spec.runner.cpu, spec.machine])
        self._placement: Placement | None = None
        self._containers: tuple[JobContainers, float] | None = None
        self._refusals = 0
        self._created_at = 0.0

    def _join_line(self) -> Turn:
        """Jobs that compete for the same nodes stand in the same line."""
        spec, entry = self._session.spec, self._session.spec.runner.entry
        request = self._hardware, entry.cpus, entry.memory_gib, entry.exclusive, spec.avoid_machines
        return self._cluster.lines.join(request, spec.priority, self._job_pod.wake, self._session.report_waiting)

    async def run(self) -> None:
        """Return once the pod has a node or has ended, or the launch has ended."""
        job_pod = self._job_pod
        if job_pod.followed and self._may_get_barred_node(job_pod.followed.pod):
            await job_pod.remove()
        turn = self._join_line()
        try:
            while not self._session.has_ended:
                pod = job_pod.followed.pod if job_pod.followed else None
                if pod and (pod.spec.node_name or pod_status.has_ended(pod)):
                    self._cluster.outages[self._hardware] = None
                    return
                turn.set_has_pod(pod is not None)
                await job_pod.wait(await self._advance(pod, turn))
        finally:
            turn.leave()

    def _may_get_barred_node(self, pod: Pod) -> bool:
        """A pod from before a restart does not know of the nodes that were barred since."""
        barred = self._session.spec.barred_machines
        return any(node.name in barred and pod.spec.selects(node) for node in self._cluster.pool_nodes())

    async def _advance(self, pod: Pod | None, turn: Turn) -> float | None:
        """Do what can be done now. Return how long to wait if nothing changes."""
        cluster = self._cluster
        pause: float | None = _RECHECK_SECONDS
        try:
            pause = await (self._check_pending(pod, turn) if pod else self._try_to_create(turn))
        except NoNodeNowError as error:
            if not self._may_wait_for_node():
                raise
            turn.report(Waiting("a node to be back in service", error.message))
        except UnreachableError as error:
            since = cluster.unreachable_since = cluster.unreachable_since or time.monotonic()
            if time.monotonic() - since > self._session.patience and not cluster.context.waits_for_machines:
                raise
            turn.report(Waiting("the cluster to answer", error.message))
        else:
            if turn.may_create_pod or turn.has_pod:  # otherwise it has not asked the cluster
                cluster.unreachable_since = None
        return pause

    def _may_wait_for_node(self) -> bool:
        outages, now = self._cluster.outages, time.monotonic()
        if self._cluster.context.waits_for_machines:
            return True
        if self._hardware not in outages or self._session.spec.barred_machines:
            return False
        since = outages[self._hardware] = outages[self._hardware] or now
        return now - since < min(_OUTAGE_SECONDS, self._session.patience)

    def _place(self) -> Placement:
        cluster = self._cluster
        nodes, pods = cluster.pool_nodes(), cluster.pods.objects.values()
        return placement.place(self._session.spec, nodes, pods, cluster.entry.autoscaling or cluster.hides_nodes)

    async def _evaluate_containers(self) -> JobContainers:
        spec, secrets = self._session.spec, {}
        if not self._containers or time.monotonic() > self._containers[1]:
            if job_containers.may_need_secrets(spec):
                secrets = (await self._session.call(job_api.GetCredentials(), job_api.Credentials)).secrets
            containers = job_containers.evaluate(spec, self._cluster.entry, secrets)
            self._containers = containers, time.monotonic() + _SECRETS_SECONDS
        return self._containers[0]

    def _tools_image(self, containers: JobContainers) -> str:
        """Return the image from which the pod copies Python and git. With none, this machine sends its own."""
        entry = self._cluster.entry
        nodes = placement.fitting_nodes(self._session.spec.runner, self._cluster.pool_nodes())
        own_arch = placement.CPU_ARCHS.get(cpu_architecture())
        can_send = all(node.metadata.labels.get(placement.ARCH_LABEL, own_arch) == own_arch for node in nodes)
        image = entry.tools_image or ("" if can_send and sys.platform == "linux" else entry.image)
        return "" if image == containers.job.image else image

    async def _try_to_create(self, turn: Turn) -> float | None:
        """Return how long to wait before the next step."""
        session = self._session
        if session.is_paused:
            session.report_waiting(WAITING_WHILE_PAUSED)
            return None
        if not turn.may_create_pod:
            return None
        self._cluster.check_watches()
        self._placement = self._place()
        try:
            containers = await self._evaluate_containers()
            builder = PodBuilder(
                session.spec, self._cluster.entry, containers, self._placement, self._tools_image(containers)
            )
            await self._job_pod.create(builder)
            self._created_at = time.monotonic()
        except ApiError as error:
            turn.report(Waiting("room in the namespace's quota", refusals.full_quota(error)))
            self._refusals += 1
            if containers.has_secrets:  # they may have changed by the next try
                await self._job_pod.remove()
            return backoff(self._refusals, _LONGEST_QUOTA_PAUSE)
        except MachineError:
            raise
        except StokerError as error:
            session.fail_job(str(error))
        return 0 if self._job_pod.followed else _RECHECK_SECONDS

    async def _check_pending(self, pod: Pod, turn: Turn) -> float | None:
        """Look at a pod that has no node, and delete it if it is to be made again. Return how long to wait."""
        cluster = self._cluster
        cluster.check_watches()
        if not (condition := pod.condition("PodScheduled", "False")):
            is_overdue = time.monotonic() > self._created_at + _WATCH_DELAY
            if is_overdue and not await cluster.fetch_pod(pod.name):  # it came and went while the watch was broken
                await self._job_pod.remove()
            return _RECHECK_SECONDS
        if condition.reason == "SchedulingGated":
            turn.report(Waiting("the cluster's queue to admit it"))
            return _RECHECK_SECONDS
        current = self._place()
        if not turn.has_come or current != (self._placement or current):
            await self._job_pod.remove()
            return 0
        if not cluster.entry.autoscaling and not cluster.hides_nodes:
            placement.check_schedulable(self._session.spec, pod, cluster.pool_nodes())
        turn.report(Waiting("a node with room for it", one_line(condition.message).partition(". ")[0]))
        return _RECHECK_SECONDS
