"""Takes one launch through the cluster: gets it a pod, runs the job there, and deletes the pod."""

import asyncio
import time

from msgspec.structs import replace

from stoker.config.labels import GpuRequirements
from stoker.errors import MachineError, StokerError
from stoker.pools.base.lifecycle import State
from stoker.pools.base.remote_shell import UnreachableError
from stoker.pools.kubernetes import pod_status
from stoker.pools.kubernetes.cluster import FollowedPod
from stoker.pools.kubernetes.job_pod import JobPod
from stoker.pools.kubernetes.manifest import IGNORED_ANNOTATION
from stoker.pools.kubernetes.node_gpus import RESOURCES
from stoker.pools.kubernetes.objects import Pod
from stoker.pools.kubernetes.scheduling import PodScheduling
from stoker.pools.kubernetes.shell import PodGateway, WrongUserError
from stoker.pools.kubernetes.startup import PodStartup
from stoker.protocol.events import Finished, JobEvent, Waiting
from stoker.protocol.lost_jobs import AgentGone, Loss, NodeLost, PodEnded
from stoker.protocol.spec import Payload

_POD_TRIES = 5
"""How many of a launch's pods the cluster may take away before the job starts."""
_STATUS_DELAY = 3
"""How many seconds after its agent a pod may be seen to end."""
_LEAST_CONNECT_SECONDS = 30
_OUT_OF_MEMORY = "its pod ran out of memory; raise the runner's 'memory_gib', or the limit in the pool's 'pod'"


def _spec_for_pod(spec: Payload, pod: Pod) -> Payload:
    """The pod is the job's sandbox and enforces its CPU limit. Nothing in it lasts, and steps get its variables."""
    runner, need = spec.runner, spec.runner.requirements
    granted = int(sum(map(pod.requested, RESOURCES.values())))
    need = replace(need, count=need.count or granted) if granted and not need.optional else GpuRequirements()
    entry = replace(runner.entry, sandbox=False, network="host", cpus=None, exclusive=False)
    return replace(
        spec,
        runner=replace(runner, requirements=need, entry=entry, warm_caches=None),
        options=replace(spec.options, rented=True, in_image=True, in_pod=True),
        image_digests={
            pod.image_of(one.name): one.image_id.rpartition("@")[2] for one in pod.status.container_statuses
        },
        inherited_variables=None,
    )


