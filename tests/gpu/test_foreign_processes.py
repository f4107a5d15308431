"""A process on a GPU that is not its job's is named to both jobs."""

import os

import pytest
from support.box import until
from support.engines import SMALL
from support.hosts import amd_host, outsider
from support.nvidia_hosts import NvidiaHost

SETTINGS = """
[runners.one]
gpus = 1
sandbox = false
[runners.ubuntu-latest]
sandbox = false
[health]
canary = false
sample_interval = 0.05
"""
WAITER = "env -i sleep 60 > /dev/null 2>&1 & remember $!"


def start_job(box, name, runner, script, *flags):
    """Start a Stoker of its own with one job, which runs the script and then waits for the mark `end`."""
    steps = f"steps:\n    - run: |\n        {script}\n        mark {name}; await end"
    path = box.jobs(f"{name}:\n  runs-on: {runner}\n  {steps}", name=f"{name}.yml")
    started = box.start("run", path, *flags)
    box.marked(name)
    return started


def sightings(box):
    """Return the number of sightings in all of the jobs' records."""
    return sum(path.read_text().count("\n") - 1 for path in box.host.glob("run/lock/stoker/*.job"))


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_a_process_on_another_jobs_gpu_is_named_to_both(box, vendor):
    box.write("stoker.toml", SETTINGS)
    nvidia = NvidiaHost(box, 2) if vendor == "nvidia" else amd_host(box.host, 2)
    gpu = nvidia.ids[0] if nvidia else "renderD128"

    def compute(pid):
        return nvidia.set(0, pid=pid) if nvidia else outsider(box.host, pid, 0)

    holder = start_job(box, "holder", "one", WAITER)
    compute(box.remembered[0])
    intruder = start_job(box, "intruder", "one" if nvidia else "ubuntu-latest", WAITER)
    own, foreign = box.remembered
    compute(foreign)
    until(lambda: sightings(box) == 2, "both jobs to be told")
    compute(os.getpid())
    until(lambda: sightings(box) == 3, "the stranger to be seen")
    if nvidia:
        compute(0)
    else:
        for pid in (own, foreign, os.getpid()):
            compute(pid).unlink()
    box.mark("end")
    holders_log, intruders_log = (" ".join(started.finish().text.split()) for started in (holder, intruder))
    assert f"pid {foreign} (sleep), is using this job's GPU {gpu}" in holders_log and "intruder' (" in holders_log
    assert f"not known to be any job's, pid {os.getpid()} " in holders_log and f"pid {own} " not in holders_log
    assert f"of this job, pid {foreign} (sleep), is using the GPU {gpu}, which is leased to" in intruders_log
    assert "holder' (" in intruders_log and f"pid {os.getpid()} " not in intruders_log


def test_neither_a_jobs_own_container_nor_a_neighbour_under_share_is_named(engine_box):
    box = engine_box
    box.write("stoker.toml", SETTINGS)
    amd_host(box.host, 2)
    engine = box.engine.name
    container = f"$({engine} run -d --network none {SMALL} sleep 60)"
    script = f"remember-on-host $({engine} inspect -f '{{{{.State.Pid}}}}' {container})"
    jobs = [start_job(box, "owner", "one", script), start_job(box, "sharer", "one", "true", "--share")]
    held = [outsider(box.host, box.remembered[0], 0), outsider(box.host, os.getpid(), 1)]
    held.append(outsider(box.host, box.remembered[0], 1))
    until(lambda: sightings(box) >= 2, "the container to be seen on the wrong GPU")
    held.pop().unlink()
    box.mark("end")
    until(lambda: not box.engine.containers(), "the clean-up")
    held[0].unlink()
    owners_log, sharers_log = (" ".join(started.finish().text.split()) for started in jobs)
    assert "is using the GPU renderD129" in owners_log and "this job's GPU" not in owners_log
    assert "owner' (" in sharers_log and "any job's" not in sharers_log
