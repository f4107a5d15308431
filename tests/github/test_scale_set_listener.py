"""The listener goes on whatever a scale set's queue does."""

import asyncio
import json
import tomllib

import msgspec
import pytest
from support.box import PATIENCE
from support.github import Reply
from support.scale_sets import workflow

from stoker.config.github import GitHubConfig
from stoker.github.access import GitHubAccess
from stoker.github.scale_sets.client import ScaleSetClient
from stoker.github.scale_sets.target import parse_target
from stoker.server.scale_sets import listener as listening
from stoker.store.service.scale_sets import ScaleSetKey, ScaleSetStore
from stoker.store.store import Store


@pytest.fixture
def listen(box, hub, monkeypatch):
    """A function that listens until a condition holds, and returns the count of jobs after each new message."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(listening, "_SHORTEST_POLL", 0.01)
    config = msgspec.convert(tomllib.loads(hub.table())["github"], GitHubConfig)

    async def run(is_done, table):
        def note(message):
            if message:
                counts.append(listener.statistics.assigned_jobs)

        counts, access = [], GitHubAccess(config)
        client = ScaleSetClient(access, parse_target(hub.url))
        listener = listening.Listener(ScaleSetKey("gpu", hub.url), "default", client, table, note)
        listener.set_capacity(1)
        task = asyncio.create_task(listener.run())
        async with asyncio.timeout(PATIENCE):
            while not is_done():
                await asyncio.wait([task], timeout=0.01)
        task.cancel()
        await asyncio.wait([task])
        await access.client.close()
        return counts

    with Store(box.store) as store:
        yield lambda is_done: asyncio.run(run(is_done, ScaleSetStore(store.database)))


def message(number, assigned):
    statistics = None if assigned is None else {"totalAssignedJobs": assigned}
    return Reply(200, json.dumps({"messageId": number, "statistics": statistics}).encode())


def test_the_newest_statistics_count_although_messages_repeat_and_their_ids_begin_again(hub, listen):
    messages = [(0, 1), (7, 2), (8, 3), (7, 2), (9, None), (1, 4)]
    hub.fault("GET /queue", *(message(*one) for one in messages))
    assert listen(lambda: len(hub.asked("GET /queue")) > len(messages)) == [1, 2, 3, 3, 4]
    assert [int(request.path.rpartition("/")[2]) for request in hub.asked("DELETE /queue")] == [0, 7, 8, 7, 9, 1]
    assert hub.asked("GET /queue")[-1].query["lastMessageId"] == "1"


def test_an_offer_that_cannot_be_taken_does_not_hold_up_the_queue(hub, listen):
    hub.needs_acquiring = True
    hub.queue("gpu", workflow("true"))
    hub.fault("acquirejobs", Reply(400, b""))
    listen(lambda: hub.asked("DELETE /queue"))
    assert (len(hub.asked("acquirejobs")), len(hub.asked("POST .*/sessions"))) == (1, 1)


def test_a_pause_that_the_queue_asks_for_is_kept(hub, listen, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    hub.fault("GET /queue", *[Reply(503, b"", {"Retry-After": "45"})] * 3)
    listen(lambda: len(hub.asked("GET /queue")) > 3)
    assert [pause for pause in pauses if pause > 0.1] == [45] * 3