class PodLaunch:
    """Does `PoolBackend.run` for one launch."""

    def __init__(self, job_pod: JobPod) -> None:
        self._job_pod = job_pod
        self._cluster = job_pod.cluster
        self._session = job_pod.session
        self._has_passed = False
        self._session.on_event = self._on_event

    def _on_event(self, event: JobEvent) -> None:
        self._has_passed |= isinstance(event, Finished) and event.conclusion == "success"

    async def run(self) -> Loss | None:
        """A pod that is taken away before the job has started is replaced, which does not use up the job's retry."""
        session, loss = self._session, None
        for _ in range(_POD_TRIES):
            if loss:
                session.add_to_job_log(f"The job gets another pod, since {loss.describe()}")
            try:
                loss = await self._run_in_one_pod()
            except Exception as error:
                await self._job_pod.remove()
                if isinstance(error, StokerError) and session.has_ended and not session.has_agent:
                    return None  # it was cancelled or recalled meanwhile
                raise
            await self._job_pod.remove()
            if session.has_agent or session.has_ended or not loss:
                break
        return loss

    async def _reach_cluster(self) -> None:
        """Start the watches, and find the pod that the launch had before a restart."""
        cluster, session = self._cluster, self._session
        while not session.has_ended:
            try:
                await cluster.start()
                await self._job_pod.find()
            except UnreachableError as error:
                if not cluster.context.waits_for_machines and not session.has_agent:
                    raise
                session.report_waiting(Waiting("the cluster to answer", error.message))
                await self._job_pod.wait(2)
            else:
                return

    async def _run_in_one_pod(self) -> Loss | None:
        session, job_pod = self._session, self._job_pod
        await self._reach_cluster()
        if not session.has_agent:
            await PodScheduling(job_pod).run()
            if job_pod.followed:
                await PodStartup(job_pod).run(job_pod.followed)
        if session.has_ended:
            return None
        if not (followed := job_pod.followed):
            return PodEnded(job_pod.name, "", "was deleted while Stoker was away")
        return self._explain_end(followed.pod) if self._is_lost(followed.pod) else await self._run_job(followed)

    def _is_lost(self, pod: Pod) -> bool:
        """A job that has started is given the pool's patience for its node to come back."""
        is_stranded = not self._session.has_agent and self._cluster.has_lost(pod.spec.node_name)
        return is_stranded or pod_status.has_ended(pod)

    async def _wait_until_lost(self, followed: FollowedPod) -> None:
        while not self._is_lost(followed.pod):
            await self._job_pod.wait(5)

    async def _talk_to_agent(self, gateway: PodGateway, node: str) -> Loss | None:
        deadline = time.monotonic() + max(_LEAST_CONNECT_SECONDS, self._session.patience)
        while True:
            try:
                return await gateway.run_job(self._session, node)
            except WrongUserError as error:
                self._session.fail_job(error.message)
                return None
            except UnreachableError as error:
                if time.monotonic() > deadline:
                    raise MachineError(f"cannot reach its pod on {node}: {error.message}") from None
                self._session.report_waiting(Waiting("its pod to answer", error.message))
                if await self._session.wait_until_ended(1):
                    return None

    async def _run_job(self, followed: FollowedPod) -> Loss | None:
        session, cluster, pod = self._session, self._cluster, followed.pod
        session.set_machine(node := pod.spec.node_name)
        if not session.has_agent:
            session.add_to_job_log(f"The job runs in {pod.job_image}, as the pod {cluster.api.namespace}/{pod.name}")
            if ignored := pod.metadata.annotations.get(IGNORED_ANNOTATION):
                session.annotate("notice", f"In a pod, only the pool's 'pod' table can give a container {ignored}")
        gateway = PodGateway(cluster.api, pod, cluster.unusable_pythons, cluster.context.home, session.patience)
        original_spec, session.spec = session.spec, _spec_for_pod(session.spec, pod)
        talk = asyncio.create_task(self._talk_to_agent(gateway, node))
        lost = asyncio.create_task(self._wait_until_lost(followed))
        try:
            await asyncio.wait((talk, lost), return_when=asyncio.FIRST_COMPLETED)
            if not lost.done() and (talk.exception() or talk.result()):
                await asyncio.wait([lost], timeout=_STATUS_DELAY)
            if session.state is State.RELEASED and (self._has_passed or session.was_cancelled):
                return None
            if lost.done() or (session.state is State.TIMED_OUT and cluster.has_lost(node)):
                return self._explain_end(followed.pod)
            loss = talk.result()
            return PodEnded(pod.name, node, "lost its agent") if isinstance(loss, AgentGone) else loss
        finally:
            session.spec = original_spec
            lost.cancel()
            talk.cancel()
            await asyncio.gather(talk, lost, return_exceptions=True)
            await gateway.close()

    def _explain_end(self, pod: Pod) -> Loss | None:
        """Return the loss of a job whose pod or node has gone, or None if the job is at fault."""
        node = pod.spec.node_name
        if pod_status.is_out_of_memory(pod):
            self._session.fail_job(_OUT_OF_MEMORY)
            return None
        if cause := pod_status.disruption(pod):
            return PodEnded(pod.name, node, cause)
        if not pod_status.has_ended(pod):
            return NodeLost(pod.name, node)
        if self._session.has_agent:
            return PodEnded(pod.name, node, f"stopped, since {pod_status.own_end(pod)}")
        raise MachineError(f"its pod did not start, since {pod_status.own_end(pod)}")
