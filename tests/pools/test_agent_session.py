"""A launch's life cycle and the agent's spool, in memory. Connections are asyncio streams without sockets."""

import asyncio
import re
import time

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.pools import RecordingLaunch
from support.shared import ROOT

from stoker.agent.spool import Spool
from stoker.pools.base.lifecycle import TRANSITIONS, Event, State, is_final, next_state
from stoker.pools.base.session import AgentSession
from stoker.pools.pool import LaunchState
from stoker.protocol import agent_messages, events, wire
from stoker.protocol.agent_messages import PROTOCOL, Dismiss, EventsStored, Hello, Welcome
from stoker.protocol.lost_jobs import AgentSilent
from stoker.transport import backlog, framing

FAST = settings(deadline=None, max_examples=200, derandomize=True, database=None)


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


class Connection:
    """The agent's end of a connection. It also serves as the session's StreamWriter."""

    def __init__(self, session):
        self.received = []
        self._reader = asyncio.StreamReader()
        self._is_closed = False
        self._task = asyncio.create_task(session.attach(self._reader, self))

    async def send_bytes(self, data):
        if data and not self._is_closed:
            self._reader.feed_data(data)
        await settle()

    async def send(self, message, number=0):
        await self.send_bytes(framing.frame(wire.encode(message), number))

    def write(self, data):
        self.received += [agent_messages.to_agent.decode(body) for _, body in framing.FrameDecoder().feed(data)]

    def is_closing(self):
        return self._is_closed

    def close(self):
        self._is_closed = True
        self._reader.feed_eof()

    async def end(self):
        self.close()
        await self._task


def converse(*messages, agent="agent"):
    """Return what the engine is told about an agent that sends these numbered messages, and what the agent is told."""
    launch = RecordingLaunch(LaunchState("key", agent=agent))

    async def main():
        session = AgentSession(launch, 60)
        connection = Connection(session)
        for message, number in messages:
            await connection.send(message, number)
        await connection.end()
        session.finish(None)
        return connection.received

    return launch.delivered, asyncio.run(main())


def test_another_machines_clock_does_not_matter():
    far = time.monotonic() + 1e6
    delivered, _ = converse(
        (Hello("agent", True, at=far), 0), (events.StepStarted(1, "old", at=far - 100), 1), (events.Released(at=far), 2)
    )
    assert 100 <= time.time() - delivered[0].time_of_day < 130


def test_an_agent_of_another_version_is_dropped_with_the_reason(caplog):
    delivered, told = converse((Hello("agent", True, "9.0.0"), 0), ({"type": "Novelty"}, 1))
    assert delivered[-1].lost and "runs Stoker 9.0.0" in delivered[-1].loss.describe()
    assert "'test' is given up" in caplog.text and "Novelty" in caplog.text
    assert told[-1] == Dismiss()


@pytest.mark.parametrize("agent", ["", "agent"], ids=["new", "its job was lost on the way"])
def test_an_old_agent_without_a_job_is_not_sent_one(agent):
    (released,), told = converse(({"type": "Hello", "agent": "agent", "launched": False}, 0), agent=agent)
    assert (released.requeue, released.lost, told) == (True, False, [Dismiss()])


def test_the_holders_that_an_old_agent_names_stay_private():
    delivered, _ = converse((Hello("agent", True), 0), ({"type": "Waiting", "reason": "1 GPU: 0 leased by alice"}, 1))
    assert "alice" in delivered[0].detail and "alice" not in delivered[0].reason


def test_an_agent_that_never_comes_back_times_out():
    launch = RecordingLaunch(LaunchState("key", agent="agent", machine="box-2"))

    async def main():
        session = AgentSession(launch, 0.01)
        assert await session.wait_until_ended(60)
        session.finish(None)

    asyncio.run(main())
    assert [(event.lost, event.loss) for event in launch.delivered] == [(True, AgentSilent("box-2", 0.01))]


@pytest.mark.parametrize(("has_started", "is_given_up"), [(False, True), (True, False)])
def test_a_job_that_is_recalled_from_a_silent_host_is_given_up_early_unless_it_runs(
    monkeypatch, has_started, is_given_up
):
    launch = RecordingLaunch(LaunchState("key", agent="agent", started=has_started))
    monkeypatch.setattr("stoker.pools.base.session.JobSpec", type(launch.spec))
    monkeypatch.setattr("stoker.transport.streams.beat_interval", lambda patience: 0)

    async def main():
        session = AgentSession(launch, 300)
        session.send(wire.Cancel("it can start sooner elsewhere", if_waiting=True))
        return session.has_ended

    assert asyncio.run(main()) == is_given_up


