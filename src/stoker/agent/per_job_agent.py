"""Passes messages between one job's supervisor and whichever connection to the engine is open."""

import asyncio
import logging
import math
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from stoker import __version__
from stoker.agent.spool import Spool
from stoker.protocol import agent_messages, wire
from stoker.protocol.agent_messages import PROTOCOL, AgentHeartbeat, Dismiss, EventsStored, Hello, ToAgent, Welcome
from stoker.protocol.events import GitHubJobReceived, JobEvent, Released, Started
from stoker.protocol.lost_jobs import SupervisorDied
from stoker.protocol.spec import GitHubRunnerSpec, Payload
from stoker.supervisor import watchdog
from stoker.transport import framing, streams

Attach: TypeAlias = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]
"""Uses a connection to the engine, and returns once it is lost."""
Connector: TypeAlias = Callable[[Attach], Coroutine[None, None, None]]
"""Makes connections to the engine, and passes each to `Attach`. If it returns, the job is given up."""

_KEEP_RUNNERS_EVENTS = 86_400.0
"""For so many seconds after a job of GitHub's runner, its events wait for an engine that is away."""

log = logging.getLogger(__name__)


class PerJobAgent:
    """The agent's main loop. It spools the job's events, so that the job goes on while the engine is away."""

    def __init__(self, folder: Path, patience: float, clean_up: Callable[[], None]) -> None:
        """`patience` applies until the engine sends its own. `clean_up` is called if the supervisor dies."""
        self._folder = folder
        self._patience = patience
        self._clean_up = clean_up
        self._id = os.urandom(16).hex()
        self._spool = Spool(folder)
        self._calls: dict[int, bytes] = {}
        """The job's calls that have had no reply yet."""
        self._spec: Payload | None = None
        self._watchdog = watchdog.Watchdog()
        self._job_deadline = math.inf
        self._stays_until = 0.0
        """Until then the agent goes on, however long its engine has been silent."""
        self._runner_has_job = False
        self._last_heard = time.monotonic()
        self._engine: asyncio.StreamWriter | None = None
        self._has_output = asyncio.Event()
        self._stopping = asyncio.Event()

    @property
    def _has_job(self) -> bool:
        return self._spec is not None

    async def run(self, supervisor: socket.socket, connector: Connector) -> None:
        """Run until the engine dismisses this agent or stays away too long, or until a signal arrives."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._stop, f"it received {number.name}")
        reader, self._supervisor = await asyncio.open_connection(sock=supervisor)
        work = self._read_supervisor(reader), connector(self.attach), self._send_heartbeats()
        tasks = [loop.create_task(coroutine) for coroutine in work]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        self._watchdog.expect_within(watchdog.CLEAN_UP)
        self._supervisor.transport.abort()
        if self._engine:
            self._engine.transport.abort()
        for task in done:
            task.result()

    def _stop(self, reason: str) -> None:
        log.info("stopping, since %s", reason)
        self._stopping.set()

    def _feed_watchdog(self) -> None:
        next_beat = time.monotonic() + streams.beat_interval(self._patience)
        self._watchdog.expect_by(max(self._job_deadline, next_beat))

    async def _send_heartbeats(self) -> None:
        """Return when the agent is to end."""
        while time.monotonic() < max(self._last_heard + self._patience, self._stays_until) and self._folder.exists():
            self._feed_watchdog()
            with suppress(TimeoutError):
                async with asyncio.timeout(streams.beat_interval(self._patience) if self._has_job else 0.1):
                    await self._stopping.wait()
                    return
            if self._engine and self._has_job:
                streams.write_message(self._engine, AgentHeartbeat())
        if self._folder.exists():
            self._stop(f"the engine was silent for {self._patience:g} seconds")
        else:
            self._stop("its folder was removed")

    def _add_event(self, event: JobEvent, body: bytes) -> None:
        self._spool.add(body)
        if self._spec and isinstance(event, Started | Released):
            self._job_deadline = math.inf if isinstance(event, Released) else time.monotonic() + self._spec.timeout
            self._feed_watchdog()
        if isinstance(self._spec, GitHubRunnerSpec):
            self._follow_runner(self._spec, event)

    def _follow_runner(self, spec: GitHubRunnerSpec, event: JobEvent) -> None:
        """GitHub's runner needs no engine to finish its job, and without a job its worker soon gives up by itself."""
        match event:
            case Started():
                self._stays_until = math.inf
            case GitHubJobReceived():
                self._runner_has_job = True
            case Released() if self._runner_has_job:
                holds_gpus = spec.options.rented or "SLURM_JOB_ID" in os.environ  # as a pod or an allocation does
                self._stays_until = time.monotonic() + (self._patience if holds_gpus else _KEEP_RUNNERS_EVENTS)
            case Released():
                self._stays_until = 0

    async def _read_supervisor(self, supervisor: asyncio.StreamReader) -> None:
        released = False
        async for batch in streams.read_batches(supervisor, lambda: None):
            for _, body in batch:
                message = wire.from_worker().decode(body)
                if isinstance(message, wire.Call):
                    self._calls[message.id] = body
                else:
                    self._add_event(message, body)
                    released = isinstance(message, Released)
            self._has_output.set()
        if not released:
            log.warning("the supervisor died, so the agent cleans up after the job")
            self._watchdog.expect_within(watchdog.CLEAN_UP)
            self._clean_up()
            event = Released(SupervisorDied())
            self._add_event(event, wire.encode(event))
            self._has_output.set()
        await self._stopping.wait()

    async def attach(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Use a new connection. It replaces the previous one, which may be dead without having been closed."""
        if self._engine:
            self._engine.transport.abort()
        self._engine = writer
        streams.write_message(writer, Hello(self._id, self._has_job, __version__, PROTOCOL))
        sender: asyncio.Task[None] | None = None
        try:
            async for batch in streams.read_batches(reader, lambda: streams.silence_limit(self._patience)):
                if self._engine is not writer:
                    break
                self._last_heard = time.monotonic()
                for _, body in batch:
                    message = agent_messages.to_agent.decode(body)
                    if isinstance(message, Welcome):
                        if self._has_job:
                            log.info("reconnected to the engine")
                        self._patience = message.patience
                        self._spool.forget(message.seen)
                        self._spool.rewind()
                        sender = asyncio.create_task(self._send_output(writer))
                    else:
                        self._handle(message, body)
        finally:
            if sender:
                sender.cancel()
            writer.transport.abort()
            if self._engine is writer:
                self._engine = None
                if not self._stopping.is_set():
                    log.info("lost the connection to the engine")

    def _handle(self, message: ToAgent, body: bytes) -> None:
        match message:
            case EventsStored():
                self._spool.forget(message.number)
            case Dismiss():
                self._stop("the engine dismissed it")
            case wire.StartPayload() if self._has_job:
                pass
            case wire.Reply() if self._calls.pop(message.id, None) is None:
                pass
            case _ if not self._supervisor.is_closing():
                if isinstance(message, wire.StartPayload):
                    log.info("received the job %r", message.spec.name)
                    self._spec = message.spec
                self._supervisor.write(framing.frame(body))

    async def _send_output(self, writer: asyncio.StreamWriter) -> None:
        """Send events and calls as they come. A call is sent only after the events that came before it."""
        sent_calls: set[int] = set()
        with suppress(OSError):
            while self._engine is writer:
                self._has_output.clear()
                if data := self._spool.take():
                    writer.write(data)
                    await writer.drain()
                    await asyncio.sleep(0)
                else:
                    unsent = [body for call, body in self._calls.items() if call not in sent_calls]
                    writer.write(b"".join(map(framing.frame, unsent)))
                    sent_calls = set(self._calls)
                    await self._has_output.wait()
