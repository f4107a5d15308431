"""Runs GitHub's runners on a box's machines without the service, so that a test sees each of their events."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import msgspec
from support.box import PATIENCE, until
from support.scale_sets import closed_github
from support.scale_sets_broker import runner_config
from support.scale_sets_scheduler import Runner

from stoker.protocol import events, wire

_PROGRAM = Path(__file__).with_name("runner_fleet_program.py")
_REGISTERED = object()


def only_in_full(test):
    """Leave a test that takes long out of the suite, unless STOKER_TESTS_FULL=1."""
    test.__test__ = bool(os.environ.get("STOKER_TESTS_FULL"))
    return test


class LaunchedRunner:
    """A runner in a scale set of its own, so that it gets just the job that is queued for it."""

    def __init__(self, fleet, number):
        self._fleet, self.number = fleet, number
        self.scale_set = fleet.github.add_set(f"set-{number}", capacity=1)
        self.job = None

    def register(self):
        github = self._fleet.github
        number = next(github.ids)
        self.registration = Runner(number, f"runner-{number}", self.scale_set, f"{github.runner_host}/runner/{number}/")
        github.all_runners[number] = self.registration
        self.config = runner_config(self.registration, github.url, "_work")
        return self.config

    def give(self, workflow, **details):
        self.job = self._fleet.github.queue(self.scale_set.name, workflow, **details)
        return self

    def cancel(self, force=False):
        self._fleet.send({"number": self.number, "force": force})

    def events(self, kind=object):
        lines = self._fleet.output.read_text().split("\n")[:-1]
        own = (line.partition(" ")[2] for line in lines if line.startswith(f"{self.number} "))
        decoded = (msgspec.json.decode(line, type=wire.ToEngine) for line in own)
        return [event for event in decoded if isinstance(event, kind)]

    def wait_for(self, kind):
        def find():
            found = self.events((kind, events.Released))
            assert found or self._fleet.process.poll() is None, "the fleet has ended"
            return found

        found = until(find, kind.__name__)[0]
        assert isinstance(found, kind), (self.events(events.Finished), self.log())
        return found

    def finish(self):
        """Wait until the GPUs are free, and return the runner's one Finished."""
        self.wait_for(events.Released)
        (finished,) = self.events(events.Finished)
        assert not finished.internal_error, finished.reason
        return finished

    def log(self, step=None):
        return "".join(log.lines.decode() for log in self.events(events.Log) if step in (None, log.step))


class RunnerFleet:
    def __init__(self, box, github):
        self.box, self.github, self.output = box, github, box.top / "events"
        self.folder = github.light_runner()
        self.process, self._count = None, 0
        self.patience = 60
        """That of this machine's agents. Change it before the first runner starts."""

    def send(self, order):
        if not self.process:
            command = [*self.box.launcher, sys.executable, "-P", _PROGRAM, str(self.patience)]
            with self.output.open("w") as output:
                options = {"cwd": self.box.repo, "env": self.box.env, "stdout": output, "text": True}
                self.process = subprocess.Popen(command, stdin=subprocess.PIPE, **options)
        print(json.dumps(order), file=self.process.stdin, flush=True)

    def start(self, label="gpu", config=_REGISTERED, spec=None, **scale_set):
        """`config` is the reply to RegisterRunner, or None for no reply. `spec` has more fields of the spec."""
        self._count += 1
        runner = LaunchedRunner(self, self._count)
        fields = {"scale_set": {"url": self.github.url, "runner": str(self.folder)} | scale_set} | (spec or {})
        reply = runner.register() if config is _REGISTERED else config
        self.send({"number": runner.number, "label": label, "config": reply, "spec": fields})
        return runner

    def close(self):
        if self.process:
            self.process.stdin.close()
            self.process.wait(PATIENCE)


@contextmanager
def runner_fleet(box, tables="", cluster=None):
    """Provide a fleet in a closed network. The label `gpu` has one GPU, and `tables` can add keys to its table."""
    box.write("stoker.toml", f"[runners.gpu]\ngpus = 1\n{tables}")
    with closed_github(box, cluster=cluster) as github:
        fleet = RunnerFleet(box, github)
        try:
            yield fleet
        finally:
            fleet.close()
    log = box.store / "agents.log"
    assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()
