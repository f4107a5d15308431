"""Follows a pod from the moment that it has a node until its job can start."""

import re
import time

from stoker.errors import MachineError
from stoker.masking.masker import Masker
from stoker.pools.kubernetes import pod_status
from stoker.pools.kubernetes.cluster import FollowedPod
from stoker.pools.kubernetes.job_pod import JobPod
from stoker.pools.kubernetes.manifest import SERVICE_ANNOTATION
from stoker.pools.kubernetes.objects import Pod
from stoker.pools.kubernetes.pod_status import StartProblem
from stoker.protocol import job_api
from stoker.protocol.events import Waiting
from stoker.wording import format_duration, one_line

_PROBLEM_SECONDS = 15
"""How long an image or a volume may be missing. The kubelet tries again within that time."""
_FIRST_LOOK_AT_EVENTS = 10
_LONGEST_PAUSE = 60
_MISSING_VOLUME = re.compile(r"MountVolume.*(not found|hostPath type check failed)")
_LOG_LINES = 50


def _services(pod: Pod) -> dict[str, str]:
    """Return the names of the job's services, by their containers."""
    named = {one.name: pod.metadata.annotations.get(SERVICE_ANNOTATION + one.name) for one in pod.spec.containers}
    return {container: service for container, service in named.items() if service}


async def _check_services(job_pod: JobPod, pod: Pod) -> None:
    """As on GitHub, a service that has ended fails the job only if it has a health check."""
    session = job_pod.session
    checked = {one.name for one in pod.spec.containers if one.startup_probe}
    for container, service in _services(pod).items():
        if not (ended := pod.container(container).state.terminated):
            continue
        masker = Masker((await session.call(job_api.GetCredentials(), job_api.Credentials)).masks)
        for line in masker.text(await job_pod.cluster.read_log(pod, container, _LOG_LINES)).splitlines():
            session.add_to_job_log(f"{service}: {line}")
        how = f"could not start: {one_line(ended.message)}" if ended.reason == "StartError" else ""
        if container in checked:
            how = how or f"did not become healthy, and ended with exit code {ended.exit_code}; see its log"
            session.fail_job(masker.text(f"the service '{service}' {how}"))
            return
        how = how or f"has ended with exit code {ended.exit_code}"
        session.annotate("warning", masker.text(f"The service '{service}' {how}"))


class PodStartup:
    def __init__(self, job_pod: JobPod) -> None:
        self._job_pod = job_pod
        self._cluster = job_pod.cluster
        self._session = job_pod.session
        self._began = time.monotonic()
        self._next_look = float(_FIRST_LOOK_AT_EVENTS)
        self._problem_since: float | None = None
        self._warning = ""

    @property
    def _waited(self) -> float:
        return time.monotonic() - self._began

    def _note_problem(self, problem: StartProblem) -> None:
        entry = self._cluster.entry
        if self._problem_since is None:
            self._problem_since, self._warning = self._waited, problem.message
        if problem.is_bad_name and problem.image not in (entry.image, entry.tools_image):
            self._session.fail_job(problem.message)
        elif problem.is_bad_name or self._waited > self._problem_since + _PROBLEM_SECONDS:
            raise MachineError(self._warning)

    async def _look_at_events(self, pod: Pod) -> None:
        self._next_look = self._waited + min(self._waited, _LONGEST_PAUSE)
        event = await self._cluster.last_warning(pod)
        self._warning = one_line(event.message)[:500] if event else ""
        # The event stays after a volume has appeared, and the pod then gets its sandbox.
        is_missing = pod.condition("PodReadyToStartContainers", "False") and _MISSING_VOLUME.search(self._warning)
        if is_missing and self._waited > _PROBLEM_SECONDS:
            raise MachineError(f"its pod cannot start: {self._warning}", "check the volumes in the pool's 'pod'")

    async def run(self, followed: FollowedPod) -> None:
        """Also return if the pod, its node or the launch has ended. Raise MachineError if the pod will not start."""
        session, cluster, node = self._session, self._cluster, followed.pod.spec.node_name
        while not session.has_ended and not pod_status.has_ended(pod := followed.pod) and not cluster.has_lost(node):
            if pod_status.is_ready(pod, list(_services(pod))):
                await _check_services(self._job_pod, pod)
                return
            if self._waited > (limit := cluster.entry.start_timeout):
                hint = self._warning or "for a large image, raise the pool's 'start_timeout'"
                raise MachineError(f"its pod did not start on {node} in {format_duration(limit)}", hint)
            what = "its services to be healthy" if pod.status.phase == "Running" else "its pod to start"
            session.report_waiting(Waiting(what, ": ".join(filter(None, [f"{pod.name} on {node}", self._warning]))))
            if problem := pod_status.start_problem(pod):
                self._note_problem(problem)
            elif self._waited > self._next_look and pod.status.phase == "Pending":
                await self._look_at_events(pod)
            await self._job_pod.wait(1)
