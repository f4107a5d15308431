"""Properties of the admission queue with the local pool, in memory."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from support.pools import RecordingLaunch

from stoker.config.settings import Settings
from stoker.fleet.fleet import Fleet
from stoker.pools.pool import LaunchState
from stoker.protocol import wire
from stoker.protocol.events import Finished, Released, Started, Waiting

NEW_JOB = st.tuples(st.just("launch"), st.tuples(st.integers(0, 2), st.integers(0, 1)))
"""Its number of GPUs, and its priority."""
OTHER_STEP = st.tuples(st.sampled_from(["wait", "start", "release", "cancel"]), st.integers(0, 20))


class ManualPool:
    """An inner pool whose jobs do only what the test tells them."""

    def __init__(self):
        self.launched = []
        self.active = []

    async def report_machines(self):
        raise AssertionError("a job that has only this pool needs no report")

    def launch(self, launch):
        self.launched.append(launch)
        self.active.append(launch)
        return self

    def send(self, message):
        pass

    def act(self, action, job):
        if action == "release":
            self.active.remove(job)
            job.deliver(Released())
        elif not job.state.started:
            job.state.started = action == "start"
            job.deliver(Started("", ("gpu",) * gpus(job), (), "") if job.state.started else Waiting("GPUs"))


def gpus(job):
    return job.spec.runner.requirements.count


def group(job):
    return gpus(job), job.spec.priority


def check_limits_and_progress(pool, queued, slots):
    in_slots = sum(gpus(job) == 0 for job in pool.active)
    leasing = [group(job) for job in pool.active if gpus(job) and not job.state.started]
    assert in_slots <= slots
    assert len(leasing) == len(set(leasing))
    for job in queued:
        assert group(job) in leasing if gpus(job) else in_slots == slots


@settings(deadline=None, max_examples=200, derandomize=True, database=None)
@given(st.lists(NEW_JOB | OTHER_STEP, min_size=10, max_size=50), st.integers(1, 3))
def test_jobs_keep_to_the_limits_wait_only_for_a_reason_go_in_order_and_end_once(script, slots):
    pool, connections, withdrawn = ManualPool(), {}, []
    store = SimpleNamespace(home=Path(), withdrawals=SimpleNamespace(current=list))
    fleet = Fleet(store, Settings(), pool, slots)

    def queued():
        passed_on = {job.state.key for job in pool.launched}
        return [job for job in connections if job.state.key not in passed_on and job not in withdrawn]

    async def step(action, argument):
        already_launched = len(pool.launched)
        if action == "launch":
            job = RecordingLaunch(LaunchState(f"{len(connections):03}"), *argument)
            connections[job] = fleet.submit(job, ["local"], len(connections), lambda placer: None)
        elif action == "cancel" and (waiting := queued()):
            withdrawn.append(waiting[argument % len(waiting)])
            connections[withdrawn[-1]].send(wire.Cancel("test"))
        elif action != "cancel" and pool.active:
            pool.act(action, pool.active[argument % len(pool.active)])
        await asyncio.sleep(0)
        check_limits_and_progress(pool, queued(), slots)
        for started in pool.launched[already_launched:]:
            for other in queued():
                if group(other) == group(started) or gpus(other) == gpus(started) == 0:
                    assert (-started.spec.priority, started.state.key) < (-other.spec.priority, other.state.key)

    async def main():
        for action, argument in script:
            await step(action, argument)
        while pool.active:
            await step("release", 0)

    asyncio.run(main())
    assert len(pool.launched) + len(withdrawn) == len(connections)
    for job in connections:
        assert [event for event in job.delivered if isinstance(event, Released)] == job.delivered[-1:] != []
        assert (Finished("cancelled") in job.delivered) == (job in withdrawn)
