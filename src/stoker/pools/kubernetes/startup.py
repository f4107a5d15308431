"""Follows a pod from the moment that it has a node until its job can start."""

import time

from stoker.errors import MachineError
from stoker.masking.masker import Masker
from stoker.pools.kubernetes import pod_status
from stoker.pools.kubernetes.cluster import FollowedPod
from stoker.pools.kubernetes.job_pod import JobPod
from stoker.pools.kubernetes.manifest import SERVICE_ANNOTATION
from stoker.pools.kubernetes.objects import Pod
from stoker.protocol import job_api
from stoker.protocol.events import Waiting
from stoker.wording import format_duration, one_line

_PROBLEM_SECONDS = 15
"""How long an image may fail to be pulled. The kubelet tries a second time within it."""
_FIRST_LOOK_AT_EVENTS = 10
_WARNING_SECONDS = 60
"""How long a pod may be stuck behind a volume that cannot be mounted."""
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


async def wait_until_ready(job_pod: JobPod, followed: FollowedPod) -> None:
    """Also return if the pod, its node or the launch has ended. Raise MachineError if the pod will not start."""
    session, cluster, node = job_pod.session, job_pod.cluster, followed.pod.spec.node_name
    began, next_look, problem_since, warning = time.monotonic(), float(_FIRST_LOOK_AT_EVENTS), None, ""
    while not session.has_ended and not pod_status.has_ended(pod := followed.pod) and not cluster.has_lost(node):
        if pod_status.is_ready(pod, list(_services(pod))):
            await _check_services(job_pod, pod)
            return
        waited = time.monotonic() - began
        if problem := pod_status.start_problem(pod):
            warning, is_certain = problem
            problem_since = waited if problem_since is None else problem_since
            if is_certain or waited > problem_since + _PROBLEM_SECONDS:
                raise MachineError(warning)
        elif waited > next_look and pod.status.phase == "Pending":
            next_look = waited + min(waited, _WARNING_SECONDS)
            event = await cluster.last_warning(pod)
            warning = one_line(event.message)[:500] if event else ""
            has_no_sandbox = pod.condition("PodReadyToStartContainers", "False") and not followed.is_gone
            if event and event.reason == "FailedMount" and has_no_sandbox and waited > _WARNING_SECONDS:
                raise MachineError(
                    f"its pod cannot start on {node}: {warning}", "check the volumes in the pool's 'pod'"
                )
        if waited > cluster.entry.start_timeout:
            message = f"its pod did not start on {node} in {format_duration(cluster.entry.start_timeout)}"
            raise MachineError(message, warning or "for a large image, raise the pool's 'start_timeout'")
        what = "its services to be healthy" if pod.status.phase == "Running" else "its pod to start"
        session.report_waiting(Waiting(what, ": ".join(filter(None, [f"{pod.name} on {node}", warning]))))
        await job_pod.wait(1)
