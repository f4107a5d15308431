"""What tests of the service's scale sets configure, and what they expect to be left."""

import base64
import json
from contextlib import suppress
from pathlib import Path

from support.box import until

from stoker.store.service.scale_sets import ScaleSetStore


def scale_set(github, label="gpu", gpus=1, runner=None, keys="", pool="local"):
    """Return the tables for a label. With `runner=""` the runner is downloaded, and by default it is the light one."""
    runner = github.light_runner() if runner is None else runner
    hardware = f'[runners."{label}"]\ngpus = {gpus}\npool = "{pool}"\n'
    return f'{hardware}[scale_sets."{label}"]\nurl = "{github.url}"\nrunner = "{runner}"\n{keys}\n'


def gpu_states(server):
    machines = server.http.get("/api/v1/fleet").json()["machines"]
    return [gpu["state"] for machine in machines for gpu in machine["gpus"]]


def stored_jobs(server):
    return [job for run in server.runs() for job in run["jobs"]]


def _has_runners(server):
    with server.store() as store:
        table = ScaleSetStore(store.database)
        return any(table.runners(key) for key in table.sets_in_use())


def settle(github, server, *jobs):
    """Wait for the jobs, and until neither GitHub, the service nor this machine has anything of a runner."""
    github.wait(*jobs)
    until(lambda: not _has_runners(server), "the service to be done with its runners")
    until(lambda: not (github.box.leftovers() or list(github.box.store.glob("agents/*"))), "the machine to be clean")
    assert not github.runners


def places_with_credentials(github, *folders):
    """Return the files below the folders, and the command lines, that hold a runner's configuration or its key."""
    secrets = set()
    for runner in github.all_runners.values():
        key = json.loads(base64.b64decode(json.loads(base64.b64decode(runner.config))[".credentials_rsaparams"]))
        secrets |= {runner.config[:400].encode(), key["d"][:60].encode()}
    assert secrets
    found = []
    for path in [*Path("/proc").glob("[0-9]*/cmdline"), *(path for folder in folders for path in folder.rglob("*"))]:
        with suppress(OSError):
            if path.is_file() and any(map(path.read_bytes().__contains__, secrets)):
                found.append(path)
    return found
