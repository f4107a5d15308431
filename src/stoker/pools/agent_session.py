"""The engine's end of the line to one job's agent, however often it is cut."""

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
from stoker.pools.pool import Launch
from stoker.protocol import line, wire
from stoker.protocol.events import (
    Annotation,
    Finished,
    Identified,
    JobEvent,
    Level,
    Log,
    Released,
    Started,
    Timed,
    Waiting,
)
from stoker.protocol.losses import PoolLoss
from stoker.transport import framing
from stoker.wording import one_line

T = TypeVar("T")
_SHORTEST_SECRET = 12

log = logging.getLogger(__name__)


class AgentSession:
    """A carrier gets an agent started, and hands over each line to it. All else happens here."""

    def __init__(self, order: Launch, patience: float) -> None:
        self.spec = order.spec
        self.key = order.state.key
        self.patience = patience
        self.fail = order.fail
        self.over = asyncio.Event()
        """The job was released, was called off before an agent had it, or its agent stayed silent."""
        self.watch: Callable[[JobEvent], None] = lambda event: None
        """For a carrier that wants to see the job's events."""
        self.is_held = False
        """Its pool is paused: a carrier that has not found it a machine yet is not to."""
        self.silent = False
        self._order = order
        self._docket = order.state
        self._agent: asyncio.StreamWriter | None = None
        self._cancel: wire.Cancel | None = None
        self._heard = time.monotonic()
        self._hung_up_at: float | None = None
        self._reason = ""
        self._agents_version = ""
        """Empty until the agent has been heard by this process."""
        self._clock_offset = math.inf
        """This machine's monotonic clock less that of the agent's machine."""
        self._misunderstanding = ""
        self._withheld = b""
        self._timer: asyncio.TimerHandle | None = None
        if self._docket.released:
            self.over.set()
        elif self.launched:
            self._keep_time()

    @property
    def launched(self) -> bool:
        """An agent has been given the job. From then on no other can have it, so it cannot run twice unseen."""
        return bool(self._docket.agent)

    @property
    def released(self) -> bool:
        """The agent has said that all is cleared up."""
        return self._docket.released is not None

    @property
    def was_cancelled(self) -> bool:
        return self._cancel is not None

    @property
    def hung_up_for(self) -> float:
        """Seconds since the far end closed the line, as it does when a process dies. A cut line only falls silent."""
        return 0 if self._agent or self._hung_up_at is None else time.monotonic() - self._hung_up_at

    @property
    def notes(self) -> dict[str, Any]:
        return self._docket.notes

    def remember(self, **notes: Any) -> None:
        """Stored before this returns, as JSON, for the carrier that takes over after a restart."""
        with self._order.recording():
            self._docket.notes |= notes

    def name_machine(self, name: str) -> None:
        """What the pool calls the machine, which then stands in history in place of its host name."""
        self._docket.machine = name

    def waiting(self, reason: str) -> None:
        """Completes 'waiting for ...'."""
        if reason != self._reason and not self._docket.started:
            self._reason = reason
            self._order.deliver(Waiting(reason))

    def annotate(self, level: Level, message: str, title: str = "") -> None:
        self._order.deliver(Annotation(0, level, message, title))

    def tell(self, text: str) -> None:
        """A line in the job's own log."""
        with self._order.recording():
            self._order.deliver(Log(0, f"{one_line(text)}\n".encode()))

    async def rest(self, seconds: float | None = None) -> bool:
        """Waits so long, or until it is over. Says whether it goes on."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.over.wait()
        return not self.over.is_set()

    async def unless_over(self, work: Coroutine[Any, Any, T]) -> T | None:
        """Cancels the work if the job is over first."""
        task, over = asyncio.create_task(work), asyncio.create_task(self.over.wait())
        try:
            await asyncio.wait((task, over), return_when=asyncio.FIRST_COMPLETED)
        finally:
            over.cancel()
            task.cancel()
            await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    def withhold(self, secret: str) -> None:
        """It is blotted out of the job's spec and of every reply. Anything short could be there by chance."""
        self._withheld = secret.encode() if len(secret) >= _SHORTEST_SECRET else b""

    def _put(self, writer: asyncio.StreamWriter, message: wire.ToWorker) -> None:
        body = wire.encode(message)
        if not writer.is_closing():
            writer.write(
                framing.frame(body.replace(self._withheld, b"*" * len(self._withheld)) if self._withheld else body)
            )

    def send(self, message: wire.ToWorker) -> None:
        if isinstance(message, wire.Cancel) and message.if_waiting:
            self._cancel = self._cancel or message
        elif isinstance(message, wire.Cancel):
            self._cancel = message
            # After a restart the agent is still to be reached, and would otherwise never hear of it.
            if not self.launched or (message.force and self._agents_version and not self._agent):
                self.over.set()
            elif message.force:
                self._keep_time()
        if self._agent:
            self._put(self._agent, message)

    async def talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Returns once the line is cut, or its agent has been dismissed. A newer line replaces it."""
        try:
            async for batch in line.batches(reader, lambda: line.silence_limit(self.patience)):
                try:
                    messages = [(number, line.from_agent.decode(body)) for number, body in batch]
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    self._give_up_on_agent(error, writer)
                    return
                hello = next((message for _, message in messages if isinstance(message, line.Hello)), None)
                wanted = not self.over.is_set() and (hello is None or self._welcome(hello, writer))
                if wanted and self._agent is writer:
                    self._heard = time.monotonic()
                    self._take(messages)
                    line.put(writer, line.Seen(self._docket.seen))
                if not wanted or self.over.is_set():
                    line.put(writer, line.Dismiss())
                    return
        finally:
            if self._agent is writer:
                self._agent, now = None, time.monotonic()
                self._hung_up_at = now if now - self._heard < line.silence_limit(self.patience) else None
            writer.close()

    def _give_up_on_agent(self, error: Exception, writer: asyncio.StreamWriter) -> None:
        """It would only send the same message again on the next connection."""
        theirs = f"Stoker {self._agents_version}" if self._agents_version else "an unknown version of Stoker"
        self._misunderstanding = f"runs {theirs}, and sent a message that Stoker {__version__} cannot read: {error}"
        log.warning("the job '%s' is given up, since its agent %s", self.spec.name, self._misunderstanding)
        line.put(writer, line.Dismiss())
        self.over.set()

    def _welcome(self, hello: line.Hello, writer: asyncio.StreamWriter) -> bool:
        if self._docket.agent not in ("", hello.agent):
            return False
        if not hello.launched and self._cancel and self._cancel.force:
            self.over.set()
            return False
        if hello.version not in (__version__, self._agents_version):
            log.info("the job '%s' goes on under the agent of Stoker %s", self.spec.name, hello.version)
        self._agents_version, self._clock_offset = hello.version, math.inf
        if not self.launched:
            with self._order.recording():
                self._docket.agent = hello.agent
            self._heard = time.monotonic()
            self._keep_time()
        if self._agent:
            self._agent.close()
        self._agent = writer
        line.put(writer, line.Welcome(self._docket.seen, self.patience))
        if not hello.launched:
            self._put(writer, wire.Launch(replace(self.spec, machine=self._docket.machine or self.spec.machine)))
        if self._cancel:
            line.put(writer, self._cancel)
        return True

    def _take(self, messages: list[tuple[int, line.FromAgent]]) -> None:
        docket = self._docket
        for _, message in messages:
            if isinstance(message, line.Hello | line.Beat):  # the one that was least delayed tells the offset best
                self._clock_offset = min(self._clock_offset, time.monotonic() - message.at)
        if any(number > docket.seen for number, _ in messages):
            with self._order.recording():
                for number, message in messages:
                    if number > docket.seen and not isinstance(message, line.Hello | line.Beat | wire.Call):
                        docket.seen = number
                        self._pass_on(message)
        for _, message in messages:
            if isinstance(message, wire.Call):
                self._order.deliver(message)

    def _pass_on(self, event: JobEvent) -> None:
        docket = self._docket
        if docket.released:
            return
        if isinstance(event, Timed):
            event = replace(event, at=event.at + self._clock_offset)
        if isinstance(event, Released):  # the engine hears of it once the carrier has cleared up too
            docket.released = event
            self.over.set()
            return
        if isinstance(event, Identified):
            event = replace(event, identity=replace(event.identity, host=docket.machine or event.identity.host))
        elif isinstance(event, Started):
            docket.started, event = True, replace(event, machine=docket.machine or event.machine)
        self._order.deliver(event)
        self.watch(event)

    def _keep_time(self) -> None:
        """Whoever stops a job by force does not wait out a line that has died unnoticed."""
        if self._timer:
            self._timer.cancel()
        forced = bool(self._cancel and self._cancel.force)
        limit = 2 * line.beat_interval(self.patience) if forced else self.patience
        if (left := self._heard + limit - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._keep_time)
        elif not self.over.is_set():
            self.silent = True
            self.over.set()

    def hang_up(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._agent:
            self._agent.close()

    def conclude(self, loss: str, refusal: str) -> None:
        """Once the carrier has returned, with how the job was lost, or raised, with why it cannot run."""
        if self._agent:
            line.put(self._agent, line.Dismiss())
        self.over.set()
        self.hang_up()
        released = self._docket.released
        loss = self._misunderstanding or loss
        if self.silent:
            loss = loss or f"was silent for {self.patience:g} seconds"
        with self._order.recording():
            if refusal and not self.launched:
                self._order.deliver(Finished("failure", reason=refusal, machine_fault=True))
            elif refusal and released:
                self.annotate("warning", refusal)
            elif loss or not (released or self._cancel):
                released = Released(PoolLoss(loss or refusal or "is gone"), lost=True)
            self._order.deliver(released or Released())
