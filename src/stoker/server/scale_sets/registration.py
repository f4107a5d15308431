"""One runner's registration with GitHub."""

import asyncio
import os
import re
from collections.abc import Callable

from stoker.errors import StokerError
from stoker.github.errors import GitHubUnavailableError
from stoker.github.scale_sets.client import ScaleSetClient
from stoker.protocol import job_api, wire
from stoker.retry import RetryRule, retry
from stoker.server.scale_sets.runner_state import RunnerState

_WHILE_GPUS_WAIT = RetryRule((GitHubUnavailableError,), tries=4)
_LABEL_IN_NAME = 40
"""GitHub allows 64 characters in a runner's name."""


def name_prefix(label: str, set_id: int) -> str:
    """Return how the names of a set's runners begin. Runners of no other set have such a name."""
    readable = re.sub(r"[^A-Za-z0-9._-]", "-", label)[:_LABEL_IN_NAME]
    return f"{readable}-{set_id}-"


class Registration:
    """Answers the worker's call to register the runner, and removes the registration again."""

    def __init__(self, client: ScaleSetClient, label: str, state: RunnerState, save: Callable[[], None]) -> None:
        """`save` stores the state."""
        self._client = client
        self._prefix = name_prefix(label, state.set_id)
        self._state = state
        self._save = save
        self._lock = asyncio.Lock()
        self._reply: asyncio.Task[wire.Reply] | None = None

    def answer(
        self, call: wire.Call, send: Callable[[wire.Reply], None], may_recur: bool, fail: Callable[[Exception], object]
    ) -> None:
        """A call that is repeated on a new connection gets the same reply."""

        def deliver(task: asyncio.Task[wire.Reply]) -> None:
            if task.cancelled():
                return
            try:
                send(task.result())
            except Exception as error:
                fail(error)

        if not isinstance(call.request, job_api.RegisterRunner) or self._state.has_job:
            send(wire.Reply.of(call.id, None, "a runner can only ask to be registered, once"))
            return
        self._reply = self._reply or asyncio.create_task(self._make_reply(call.id))
        self._reply.add_done_callback(deliver)

    def close(self) -> None:
        """Forget the runner's credentials. A request that is under way goes on, so that `remove` knows its result."""
        if self._reply and self._reply.done():
            self._reply = None

    async def _make_reply(self, call_id: int) -> wire.Reply:
        try:
            async with self._lock:
                config = await retry(self._register, _WHILE_GPUS_WAIT) if self._state.is_spare else ""
        except StokerError as error:
            message = f"GitHub did not register the runner: {error.message}"
            return wire.Reply.of(call_id, None, message, error.hint)
        return wire.Reply.of(call_id, config)

    async def _register(self) -> str:
        await self._remove()  # an earlier request may have succeeded, although its reply never reached the runner
        state = self._state
        state.name, state.github_id = self._prefix + os.urandom(5).hex(), 0
        self._save()
        registered = await self._client.register_runner(state.set_id, state.name)
        state.github_id = registered.runner_id
        self._save()
        return registered.config

    async def _remove(self) -> bool:
        state = self._state
        github_id = state.github_id or (await self._client.find_runner(state.name) if state.name else None)
        return not github_id or await self._client.remove_runner(github_id)

    async def remove(self) -> bool:
        """Make sure that GitHub gives the runner no job. Return False if it has given it one."""
        async with self._lock:
            return await self._remove()

    async def retire(self) -> bool:
        """Do the same for a runner that is still there, and keep it from being registered afterwards."""
        async with self._lock:
            self._state.is_retired = await self._remove()
            self._save()
        return self._state.is_retired
