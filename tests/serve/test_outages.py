"""What a job reports while the service is away arrives late, and still tells when it happened."""

import asyncio
import socket
import time
from contextlib import nullcontext
from datetime import datetime
from types import SimpleNamespace

import msgspec
from support.sandbox import until
from support.server import Server

from stoker.pools.agent_session import AgentSession
from stoker.pools.pool import LaunchState
from stoker.protocol import events, line, wire
from stoker.transport import framing

MARKED = "mark {0} $(date +%s.%N); {1}; mark {0} $(date +%s.%N)"


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def test_steps_keep_their_own_times(box):
    commands = ["await away", "sleep 2", "sleep 1"]
    box.steps("".join(f"- run: {MARKED.format(number, one)}\n" for number, one in enumerate(commands)))
    with Server(box) as server:
        (run,) = server.push()
        until(lambda: box.marks, "the first step")
        server.kill()
        box.mark("away")
        until(lambda: len(box.marks) == 7 and not box.leftovers(), "the job to end")
        ended = time.time()
        time.sleep(2)
        server.start().wait(run)
        (job,) = server.stoker("show", run, "--json").json["jobs"]
    for number, step in enumerate(job["steps"]):
        began, finished = (float(mark.split()[1]) for mark in box.marks if mark.startswith(str(number)))
        assert seconds(step["started_at"]) - 0.5 <= began <= finished <= seconds(step["finished_at"]) + 0.5
    assert seconds(job["steps"][-1]["finished_at"]) <= seconds(job["finished_at"]) <= ended + 1.5


def hear(*frames):
    """What the engine is told about an agent that sends these, and what the agent is told."""
    delivered = []
    order = SimpleNamespace(
        spec=SimpleNamespace(name="test"),
        docket=LaunchState("key", agent="agent"),
        deliver=delivered.append,
        recording=nullcontext,
        fail=None,
    )

    async def talk():
        passage = AgentSession(order, 60)
        ours, theirs = socket.socketpair()
        with theirs:
            talking = asyncio.create_task(passage.talk(*await asyncio.open_connection(sock=ours)))
            for frame in frames:
                theirs.sendall(frame)
                await asyncio.sleep(0.05)
            await asyncio.wait_for(talking, 30)
            passage.conclude("", "")
            return [line.to_agent.decode(body) for _, body in framing.Frames().feed(theirs.recv(65536))]

    return delivered, asyncio.run(talk())


def test_another_machines_clock_does_not_matter():
    far = time.monotonic() + 1e6
    delivered, _ = hear(
        framing.frame(wire.encode(line.Hello("agent", True, at=far))),
        framing.frame(wire.encode(events.StepStarted(1, "old", at=far - 100)), 1),
        framing.frame(wire.encode(events.Released(at=far)), 2),
    )
    assert 100 <= time.time() - delivered[0].time_of_day < 130


def test_an_agent_of_another_version_is_dropped_with_the_reason(caplog):
    delivered, told = hear(
        framing.frame(wire.encode(line.Hello("agent", True, "9.0.0"))),
        framing.frame(msgspec.msgpack.encode({"type": "Novelty"}), 1),
    )
    assert delivered[-1].lost and "runs Stoker 9.0.0" in delivered[-1].how_worker_ended
    assert "'test' is given up" in caplog.text and "Novelty" in caplog.text
    assert told[-1] == line.Dismiss()
