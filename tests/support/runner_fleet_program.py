"""Plays the service's part towards the machines: submits GitHub's runners to a fleet, and prints their events.

Each line of its input starts or cancels a runner. `support/runner_fleet.py` writes those, and reads its output.
"""

import asyncio
import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import msgspec

from stoker.config import files
from stoker.config.home import private_home
from stoker.config.runners import resolve
from stoker.fleet.fleet import open_service_fleet
from stoker.pools.pool import LaunchState
from stoker.protocol import events, wire
from stoker.protocol.spec import GitHubRunnerSpec
from stoker.store.store import Store


class Launch:
    recording = nullcontext

    def __init__(self, order, settings):
        self.number, self.config = order["number"], order["config"]
        fields = {
            "name": "a runner",
            "timeout": 600,
            "runner": msgspec.to_builtins(resolve([order["label"]], settings)),
        }
        self.spec = msgspec.convert(fields | order["spec"], GitHubRunnerSpec)
        self.state = LaunchState(os.urandom(12).hex())
        self.connection, self.released = None, asyncio.Event()

    def deliver(self, message):
        print(self.number, msgspec.json.encode(message).decode(), flush=True)
        if isinstance(message, events.Released):
            self.released.set()
        elif isinstance(message, wire.Call) and self.config is not None:
            self.connection.send(wire.Reply(message.id, msgspec.Raw(wire.encode(self.config))))

    def fail(self, error):
        raise error


async def main(patience):
    settings, launches, orders = files.load(None, Path("stoker.toml")), {}, asyncio.StreamReader(1 << 20)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    with Store(private_home()) as store:
        fleet = open_service_fleet(store, settings, os.environ, patience)
        while line := await orders.readline():
            if "force" in (order := json.loads(line)):
                launches[order["number"]].connection.send(wire.Cancel("the test says so", order["force"]))
            else:
                launch = launches[order["number"]] = Launch(order, settings)
                launch.connection = fleet.submit(launch, launch.spec.runner.entry.pools, 1, lambda placer: None)
        for launch in launches.values():
            if not launch.released.is_set():
                launch.connection.send(wire.Cancel("the test is over", force=True))
                await launch.released.wait()
        await fleet.close()


asyncio.run(main(float(sys.argv[1])))
