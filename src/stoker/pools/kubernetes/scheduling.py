"""Gets a launch a pod on a node, and says what the job waits for meanwhile."""

import re
import sys
import time
from http import HTTPStatus

import msgspec

from stoker.errors import MachineError, StokerError
from stoker.gpu.inventory import cpu_architecture
from stoker.pools.base.remote_shell import UnreachableError
from stoker.pools.kubernetes import job_containers, placement, pod_status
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
from stoker.protocol.spec import Payload
from stoker.retry import backoff
from stoker.wording import one_line

_RECHECK_SECONDS = 2
_LONGEST_QUOTA_PAUSE = 5
_SECRETS_SECONDS = 600
"""After this a job's secrets are fetched again, since its token expires."""
_QUOTA_IS_FULL = re.compile(r"(?:exceeded quota|status unknown for quota): .*")
"""The API gives this refusal no code of its own."""


def _request_of(spec: Payload) -> bytes:
    """Return a value that is the same for jobs that compete for the same nodes."""
    runner = spec.runner
    limits = runner.entry.cpus, runner.entry.memory_gib, runner.entry.exclusive
    return msgspec.json.encode([runner.requirements, runner.cpu, limits, spec.machine, spec.avoid_machines])


class PodScheduling:
    """A launch's wait for its turn, for room in the quota, and for a node."""

    def __init__(self, job_pod: JobPod) -> None:
        self._job_pod = job_pod
        self._cluster = job_pod.cluster
        self._session = job_pod.session
        self._placement: Placement | None = None
        self._containers: tuple[JobContainers, float] | None = None
        self._refusals = 0

    async def run(self) -> None:
        """Return once the pod has a node or has ended, or the launch has ended."""
        job_pod, session, cluster = self._job_pod, self._session, self._cluster
        turn = cluster.lines.join(
            _request_of(session.spec), session.spec.priority, job_pod.wake, session.report_waiting
        )
        last_contact = time.monotonic()
        try:
            while not session.has_ended:
                pod = job_pod.followed.pod if job_pod.followed else None
                if pod and (pod.spec.node_name or pod_status.has_ended(pod)):
                    return
                turn.set_has_pod(pod is not None)
                pause: float | None = _RECHECK_SECONDS
                try:
                    pause = await (self._check_pending(pod, turn) if pod else self._try_to_create(turn))
                except NoNodeNowError as error:
                    if not cluster.context.waits_for_machines:
                        raise
                    turn.report(Waiting("a node that takes jobs", error.message))
                except UnreachableError as error:
                    if time.monotonic() > last_contact + session.patience and not cluster.context.waits_for_machines:
                        raise
                    turn.report(Waiting("the cluster to answer", error.message))
                    await job_pod.wait(pause)
                    continue
                await job_pod.wait(pause)
                last_contact = time.monotonic()
        finally:
            turn.leave()

    def _place(self) -> Placement:
        cluster = self._cluster
        if cluster.pods.error or (cluster.nodes.error and not cluster.hides_nodes):
            raise UnreachableError(str(cluster.pods.error or cluster.nodes.error))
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
        self._placement = self._place()
        try:
            containers = await self._evaluate_containers()
            builder = PodBuilder(
                session.spec, self._cluster.entry, containers, self._placement, self._tools_image(containers)
            )
            await self._job_pod.create(builder)
        except ApiError as error:
            if error.code != HTTPStatus.FORBIDDEN or not (full := _QUOTA_IS_FULL.search(error.message)):
                raise MachineError(f"the cluster refuses its pod: {error.message}", error.hint) from None
            turn.report(Waiting("room in the namespace's quota", full[0]))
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
        if not (condition := pod.condition("PodScheduled", "False")):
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
