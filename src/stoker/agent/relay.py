"""Between one job's guardian and whichever line to the engine is open."""

import asyncio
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
from stoker.protocol import line, wire
from stoker.protocol.events import Released, Started
from stoker.protocol.losses import SupervisorDied
from stoker.supervisor import watchdog
from stoker.transport import framing

Talk: TypeAlias = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]
Door: TypeAlias = Callable[[Talk], Coroutine[None, None, None]]
"""Makes lines to the engine and hands each to `Talk`, which returns once it is cut. To return is to give the job up."""


class Relay:
    def __init__(self, folder: Path, patience: float, clear_up: Callable[[], None]) -> None:
        """`patience` holds until the engine names its own. `clear_up` does the work of a guardian that died."""
        self._folder = folder
        self._patience = patience
        self._clear_up = clear_up
        self._name = os.urandom(16).hex()
        self._spool = Spool(folder)
        self._calls: dict[int, bytes] = {}
        """Those without a reply."""
        self._launched = False
        self._watchdog = watchdog.Watchdog()
        self._timeout = self._job_limit = math.inf
        self._heard = time.monotonic()
        self._engine: asyncio.StreamWriter | None = None
        self._news = asyncio.Event()
        self._over = asyncio.Event()

    async def run(self, guardian: socket.socket, door: Door) -> None:
        """Until the engine dismisses it or is gone for good, or this process is told to end."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._over.set)
        reader, self._guardian = await asyncio.open_connection(sock=guardian)
        tasks = [loop.create_task(work) for work in (self._listen(reader), door(self.talk), self._keep_time())]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        self._watchdog.expect_within(watchdog.CLEAN_UP)
        self._guardian.transport.abort()
        if self._engine:
            self._engine.transport.abort()
        for task in done:
            task.result()

    def _feed_watchdog(self) -> None:
        next_beat = time.monotonic() + line.beat_interval(self._patience)
        self._watchdog.expect_by(max(self._job_limit, next_beat))

    async def _keep_time(self) -> None:
        while time.monotonic() - self._heard < self._patience and self._folder.exists():
            self._feed_watchdog()
            with suppress(TimeoutError):
                async with asyncio.timeout(line.beat_interval(self._patience) if self._launched else 0.1):
                    await self._over.wait()
                    return
            if self._engine and self._launched:
                line.put(self._engine, line.Beat())

    async def _listen(self, guardian: asyncio.StreamReader) -> None:
        released = False
        async for batch in line.batches(guardian, lambda: None):
            for _, body in batch:
                if isinstance(message := wire.from_worker.decode(body), wire.Call):
                    self._calls[message.id] = body
                else:
                    self._spool.add(body)
                    released = isinstance(message, Released)
                    if isinstance(message, Started | Released):
                        self._job_limit = math.inf if released else time.monotonic() + self._timeout
                        self._feed_watchdog()
            self._news.set()
        if not released:
            self._watchdog.expect_within(watchdog.CLEAN_UP)
            self._clear_up()
            self._spool.add(wire.encode(Released(SupervisorDied())))
            self._news.set()
        await self._over.wait()

    async def talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A new line replaces the one before, which may be dead without having ended."""
        if self._engine:
            self._engine.transport.abort()
        self._engine = writer
        line.put(writer, line.Hello(self._name, self._launched, __version__))
        sender: asyncio.Task[None] | None = None
        try:
            async for batch in line.batches(reader, lambda: line.silence_limit(self._patience)):
                if self._engine is not writer:
                    break
                self._heard = time.monotonic()
                for _, body in batch:
                    if isinstance(message := line.to_agent.decode(body), line.Welcome):
                        self._patience = message.patience
                        self._spool.forget(message.seen)
                        self._spool.rewind()
                        sender = asyncio.create_task(self._send(writer))
                    else:
                        self._obey(message, body)
        finally:
            if sender:
                sender.cancel()
            writer.transport.abort()
            if self._engine is writer:
                self._engine = None

    def _obey(self, message: line.ToAgent, body: bytes) -> None:
        match message:
            case line.Seen():
                self._spool.forget(message.number)
            case line.Dismiss():
                self._over.set()
            case wire.Launch() if self._launched:
                pass
            case wire.Reply() if self._calls.pop(message.id, None) is None:
                pass
            case _ if not self._guardian.is_closing():
                if isinstance(message, wire.Launch):
                    self._launched, self._timeout = True, message.spec.timeout
                self._guardian.write(framing.frame(body))

    async def _send(self, writer: asyncio.StreamWriter) -> None:
        """A call goes after the events that came before it."""
        asked: set[int] = set()
        with suppress(OSError):
            while self._engine is writer:
                self._news.clear()
                if data := self._spool.take():
                    writer.write(data)
                    await writer.drain()
                    await asyncio.sleep(0)
                else:
                    writer.write(
                        b"".join(framing.frame(body) for call, body in self._calls.items() if call not in asked)
                    )
                    asked = set(self._calls)
                    await self._news.wait()
