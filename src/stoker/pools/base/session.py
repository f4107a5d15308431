"""The engine's conversation with one job's agent, over as many connections as it takes."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from stoker import __version__
from stoker.errors import StokerError
from stoker.pools.base import lifecycle
from stoker.pools.base.lifecycle import Event, State
from stoker.pools.pool import Launch
from stoker.protocol import agent_messages, wire
from stoker.protocol.agent_messages import AgentHeartbeat, Dismiss, EventsStored, FromAgent, Hello, Welcome
from stoker.protocol.events import (
    Annotation,
    Finished,
    JobEvent,
    Level,
    Log,
    MachineIdentified,
    Released,
    Started,
    TimedEvent,
    Waiting,
)
from stoker.protocol.job_api import JobApiRequest
from stoker.protocol.lost_jobs import AgentGone, AgentSilent, AgentUnreadable, Loss, PoolFailed
from stoker.protocol.spec import JobSpec
from stoker.transport import streams
from stoker.wording import one_line

T = TypeVar("T")
BackendState = TypeVar("BackendState", bound=msgspec.Struct)
_SHORTEST_SECRET = 12
_BACKEND_CALL = 0
"""The id of a backend's call to the job API. A worker numbers its calls from 1."""

log = logging.getLogger(__name__)


class AgentSession:
    """Takes one launch through its `lifecycle`.

    The pool's backend starts an agent, and passes each connection to `attach`. The session gives the agent its job,
    and delivers each of the job's events to the engine exactly once.
    """

    def __init__(self, launch: Launch, patience: float) -> None:
        self.spec = launch.spec
        self.key = launch.state.key
        self.patience = patience
        self.fail = launch.fail
        self.state = lifecycle.initial_state(launch.state)
        self.on_event: Callable[[JobEvent], None] = lambda event: None
        """A backend may set this to see the job's events. It is called inside the engine's transaction."""
        self.is_paused = False
        """The pool is paused, so the backend must not find the job a machine unless it already has."""
        self._launch = launch
        self._stored = launch.state
        self._ended = asyncio.Event()
        self._writer: asyncio.StreamWriter | None = None
        self._cancel: wire.Cancel | None = None
        self._loss: Loss | None = None
        self._waiting: Waiting | None = None
        self._last_heard = time.monotonic()
        self._hung_up_at: float | None = None
        self._agent_version = ""
        self._clock_offset = math.inf
        """This machine's monotonic clock minus that of the agent's machine."""
        self._secret = b""
        self._reply: asyncio.Future[wire.Reply] | None = None
        self._timer: asyncio.TimerHandle | None = None
        if self.has_ended:
            self._ended.set()
        elif self.state is State.RESUMING:
            self._check_silence()

    def _transition(self, event: Event) -> None:
        before, self.state = self.state, lifecycle.next_state(self.state, event)
        if self.state is not before:
            log.info("%s: %s -> %s (%s)", self, before.name, self.state.name, event.name)
        if self.has_ended:
            self._ended.set()

    def __str__(self) -> str:
        machine = f" on {self._stored.machine}" if self._stored.machine else ""
        return f"launch {self.key} of the job {self.spec.name!r}{machine}"

    # For backends.

    @property
    def has_ended(self) -> bool:
        """Whether the launch is in a final state, so that the backend is to clean up and return."""
        return lifecycle.is_final(self.state)

    @property
    def has_agent(self) -> bool:
        """Whether an agent has been given the job."""
        return bool(self._stored.agent)

    @property
    def was_cancelled(self) -> bool:
        return self._cancel is not None

    @property
    def seconds_since_hang_up(self) -> float:
        """Return how long ago the agent's end closed the connection, as happens when a process dies.

        A broken network does not count, since it only makes the connection fall silent.
        """
        if self.state is not State.DISCONNECTED or self._hung_up_at is None:
            return 0
        return time.monotonic() - self._hung_up_at

    def load_state(self, kind: type[BackendState]) -> BackendState:
        """Return what `save_state` stored, even before a restart. Every field of the Struct needs a default."""
        return msgspec.convert(self._stored.backend_state, kind)

    def save_state(self, state: msgspec.Struct) -> None:
        """Store a backend's state before returning. Structs of different types must not share a field's name."""
        with self._launch.recording():
            self._stored.backend_state |= msgspec.to_builtins(state)

    def set_machine(self, name: str) -> None:
        """Record the pool's name for the machine. History shows it instead of the host name."""
        self._stored.machine = name

    def report_waiting(self, waiting: Waiting) -> None:
        if waiting != self._waiting and not self._stored.started:
            self._waiting = waiting
            log.debug("%s: waiting for %s", self, waiting.describe())
            self._launch.deliver(waiting)

    def annotate(self, level: Level, message: str, title: str = "") -> None:
        self._launch.deliver(Annotation(0, level, message, title))

    def add_to_job_log(self, text: str) -> None:
        with self._launch.recording():
            self._launch.deliver(Log(0, f"{one_line(text)}\n".encode()))

    def fail_job(self, reason: str) -> None:
        """End the launch with a failure that is the job's own, and not the machine's."""
        if not self.has_ended:
            with self._launch.recording():
                self._launch.deliver(Finished("failure", reason=reason))
                self._stored.released = Released()
            self._transition(Event.BACKEND_DONE)

    async def call(self, request: JobApiRequest, kind: type[T]) -> T:
        """Call the job API on the job's behalf, one call at a time. Raise StokerError if the engine refuses."""
        self._reply = asyncio.get_running_loop().create_future()
        self._launch.deliver(wire.Call(_BACKEND_CALL, request))
        ended = asyncio.create_task(self._ended.wait())
        try:
            await asyncio.wait((self._reply, ended), return_when=asyncio.FIRST_COMPLETED)
        finally:
            ended.cancel()
        if not self._reply.done():
            raise StokerError("the job has ended")
        if (reply := self._reply.result()).error:
            raise StokerError(reply.error, reply.hint)
        return msgspec.msgpack.decode(reply.value, type=kind)

    async def wait_until_ended(self, timeout: float | None = None) -> bool:
        """Wait for a final state, for at most `timeout` seconds. Return whether it was reached."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._ended.wait()
        return self.has_ended

    async def unless_ended(self, work: Coroutine[Any, Any, T]) -> T | None:
        """Return the result of `work`. If the launch ends first, cancel the work and return None."""
        task, ended = asyncio.create_task(work), asyncio.create_task(self._ended.wait())
        try:
            await asyncio.wait((task, ended), return_when=asyncio.FIRST_COMPLETED)
        finally:
            ended.cancel()
            task.cancel()
            await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    def redact(self, secret: str) -> None:
        """Mask a secret in the job's spec and in every reply. A short one is ignored, since it may occur by chance."""
        self._secret = secret.encode() if len(secret) >= _SHORTEST_SECRET else b""

    async def attach(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Talk to an agent until the connection is lost, or the agent is dismissed. A newer connection replaces it."""
        silence_limit = streams.silence_limit(self.patience)
        try:
            async for batch in streams.read_batches(reader, lambda: silence_limit):
                if not self._receive(batch, writer):
                    streams.write_message(writer, Dismiss())
                    return
        finally:
            if self._writer is writer:
                now = time.monotonic()
                self._hung_up_at = now if now - self._last_heard < silence_limit else None
                self._writer = None
                self._transition(Event.DISCONNECT)
            writer.close()

    # For the engine and AgentPool.

    def send(self, message: wire.ToWorker) -> None:
        if isinstance(message, wire.Reply) and message.id == _BACKEND_CALL and self._reply:
            self._reply.set_result(message)
            return
        if isinstance(message, wire.Cancel):
            self._record_cancel(message)
        if self._writer:
            self._write_redacted(self._writer, message)

    def close(self) -> None:
        """Drop the connection, and leave the job as it is."""
        if self._timer:
            self._timer.cancel()
        if self._writer:
            self._writer.close()

    def finish(self, loss: Loss | None, error: str = "") -> None:
        """Deliver the launch's last event, once the backend has returned `loss` or has raised `error`."""
        if self._writer:
            streams.write_message(self._writer, Dismiss())
        self._transition(Event.BACKEND_DONE)
        self.close()
        released, machine = self._stored.released, self._stored.machine
        loss = self._loss or loss
        if self.state is State.TIMED_OUT:
            loss = loss or AgentSilent(machine, self.patience)
        with self._launch.recording():
            if self.state is State.REQUEUED:
                released = Released(requeue=True)
            elif error and not self.has_agent:
                self._launch.deliver(Finished("failure", reason=error, machine_fault=True))
            elif error and released:
                self.annotate("warning", error)
            elif loss or not (released or self._cancel):
                loss = loss or (PoolFailed(machine, error) if error else AgentGone(machine))
                log.info("%s was lost: %s", self, loss.describe())
                released = Released(loss, lost=True)
            self._launch.deliver(released or Released())

    @property
    def _is_force_cancelled(self) -> bool:
        return self._cancel is not None and self._cancel.force

    @property
    def _gives_up_early(self) -> bool:
        """Whether there is no reason to wait out a connection that has died unnoticed.

        A job that has not started never will without the engine, since its first step needs the engine's answer.
        """
        is_only_waiting = isinstance(self.spec, JobSpec) and not self._stored.started
        return self._is_force_cancelled or (self.was_cancelled and is_only_waiting)

    def _record_cancel(self, cancel: wire.Cancel) -> None:
        if cancel.if_waiting:  # only the agent's supervisor can tell whether it applies
            self._cancel = self._cancel or cancel
            self._transition(Event.RECALL)
        else:
            self._cancel = cancel
            self._transition(Event.FORCE_CANCEL if cancel.force else Event.CANCEL)
        if self._gives_up_early and not self.has_ended:
            self._check_silence()

    def _write_redacted(self, writer: asyncio.StreamWriter, message: wire.ToWorker) -> None:
        body = wire.encode(message)
        if self._secret:
            body = body.replace(self._secret, b"*" * len(self._secret))
        streams.write_frame(writer, body)

    def _receive(self, batch: list[tuple[int, bytes]], writer: asyncio.StreamWriter) -> bool:
        """Handle frames that arrived together. Return False if their agent is to be dismissed."""
        if self.has_ended:
            return False
        try:
            messages = [(number, agent_messages.from_agent.decode(body)) for number, body in batch]
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            # The agent would only send the same message again on the next connection.
            self._loss = AgentUnreadable(self._stored.machine, self._agent_version, __version__, str(error))
            log.warning("the job '%s' is given up, since %s", self.spec.name, self._loss.describe())
            self._transition(Event.BAD_MESSAGE)
            return False
        hello = next((message for _, message in messages if isinstance(message, Hello)), None)
        if hello and not self._accept(hello, writer):
            return False
        if self._writer is writer:
            self._last_heard = time.monotonic()
            self._deliver(messages)
            streams.write_message(writer, EventsStored(self._stored.last_event))
        return not self.has_ended

    def _accept(self, hello: Hello, writer: asyncio.StreamWriter) -> bool:
        """Make this the job's connection, and send the agent whatever it lacks. Return False to refuse the agent."""
        if self._stored.agent not in ("", hello.agent):
            return False
        if not hello.has_job and self._is_force_cancelled:
            self._transition(Event.WITHDRAW)
            return False
        if not hello.has_job and hello.protocol < agent_messages.PROTOCOL:
            self._transition(Event.OUTDATED_AGENT)
            return False
        if hello.version not in (__version__, self._agent_version):
            log.info("the job '%s' goes on under the agent of Stoker %s", self.spec.name, hello.version)
        self._agent_version = hello.version
        self._clock_offset = math.inf
        if self.state is State.AWAITING_AGENT:
            with self._launch.recording():
                self._stored.agent = hello.agent
            self._last_heard = time.monotonic()
            self._check_silence()
        if self._writer:
            self._writer.close()
        self._writer = writer
        self._transition(Event.CONNECT)
        streams.write_message(writer, Welcome(self._stored.last_event, self.patience))
        if not hello.has_job:
            spec = replace(self.spec, machine=self._stored.machine or self.spec.machine)
            self._write_redacted(writer, wire.StartPayload(spec))
        if self._cancel:
            streams.write_message(writer, self._cancel)
        return True

    def _deliver(self, messages: list[tuple[int, FromAgent]]) -> None:
        """Give the engine the events that it has not had yet, and then the calls."""
        stored = self._stored
        for _, message in messages:
            if isinstance(
                message, Hello | AgentHeartbeat
            ):  # the message that was least delayed gives the best estimate
                self._clock_offset = min(self._clock_offset, time.monotonic() - message.at)
        if any(number > stored.last_event for number, _ in messages):
            with self._launch.recording():
                for number, message in messages:
                    if number > stored.last_event and not isinstance(message, Hello | AgentHeartbeat | wire.Call):
                        stored.last_event = number
                        self._deliver_event(message)
        for _, message in messages:
            if isinstance(message, wire.Call):
                self._launch.deliver(message)

    def _deliver_event(self, event: JobEvent) -> None:
        stored = self._stored
        if stored.released:
            return
        if isinstance(event, TimedEvent):
            event = replace(event, at=event.at + self._clock_offset)
        if isinstance(event, Released):  # `finish` delivers it, once the backend has cleaned up too
            stored.released = event
            self._transition(Event.RELEASE)
            return
        if isinstance(event, MachineIdentified):
            event = replace(event, identity=replace(event.identity, host=stored.machine or event.identity.host))
        elif isinstance(event, Started):
            stored.started = True
            event = replace(event, machine=stored.machine or event.machine)
        self._launch.deliver(event)
        self.on_event(event)

    def _check_silence(self) -> None:
        """Time the launch out if its agent has been silent for too long. Otherwise schedule the next check."""
        if self._timer:
            self._timer.cancel()
        limit = 2 * streams.beat_interval(self.patience) if self._gives_up_early else self.patience
        seconds_left = self._last_heard + limit - time.monotonic()
        if seconds_left > 0:
            self._timer = asyncio.get_running_loop().call_later(seconds_left, self._check_silence)
        else:
            self._transition(Event.TIMEOUT)
