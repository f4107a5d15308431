"""Helpers for tests of pools. For each kind there is a fixture `KIND_pool`, which returns a PoolUnderTest."""

import re
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
from support.box import Box, until
from support.server import Server

from stoker.config.runners import resolve
from stoker.config.settings import RunnerConfig, Settings
from stoker.protocol.spec import CommandSpec

RUNNERS = '[runners."ubuntu-*"]\ngpus = 0\npool = "{0}"\n[runners.gpu]\ngpus = 1\npool = "{0}"\n'


def numbers(log):
    """Return the N of each line that ends in `line N`."""
    return list(map(int, re.findall(r"line (\d+)$", log, re.M)))


class RecordingLaunch:
    """The engine's end of a launch, which only records what it is given."""

    def __init__(self, state, gpus=0, priority=0):
        runner = resolve(["test"], Settings(runners={"test": RunnerConfig(gpus=gpus)}))
        self.spec = CommandSpec(name="test", runner=runner, timeout=60, priority=priority, command=("true",))
        self.state = state
        self.journal = msgspec.json.encode(state)
        """The state as an engine would find it after a restart."""
        self.delivered = []

    def deliver(self, message):
        self.delivered.append(message)

    @contextmanager
    def recording(self):
        yield
        self.journal = msgspec.json.encode(self.state)

    def fail(self, error):
        raise error


@dataclass
class PoolUnderTest:
    """Steps there have the box's commands on PATH, and the machines have two GPUs of `hosts.amd_host` each."""

    box: Box
    table: str
    """`[pools.lab]` and its keys, to which more can be added. Empty for this machine."""
    remains: Callable[[], list]
    """What the pool's machines still hold of jobs: workspaces, agents, allocations, rentals."""

    def tables(self, patience):
        table = f"{self.table}\npatience = {patience}\n" if self.table and patience else f"{self.table}\n"
        return RUNNERS.format("lab" if self.table else "local") + table

    def configure(self, more="", patience=None):
        self.box.write("stoker.toml", self.tables(patience) + more)

    def server(self, patience=None, **options):
        return Server(self.box, runners=self.tables(patience), **options)

    def becomes_clean(self):
        until(lambda: not (self.box.leftovers() or self.remains()), "the pool to be clean")
