"""What the contract test needs of a pool. For each kind there is a fixture `KIND_pool` that gives a Rig."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from support.sandbox import Sandbox, until
from support.server import Server

RUNNERS = '[runners."ubuntu-*"]\ngpus = 0\npool = "{0}"\n[runners.gpu]\ngpus = 1\npool = "{0}"\n'


def numbers(log):
    """Of the rows that end in `line N`."""
    return list(map(int, re.findall(r"line (\d+)$", log, re.M)))


@dataclass
class Rig:
    """Steps there have the sandbox's commands on PATH, and the machines have two GPUs of `hosts.amd_host` each."""

    box: Sandbox
    table: str
    """`[pools.lab]` and its keys, to which more can be added. Empty for this machine."""
    remains: Callable[[], list]
    """What the pool's machines still hold of jobs: workspaces, agents, allocations, rentals."""

    def tables(self, patience):
        table = f"{self.table}\npatience = {patience}\n" if self.table and patience else f"{self.table}\n"
        return RUNNERS.format("lab" if self.table else "local") + table

    def configure(self, more="", patience=None):
        self.box.write("stoker.toml", self.tables(patience) + more)

    def server(self, patience=None):
        return Server(self.box, runners=self.tables(patience))

    def becomes_clean(self):
        until(lambda: not (self.box.leftovers() or self.remains()), "the pool to be clean")