@FAST
@given(st.sampled_from(State), st.lists(st.sampled_from(Event)))
def test_a_launch_never_goes_back_and_can_always_be_ended(state, history):
    for event in history:
        before, state = state, next_state(state, event)
        assert state is before or not (is_final(before) or state in (State.AWAITING_AGENT, State.RESUMING))
    assert is_final(next_state(state, Event.BACKEND_DONE))


def test_the_architecture_page_shows_the_table():
    page = (ROOT / "docs/architecture.md").read_text()
    shown = {}
    for states, event, target in re.findall(r"^\| (`[A-Z_`, ]+`) \| `([A-Z_]+)`[^|]*\| `([A-Z_]+)` \|$", page, re.M):
        for state in re.findall(r"\w+", states):
            shown.setdefault(State[state], {})[Event[event]] = State[target]
    assert shown == TRANSITIONS


class ModelAgent:
    """Does with a real spool what the agent's relay does, one step at a time."""

    def __init__(self, name):
        self.name = name
        self.spool = Spool(None)
        self.jobs_received = 0
        self.emitted = []
        self.connection = None
        self.is_welcome = False

    async def connect(self, session):
        self.connection, self.is_welcome = Connection(session), False
        await self.connection.send(Hello(self.name, self.jobs_received > 0, protocol=PROTOCOL))

    def read(self):
        while self.connection and self.connection.received:
            message = self.connection.received.pop(0)
            if isinstance(message, Welcome):
                self.is_welcome = True
                self.spool.forget(message.seen)
                self.spool.rewind()
            elif isinstance(message, EventsStored):
                self.spool.forget(message.number)
            elif isinstance(message, wire.StartPayload):
                self.jobs_received += 1

    def emit(self):
        if self.jobs_received:
            self.emitted.append(events.Log(0, b"%s %d" % (self.name.encode(), len(self.emitted))))
            self.spool.add(wire.encode(self.emitted[-1]))

    async def flush(self, is_cut_short=False):
        if self.is_welcome:
            data = self.spool.take()
            await self.connection.send_bytes(data[: len(data) // 2] if is_cut_short else data)
        if is_cut_short and self.connection:
            await self.connection.end()


ACTIONS = ["connect", "read", "emit", "flush", "cut", "restart"]


@FAST
@given(
    st.lists(st.tuples(st.sampled_from("aaab"), st.sampled_from(ACTIONS + ACTIONS[:4])), min_size=15, max_size=60),
    st.none() | st.tuples(st.integers(0, 40), st.booleans()),
)
def test_one_agent_gets_the_job_and_each_event_arrives_once_through_cuts_and_restarts(script, cancel):
    agents = {name: ModelAgent(name) for name in "ab"}
    launch = RecordingLaunch(LaunchState("key"))

    async def main():
        session = AgentSession(launch, 600)
        for index, (name, action) in enumerate(script):
            agent = agents[name]
            if cancel and cancel[0] == index:
                session.send(wire.Cancel("test", force=cancel[1]))
            if session.has_ended:
                break
            if action == "connect":
                await agent.connect(session)
            elif action in ("flush", "cut"):
                await agent.flush(is_cut_short=action == "cut")
            elif action == "restart":
                session.close()
                await settle()
                launch.state = msgspec.json.decode(launch.journal, type=LaunchState)
                session = AgentSession(launch, 600)
            else:
                getattr(agent, action)()
        owner = agents[launch.state.agent or "a"]
        await owner.connect(session)
        owner.read()
        owner.spool.add(wire.encode(events.Released()))
        await owner.flush()
        assert session.state is State.RELEASED or (session.state is State.CANCELLED and session.was_cancelled)
        session.finish(None)
        return owner, session.state

    owner, final_state = asyncio.run(main())
    *logs, released = launch.delivered
    assert isinstance(released, events.Released) and not released.lost
    assert logs == (owner.emitted if final_state is State.RELEASED else owner.emitted[: len(logs)])
    assert sum(agent.jobs_received for agent in agents.values()) == owner.jobs_received <= 1


@FAST
@given(st.lists(st.binary(max_size=30) | st.integers(0, 20) | st.sampled_from(["take", "rewind"])), st.booleans())
def test_the_spool_resends_exactly_what_is_not_stored(script, spills_to_disk):
    """Bytes are added as an event, and a number is acknowledged."""
    with pytest.MonkeyPatch.context() as patch:
        if spills_to_disk:
            patch.setattr(backlog, "IN_MEMORY", 40)
        spool, added, stored, sent = Spool(None), [], 0, 0
        for step in [*script, "rewind", "take"]:
            if isinstance(step, bytes):
                spool.add(step)
                added.append((len(added) + 1, step))
            elif isinstance(step, int):
                spool.forget(step)
                stored = max(stored, min(step, len(added)))
            elif step == "rewind":
                spool.rewind()
                sent = 0
            else:
                assert framing.FrameDecoder().feed(spool.take()) == added[max(stored, sent) :]
                sent = len(added)
