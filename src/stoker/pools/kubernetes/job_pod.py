"""The pod that a launch has at present, from its creation to its deletion."""

import asyncio
import logging
import os
from contextlib import ExitStack, suppress
from http import HTTPStatus

import msgspec

from stoker.pools.base.session import AgentSession
from stoker.pools.kubernetes.api import ApiError
from stoker.pools.kubernetes.cluster import Cluster, FollowedPod
from stoker.pools.kubernetes.manifest import PodBuilder
from stoker.pools.kubernetes.objects import PODS, SECRETS, Pod
from stoker.pools.kubernetes.owners import Owner

_REMOVAL_SECONDS = 15

log = logging.getLogger(__name__)


class PodState(msgspec.Struct, frozen=True):
    """What is stored about a launch. It is saved before the pod is created, so that no pod goes unrecorded."""

    pod: str = ""
    has_secret: bool = False
    owner: Owner | None = None


class JobPod:
    """Use it as a context manager. The end of the block leaves the pod as it is."""

    def __init__(self, cluster: Cluster, session: AgentSession) -> None:
        self.cluster = cluster
        self.session = session
        self.followed: FollowedPod | None = None
        self._state = session.load_state(PodState)
        self._owners = cluster.owners_for(session.spec)
        self._changed = asyncio.Event()
        self._held = ExitStack()

    def __enter__(self) -> "JobPod":
        self._session_end = asyncio.create_task(self.session.wait_until_ended())
        self._session_end.add_done_callback(lambda _: self.wake())
        if self._state.owner:
            self._held.enter_context(self._owners.keeping(self._state.owner))
        return self

    def __exit__(self, *_: object) -> None:
        self._session_end.cancel()
        self._held.close()

    @property
    def name(self) -> str:
        return self._state.pod

    def wake(self) -> None:
        self._changed.set()

    async def wait(self, timeout: float | None) -> None:
        """Wait until the pod changes, the launch ends, or `wake` is called."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()
        self._changed.clear()

    def _save(self, state: PodState) -> None:
        if state != self._state:
            self._state = state
            self.session.save_state(state)

    def _follow(self, pod: Pod) -> None:
        self.followed = self._held.enter_context(self.cluster.following(pod, self.wake))

    async def find(self) -> None:
        """Follow the pod that was created before a restart, if it still exists."""
        if self.name and not self.followed and (pod := await self.cluster.fetch_pod(self.name)):
            self._follow(pod)

    async def _post(self, path: str, body: object) -> bytes:
        """Return nothing if the object exists, as it does if the answer to an earlier try was lost."""
        try:
            return await self.cluster.api.request("POST", path, body, fieldValidation="Strict")
        except ApiError as error:
            if error.code != HTTPStatus.CONFLICT:
                raise
            return b""

    async def create(self, builder: PodBuilder) -> None:
        """Create the pod and its Secret. After an error, or if there is still no pod, this may be called again."""
        owner = await self._owners.for_new_pod()
        self._held.close()
        self._held.enter_context(self._owners.keeping(owner))
        name = self.name or f"stoker-{self.session.key[:12]}-{os.urandom(2).hex()}"
        pod, secret = builder.pod(name, owner), builder.secret(name, owner)
        self._save(PodState(name, bool(secret), owner))
        if secret:
            await self._post(SECRETS, secret)
        if created := await self._post(PODS, pod):
            log.info("%s: created the pod %s", self.session, name)
            self._follow(msgspec.json.decode(created, type=Pod))
        else:
            await self.find()

    async def remove(self) -> None:
        """Delete the pod, and wait a while for it to go, so that its GPUs are free when the job is released."""
        if self.name:
            removal = self.cluster.remove(self.name, self._state.has_secret)
            await asyncio.wait([removal], timeout=1 if self.cluster.pods.error else _REMOVAL_SECONDS)
            self._held.close()
            self.followed = None
            self._save(PodState())
