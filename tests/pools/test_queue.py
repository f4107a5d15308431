"""The admission queue, in memory."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.pools import RecordingLaunch

from stoker.config.pools import SshPoolConfig
from stoker.config.settings import Settings
from stoker.errors import MachineError
from stoker.fleet.fleet import Fleet
from stoker.gpu.leasing.states import GpuState
from stoker.gpu.model import Gpu
from stoker.pools import registry
from stoker.pools.pool import LaunchState
from stoker.protocol import wire
from stoker.protocol.events import Finished, Released, Started, Waiting
from stoker.protocol.machine_status import MachineStatus

NEW_JOB = st.tuples(st.just("launch"), st.tuples(st.integers(0, 2), st.integers(0, 1)))
"""Its number of GPUs, and its priority."""
OTHER_STEP = st.tuples(st.sampled_from(["wait", "start", "release", "cancel"]), st.integers(0, 20))


async def settle(rounds=50):
    for _ in range(rounds):
        await asyncio.sleep(0)


class ManualPool:
    """An inner pool whose jobs do only what the test tells them, and which never gives a report."""

    def __init__(self):
        self.launched = []
        self.active = []
        self.answered = []

    async def report_machines(self):
        raise MachineError("it did not say which GPUs it has")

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
            self.answered.append(job)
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
    is_one_under_way = any(gpus(job) and job not in pool.answered for job in pool.active)
    for job in queued:
        assert (group(job) in leasing or is_one_under_way) if gpus(job) else in_slots == slots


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
        await settle(5)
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


class OneGpuHost:
    """Serves its own queue by priority, and gives back a job that is recalled."""

    def __init__(self):
        self.running, self.waiting, self.started = None, [], []

    async def report_machines(self):
        gpu = Gpu("gpu", "amd", "gfx90a", "MI210", "board", "0")
        return [MachineStatus(gpu_states=[GpuState(gpu, "leased" if self.running else "free")])]

    def launch(self, job):
        self.waiting.append(job)
        asyncio.get_running_loop().call_soon(self.start_next)
        return SimpleNamespace(send=lambda cancel: asyncio.get_running_loop().call_soon(self.give_back, job))

    def give_back(self, job):
        self.waiting.remove(job)
        job.deliver(Finished("cancelled"))
        job.deliver(Released())

    def start_next(self):
        if self.waiting and not self.running:
            self.running = max(self.waiting, key=lambda job: job.spec.priority)
            self.waiting.remove(self.running)
            self.started.append(self.running.order)
            self.running.deliver(Started("", ("gpu",), (), ""))

    def end_job(self):
        job, self.running = self.running, None
        job.deliver(Released())
        self.start_next()


BOTH = ["local", "lab"]


@pytest.mark.parametrize("freed", BOTH)
@pytest.mark.parametrize(
    ("waiting", "order_on_local", "order_on_lab"),
    [
        ([(0, BOTH), (0, BOTH), (0, BOTH)], [2, 3, 4], [2, 3, 4]),
        ([(0, BOTH), (0, BOTH), (20, BOTH)], [4, 2, 3], [4, 2, 3]),
        ([(0, ["local"]), (10, BOTH), (20, BOTH)], [4, 3, 2], [4, 3]),
        ([(0, BOTH, "local"), (0, BOTH)], [2, 3], [2, 3]),
    ],
)
def test_whichever_pool_comes_free_serves_the_queue_in_order(monkeypatch, waiting, order_on_local, order_on_lab, freed):
    hosts = {"local": OneGpuHost(), "lab": OneGpuHost()}
    monkeypatch.setattr(registry, "open_pool", lambda *_: hosts["lab"])
    store = SimpleNamespace(home=Path(), withdrawals=SimpleNamespace(current=list))
    fleet = Fleet(store, Settings(pools={"lab": SshPoolConfig(hosts=("box",))}), hosts["local"])
    expected = order_on_local if freed == "local" else order_on_lab

    def submit(order, priority, pools, was_sent_to=""):
        def deliver(event):
            if isinstance(event, Released) and event.requeue:
                submit(order, priority, pools)

        job = RecordingLaunch(LaunchState(str(order)), 1, priority)
        job.deliver = deliver
        if was_sent_to:  # before a restart
            fleet.take_over(job, pools, was_sent_to, None, order)
        else:
            fleet.submit(job, pools, order, lambda placer: None)

    async def main():
        for order, job in enumerate([(0, BOTH), (0, BOTH), *waiting]):
            submit(order, *job)
            await settle()
        for _ in expected:
            hosts[freed].end_job()
            await settle()

    asyncio.run(main())
    assert hosts[freed].started[1:] == expected
