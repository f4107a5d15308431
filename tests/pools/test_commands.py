"""Every kind of pool runs a single command as it runs a job: on checked GPUs, within a limit, leaving nothing."""

import json
import subprocess
import sys

import pytest
from support.box import PATIENCE

LAUNCHER = """
import asyncio, json, os, sys
from contextlib import nullcontext
from pathlib import Path

from stoker.config import files
from stoker.config.home import private_home
from stoker.config.runners import resolve
from stoker.fleet.fleet import open_service_fleet
from stoker.pools.pool import LaunchState
from stoker.protocol import events
from stoker.protocol.spec import CommandSpec
from stoker.store.store import Store


class Launch:
    def __init__(self, spec):
        self.spec, self.state, self.events = spec, LaunchState(os.urandom(12).hex()), asyncio.Queue()
        self.deliver, self.recording = self.events.put_nowait, nullcontext

    def fail(self, error):
        raise error


async def main(script, timeout):
    settings = files.load(None, Path("stoker.toml"))
    runner = resolve(["gpu"], settings)
    launch = Launch(CommandSpec(name="probe", runner=runner, timeout=float(timeout), command=("sh", "-c", script)))
    with Store(private_home()) as store:
        fleet = open_service_fleet(store, settings, os.environ, 60)
        fleet.submit(launch, runner.entry.pools, 1, lambda placer: None)
        seen = {"log": ""}
        while not isinstance(event := await launch.events.get(), events.Released):
            if isinstance(event, events.Log):
                seen["log"] += event.lines.decode()
            elif isinstance(event, events.HealthChecked):
                seen["checked"] = [checkup.gpu for checkup in event.checkups]
            elif isinstance(event, events.Finished):
                seen |= {"conclusion": event.conclusion, "reason": event.reason, "timed_out": event.timed_out}
        await fleet.close()
    print(json.dumps(seen))


asyncio.run(main(*sys.argv[1:]))
"""


def launch(pool, script, timeout=600):
    pool.configure()
    command = [sys.executable, "-c", LAUNCHER, script, str(timeout)]
    return json.loads(subprocess.check_output(command, cwd=pool.box.repo, env=pool.box.env, timeout=PATIENCE))


@pytest.mark.parametrize("kind", ["local", "ssh", "vast", "slurm"])
def test_a_command_gets_a_checked_gpu_and_leaves_nothing(request, kind):
    pool = request.getfixturevalue(f"{kind}_pool")
    seen = launch(pool, 'setsid sleep 300 >/dev/null 2>&1 & remember $!; echo "on $STOKER_GPUS"; exit 7')
    assert (seen["conclusion"], seen["reason"]) == ("failure", "the command exited with status 7")
    assert f"on {seen['checked'][-1]}\n" in seen["log"]
    assert len(pool.box.remembered) == 1
    pool.becomes_clean()


@pytest.mark.parametrize(
    ("script", "timeout", "expected"), [("true", 600, ("success", False)), ("sleep 300", 0.5, ("cancelled", True))]
)
def test_a_command_passes_or_times_out(local_pool, script, timeout, expected):
    seen = launch(local_pool, script, timeout)
    assert (seen["conclusion"], seen["timed_out"]) == expected
