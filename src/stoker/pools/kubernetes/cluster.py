"""What all the jobs of one pool share: the connection to the cluster, and what is known of its nodes and pods."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

import msgspec
from msgspec.structs import replace

from stoker.config.pools import KubernetesPoolConfig
from stoker.errors import MachineError
from stoker.pools.base.remote_shell import UnreachableError
from stoker.pools.kubernetes.api import ApiClient, ApiError
from stoker.pools.kubernetes.objects import (
    EVENTS,
    MANAGED_BY,
    NODES,
    OWN_LABELS,
    PODS,
    SECRETS,
    Event,
    Node,
    ObjectList,
    Pod,
)
from stoker.pools.kubernetes.owners import PodOwners
from stoker.pools.kubernetes.placement import operator_rules
from stoker.pools.kubernetes.turns import Lines
from stoker.pools.kubernetes.watch import Watch
from stoker.pools.pool import PoolContext
from stoker.protocol.spec import GitHubRunnerSpec, Payload
from stoker.retry import RetryRule, retry

_KUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_PENDING_FOR_OTHERS = 100
"""An autoscaler and Kueue act on the pods that wait, so they must see them."""
_TIME_TO_STOP = 60
_UNTIL_DONE = RetryRule((MachineError,), tries=sys.maxsize, longest_pause=4)


class FollowedPod:
    """The latest state of one pod. It is kept after the pod is gone, since it tells why."""

    def __init__(self, pod: Pod, on_change: Callable[[], None]) -> None:
        self.pod = pod
        self._on_change = on_change

    def update(self, pod: Pod, is_gone: bool) -> None:
        if is_gone:
            pod = replace(pod, metadata=replace(pod.metadata, deletion_timestamp="gone"))
        self.pod = pod
        self._on_change()


class Cluster:
    def __init__(self, name: str, entry: KubernetesPoolConfig, context: PoolContext) -> None:
        self.name = name
        self.entry = entry
        self.context = context
        self.api = ApiClient(entry)
        selector = f"{MANAGED_BY}={OWN_LABELS[MANAGED_BY]}"
        self.pods = Watch(self.api, PODS, Pod, self._on_pod_change, labelSelector=selector)
        self.nodes = Watch(self.api, NODES, Node)
        self._owners: dict[float, PodOwners] = {}
        is_for_others = entry.autoscaling or _KUEUE_LABEL in str(entry.pod.get("metadata"))
        self.lines = Lines(entry.max_pending or (_PENDING_FOR_OTHERS if is_for_others else 1))
        self.unusable_pythons: set[str] = set()
        self.unreachable_since: float | None = None
        self.outages: dict[bytes, float | None] = {}
        """For each kind of hardware that a job has found here, since when none of it takes jobs."""
        self._followed: dict[str, FollowedPod] = {}
        self._removals: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Start the watches if necessary, and wait for their first answers. Raise if pods were never listed."""
        await asyncio.gather(self.pods.start(), self.nodes.start())
        if self.pods.error and not self.pods.was_listed:
            raise self.pods.error.with_traceback(None)

    @property
    def hides_nodes(self) -> bool:
        """Whether this user may not list the nodes, so that only the scheduler can tell what fits."""
        error = self.nodes.error
        return not self.nodes.was_listed and isinstance(error, ApiError) and error.code == HTTPStatus.FORBIDDEN

    def check_watches(self) -> None:
        """Raise UnreachableError if what is known of the cluster may be out of date."""
        if error := self.pods.error or (None if self.hides_nodes else self.nodes.error):
            raise UnreachableError(error.message, error.hint)

    def pool_nodes(self) -> list[Node]:
        """Return the nodes that the pool's `pod` selects."""
        return list(filter(operator_rules(self.name, self.entry).selects, self.nodes.objects.values()))

    def has_lost(self, node: str) -> bool:
        known = self.nodes.objects.get(node)
        return bool(node) and self.nodes.was_listed and not self.nodes.error and not (known and known.is_ready)

    def _on_pod_change(self, pod: Pod, is_gone: bool) -> None:
        if followed := self._followed.get(pod.name):
            followed.update(pod, is_gone)
        if is_gone:  # it may have used up a quota
            self.lines.wake_fronts()

    @contextmanager
    def following(self, pod: Pod, on_change: Callable[[], None]) -> Iterator[FollowedPod]:
        followed = self._followed[pod.name] = FollowedPod(self.pods.objects.get(pod.name, pod), on_change)
        try:
            yield followed
        finally:
            del self._followed[pod.name]

    async def fetch_pod(self, name: str) -> Pod | None:
        """Return a pod, and ask the API server only if the watch has not shown it."""
        try:
            known = self.pods.objects.get(name)
            return known or msgspec.json.decode(await self.api.request("GET", f"{PODS}/{name}"), type=Pod)
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def last_warning(self, pod: Pod) -> Event | None:
        """Some problems, such as a volume that cannot be mounted, show only in events."""
        with suppress(MachineError):
            selector = f"involvedObject.uid={pod.metadata.uid},type=Warning,reason!=FailedScheduling"
            data = await self.api.request("GET", EVENTS, fieldSelector=selector)
            return next(reversed(msgspec.json.decode(data, type=ObjectList[Event]).items), None)
        return None

    async def read_log(self, pod: Pod, container: str, lines: int) -> str:
        with suppress(MachineError):
            query = {"container": container, "tailLines": str(lines), "limitBytes": str(1000 * lines)}
            return (await self.api.request("GET", f"{PODS}/{pod.name}/log", **query)).decode(errors="replace")
        return ""

    def owners_for(self, spec: Payload) -> PodOwners:
        seconds = spec.timeout if isinstance(spec, GitHubRunnerSpec) else 0
        if seconds not in self._owners:
            self._owners[seconds] = PodOwners(
                self.api, self.entry.patience, self.context.resumes_after_restart, seconds
            )
        return self._owners[seconds]

    def remove(self, name: str, has_secret: bool) -> asyncio.Task[None]:
        """Delete a pod and its Secret in the background. The task ends when the pod is gone."""
        task = asyncio.create_task(self._remove(name, has_secret))
        self._removals.add(task)
        task.add_done_callback(self._removals.discard)
        return task

    async def _delete(self, path: str, **query: str) -> None:
        await retry(lambda: self.api.delete(path, **query), _UNTIL_DONE)

    async def _remove(self, name: str, has_secret: bool) -> None:
        """Give up after the pool's patience. By then, an API server that is away has let the pod's owner expire."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.entry.patience + _TIME_TO_STOP):
                await self._delete(f"{PODS}/{name}")
                if has_secret:
                    await self._delete(f"{SECRETS}/{name}")
                while (pod := self.pods.objects.get(name)) and not self.has_lost(pod.spec.node_name):
                    await asyncio.sleep(0.05)
                if pod:  # Kubernetes would wait for ever for its node to confirm that it has stopped
                    await self._delete(f"{PODS}/{name}", gracePeriodSeconds="0")

    async def close(self, has_running_jobs: bool) -> None:
        for task in self._removals:
            task.cancel()
        await asyncio.gather(*self._removals, return_exceptions=True)
        closing = (owners.close(has_running_jobs) for owners in self._owners.values())
        await asyncio.gather(self.pods.close(), self.nodes.close(), *closing)
        await self.api.close()
