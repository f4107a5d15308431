"""Makes the cluster itself delete the pods of an engine that has gone.

An engine's pods are owned by a Kubernetes Job that runs nothing and has a deadline. The engine keeps moving that
deadline. Once it passes, the Job fails and is deleted, and Kubernetes deletes all that it owned, pending or not. This
takes one request at each interval, however many pods there are.

GitHub's runner finishes its job without an engine. Such pods have owners with a far later deadline, and end by
themselves once they have no agent.
"""

import asyncio
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

import msgspec

from stoker.errors import MachineError
from stoker.pools.kubernetes.api import ApiClient, ApiError
from stoker.pools.kubernetes.objects import JOBS, OWN_LABELS, ApiObject

# It never runs. These settings only keep Pod Security Admission from warning about it.
_TEMPLATE = {
    "restartPolicy": "Never",
    "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    "containers": [
        {
            "name": "none",
            "image": "none",
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
    ],
}

_KEEP_UNUSED_SECONDS = 8
"""How long an owner with no pod is kept for the next job."""

log = logging.getLogger(__name__)


class Owner(msgspec.Struct, frozen=True):
    name: str
    uid: str
    created_at: float

    @property
    def path(self) -> str:
        return f"{JOBS}/{self.name}"

    @property
    def reference(self) -> dict[str, str]:
        """It does not name the Job as the controller, so Kueue and `kubectl drain` see a plain pod."""
        return {"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": self.uid}


class PodOwners:
    """The owner of an engine's new pods, and the owners of those that it has taken over after a restart."""

    def __init__(self, api: ApiClient, patience: float, outlives_engine: bool, more_seconds: float) -> None:
        """The pods outlast their engine by `patience`, and by `more_seconds` after that."""
        self._api = api
        self._interval = max(1, patience / 5)
        self._term = patience + self._interval + more_seconds
        self._outlives_engine = outlives_engine
        self._current: Owner | None = None
        self._current_ends_at = 0.0
        self._holders: Counter[Owner] = Counter()
        self._creating = asyncio.Lock()
        self._unused: set[Owner] = set()
        self._is_review_due = asyncio.Event()
        self._renewer = asyncio.create_task(self._renew_regularly())

    async def for_new_pod(self) -> Owner:
        async with self._creating:
            if not self._current or time.time() > self._current_ends_at:
                self._current = await self._create()
                self._current_ends_at = self._current.created_at + self._term
                if not self._outlives_engine:
                    self._api.delete_if_killed(f"{self._current.path}?propagationPolicy=Background")
            return self._current

    async def _create(self) -> Owner:
        name, now = f"stoker-{os.urandom(5).hex()}", time.time()
        spec = {
            "parallelism": 0,
            "activeDeadlineSeconds": math.ceil(self._term) + 1,
            "ttlSecondsAfterFinished": 0,
            "template": {"spec": _TEMPLATE},
        }
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "labels": OWN_LABELS}, "spec": spec}
        created = msgspec.json.decode(await self._api.request("POST", JOBS, job), type=ApiObject)
        return Owner(name, created.metadata.uid, now)

    @contextmanager
    def keeping(self, owner: Owner) -> Iterator[None]:
        """Keep an owner alive during the block."""
        if owner != self._current and not self._holders[owner]:
            self._is_review_due.set()  # it was taken over, and may be about to expire
        self._holders[owner] += 1
        self._unused.discard(owner)
        try:
            yield
        finally:
            self._holders -= Counter([owner])
            if not self._holders[owner]:
                self._unused.add(owner)
                asyncio.get_running_loop().call_later(_KEEP_UNUSED_SECONDS, self._review_if_unused, owner)

    def _review_if_unused(self, owner: Owner) -> None:
        if owner in self._unused:
            self._is_review_due.set()

    async def _renew_regularly(self) -> None:
        pause = self._interval
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._is_review_due.wait()
            self._is_review_due.clear()
            await self._delete_unused()
            results = await asyncio.gather(*map(self._renew, self._holders))
            pause = self._interval if all(results) else min(2, self._interval)

    async def _renew(self, owner: Owner) -> bool:
        """Move an owner's deadline. Return False if that must be tried again."""
        ends_at = time.time() + self._term
        seconds = math.ceil(ends_at - owner.created_at) + 1  # Kubernetes rounds the Job's start down
        try:
            await self._api.request("PATCH", owner.path, {"spec": {"activeDeadlineSeconds": seconds}})
        except MachineError as error:
            log.info("cannot renew the Job %s: %s", owner.name, error)
            if not isinstance(error, ApiError) or error.code != HTTPStatus.NOT_FOUND:
                return False
            ends_at = 0
        if owner == self._current:
            self._current_ends_at = ends_at
        return True

    async def _delete_unused(self) -> None:
        """An engine takes over all of its jobs at once, so no later one can need an owner from before a restart."""
        while self._unused:
            if (owner := self._unused.pop()) == self._current:
                self._current = None
            with suppress(MachineError):
                await self._api.delete(owner.path, propagationPolicy="Background")

    async def close(self, has_running_jobs: bool) -> None:
        self._renewer.cancel()
        await asyncio.wait([self._renewer])
        if not (has_running_jobs and self._outlives_engine):
            await self._delete_unused()
