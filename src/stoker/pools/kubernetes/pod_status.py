"""Reads from a pod's status why it has not started, or why it has ended. No I/O."""

import re
from typing import NamedTuple

from stoker.pools.kubernetes.objects import JOB_CONTAINER, Pod, StateDetails
from stoker.wording import one_line

_DISRUPTIONS = {
    "EvictionByEvictionAPI": "was evicted, as when its node is drained",
    "PreemptionByScheduler": "was pre-empted by a pod with a higher priority",
    "DeletionByTaintManager": "was evicted by a taint of its node",
    "DeletionByPodGC": "was deleted, since its node is gone",
}
_BAD_NAME = ("InvalidImageName", "ErrImageNeverPull")
_MAY_NOT_START = ("ErrImagePull", "ImagePullBackOff", "CreateContainerError", "CreateContainerConfigError")
_REGISTRY_REFUSES = re.compile(r"not found|manifest unknown|denied|unauthorized|no match for platform", re.I)


def _with_details(text: str, *details: str) -> str:
    return ": ".join(filter(None, [text, *(one_line(detail)[-500:] for detail in details)]))


def has_ended(pod: Pod) -> bool:
    return bool(pod.metadata.deletion_timestamp or pod.has_finished or pod.container(JOB_CONTAINER).state.terminated)


def is_ready(pod: Pod, services: list[str]) -> bool:
    """Return whether the job can start: its container runs, and each service is healthy or has ended."""
    states = map(pod.container, services)
    return bool(pod.container(JOB_CONTAINER).state.running) and all(one.ready or one.state.terminated for one in states)


def is_out_of_memory(pod: Pod) -> bool:
    ended = pod.container(JOB_CONTAINER).state.terminated
    return ended is not None and ended.reason == "OOMKilled"


def disruption(pod: Pod) -> str:
    """Return what the cluster did to a pod, in words that follow its name, or nothing if the pod ended by itself."""
    if target := pod.condition("DisruptionTarget", "True") or pod.condition("TerminationTarget", "True"):  # Kueue's
        return _DISRUPTIONS.get(target.reason) or _with_details("was evicted", target.message or target.reason)
    if pod.status.reason:
        return _with_details("was ended by its node", pod.status.reason, pod.status.message)
    return "was deleted" if pod.metadata.deletion_timestamp else ""


def _describe_end(pod: Pod, container: str, ended: StateDetails) -> str:
    what = "could not start" if ended.reason == "StartError" else f"ended with exit code {ended.exit_code}"
    return _with_details(f"the container '{container}' of the image {pod.image_of(container)} {what}", ended.message)


def own_end(pod: Pod) -> str:
    """Describe the end of the job's container, or of an init container that failed."""
    for status in pod.status.init_container_statuses:
        if (ended := status.state.terminated) and ended.exit_code:
            return _describe_end(pod, status.name, ended)
    ended = pod.container(JOB_CONTAINER).state.terminated
    return _describe_end(pod, JOB_CONTAINER, ended) if ended else "it ended"


class StartProblem(NamedTuple):
    image: str
    message: str
    is_bad_name: bool
    """Whether the image is known not to exist, or not for this user."""


def start_problem(pod: Pod) -> StartProblem | None:
    """Return why a container has not started, if Kubernetes has tried and failed."""
    for status in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        if (waiting := status.state.waiting) and waiting.reason in (*_BAD_NAME, *_MAY_NOT_START):
            verb = "pull" if "Image" in waiting.reason else "start"
            image = pod.image_of(status.name)
            is_bad = waiting.reason in _BAD_NAME or (verb == "pull" and bool(_REGISTRY_REFUSES.search(waiting.message)))
            return StartProblem(image, _with_details(f"cannot {verb} the image {image}", waiting.message), is_bad)
    return None
