"""The order in which an engine's jobs start, backfill, and expected starts."""

import asyncio
import json
import time
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.box import until
from support.hosts import amd_host
from support.pools import RecordingLaunch

from stoker.config.pools import SshPoolConfig
from stoker.config.settings import Settings
from stoker.fleet.fleet import Fleet
from stoker.gpu.leasing.schedule import schedule
from stoker.gpu.leasing.states import GpuState, LeaseHolder, MachineSize, QueueEntry, machine_state
from stoker.gpu.model import Gpu
from stoker.pools import registry
from stoker.pools.pool import LaunchState
from stoker.protocol.events import Released, Started, Waiting
from stoker.protocol.machine_status import MachineStatus


class SimulatedHost:
    """Four GPUs behind the real scheduler. A job reaches the host's queue, and ends, only when the test says so."""

    def __init__(self):
        self.gpus = [Gpu(f"gpu{n}", "amd", "gfx90a", "MI210", f"board{n}", str(n)) for n in range(4)]
        self.under_way, self.queue, self.running, self.started = [], [], {}, []

    def states(self):
        holders = {gpu: holder for gpus, holder in self.running.values() for gpu in gpus}
        return [GpuState(gpu, "leased" if gpu in holders else "free", holders.get(gpu)) for gpu in self.gpus]

    async def report_machines(self):
        queue = [QueueEntry(LeaseHolder(job.spec.name, "", 0, ""), job.spec.gpu_request) for job in self.queue]
        return [MachineStatus(gpu_states=self.states(), queue=queue)]

    def launch(self, job):
        self.under_way.append(job)
        return self

    def arrive(self, index=0):
        self.queue.append(job := self.under_way.pop(index % len(self.under_way)))
        self._serve()
        if job in self.queue:
            job.deliver(Waiting("GPUs"))

    def end(self, index=0):
        del self.running[job := list(self.running)[index % len(self.running)]]
        job.deliver(Released())
        self._serve()

    def _serve(self):
        queue = sorted(self.queue, key=lambda job: job.spec.gpu_request.turn)
        machine = machine_state(self.states(), MachineSize())
        starts = schedule([job.spec.gpu_request for job in queue], machine, time.time()).starts
        for index, gpus in starts.items():
            self.queue.remove(job := queue[index])
            end = job.spec.gpu_request.expected_end(gpus, time.time())
            self.running[job] = gpus, LeaseHolder(job.spec.name, "", 0, "", expected_end=end)
            self.started.append(job.order)
            job.deliver(Started("", tuple(gpu.id for gpu in gpus), (), ""))


def submit(host, pool, shapes):
    """Queue a job for each size and expected length, and return their launches."""
    store = SimpleNamespace(home=Path(), withdrawals=SimpleNamespace(current=list))
    fleet = Fleet(store, Settings(pools={"lab": SshPoolConfig(hosts=("box",))}), host)
    launches = []
    for order, (size, seconds) in enumerate(shapes):
        launches.append(launch := RecordingLaunch(LaunchState(str(order)), size))
        lengths = (("MI210", seconds),) if seconds else ()
        launch.spec = replace(launch.spec, name=str(order), queued_at=order + 1, expected_seconds=lengths)
        with patch.object(registry, "open_pool", lambda *_: host):
            fleet.submit(launch, [pool], order, lambda placer: None)
    return launches


async def settle(host=None):
    """Let the engine act. With a host, also let all that is sent there arrive."""
    for _ in range(8):
        await asyncio.sleep(0)
    if host and host.under_way:
        host.arrive()
        await settle(host)


@pytest.mark.parametrize("pool", ["local", "lab"])
@settings(deadline=None, max_examples=40, derandomize=True, database=None)
@given(st.lists(st.sampled_from([1, 1, 2, 4]), min_size=2, max_size=14), st.randoms(use_true_random=False))
def test_no_job_takes_an_earlier_ones_gpus_in_whatever_order_they_reach_the_host(pool, sizes, random):
    host = SimulatedHost()

    async def main():
        submit(host, pool, [(size, None) for size in sizes])
        await settle()
        while len(host.started) < len(sizes):
            before = len(host.started)
            is_arrival = host.under_way and (not host.running or random.random() < 0.7)
            (host.arrive if is_arrival else host.end)(random.randrange(8))
            for order in host.started[before:]:
                overtaken = sum(sizes[earlier] for earlier in range(order) if earlier not in host.started)
                assert overtaken <= sum(state.state == "free" for state in host.states())
            await settle()
            assert len(host.queue) + len(host.under_way) <= 2 * len(host.gpus) + 1

    asyncio.run(main())


@pytest.mark.parametrize("pool", ["local", "lab"])
def test_a_job_far_down_a_long_queue_is_backfilled_and_few_jobs_wait_on_the_host(pool):
    host = SimulatedHost()

    async def main():
        submit(host, pool, [(2, 600), *[(4, 600)] * 100, (1, None), (1, 900), (1, 60), (2, 300)])
        await settle(host)

    asyncio.run(main())
    assert host.started == [0, 104]
    assert [job.order for job in host.queue] == [1, 2]


def test_each_waiting_job_is_told_its_start_once_unless_that_is_unknown(monkeypatch):
    monkeypatch.setattr("stoker.fleet.expected_starts._MIN_INTERVAL", 0)
    monkeypatch.setattr("stoker.fleet.expected_starts._SHARE_OF_TIME", float("inf"))
    host = SimulatedHost()

    async def main():
        launches = submit(host, "local", [(4, 600), (4, 1200), (2, 600), (2, 600), (4, None), (4, 600)])
        await settle(host)
        return [[event.expected_start for event in one.delivered if isinstance(event, Waiting)] for one in launches[1:]]

    minutes = [{round((start - time.time()) / 60) for start in starts if start} for starts in asyncio.run(main())]
    assert minutes == [{10}, {30}, {30}, {40}, set()]


def legs(box, sizes):
    """Write a matrix whose legs mark their numbers, and then wait for "go"."""
    matrix = {"include": [{"n": number, "size": size} for number, size in enumerate(sizes)]}
    job = "name: leg ${{ matrix.n }}\nruns-on: gpu-${{ matrix.size }}\nstrategy: " + json.dumps({"matrix": matrix})
    box.steps("- run: mark ${{ matrix.n }}; await go", job=job)


def test_a_later_command_waits_behind_all_of_an_earlier_runs_legs(box):
    amd_host(box.host, 2)
    legs(box, [2, 2, 1, 2, 2])
    run = box.start("run")
    run.wait_for_output("[leg 4] Waiting for")
    late = box.start("exec", "--gpus", "1", "--", "mark", "late")
    late.wait_for_output("Waiting for")
    assert [waiter["expected_start"] for waiter in box.stoker("gpus", "--json").json["waiting"]] == [None] * 3
    box.mark("go")
    run.finish()
    late.finish()
    assert [mark for mark in box.marks if mark != "go"] == ["0", "1", "2", "3", "4", "late"]


def test_a_runs_history_lets_the_next_backfill_and_say_when_its_jobs_start(box):
    amd_host(box.host, 2)
    legs(box, [1, 2, 1])
    box.mark("go")
    box.run()
    assert box.marks == ["go", "0", "1", "2"]
    box.clear_marks()
    box.backdate_jobs()
    run = box.start("run")
    box.marked("2")
    run.wait_for_output("expected to start in about 1 h 0 min")
    (waiter,) = until(lambda: box.stoker("gpus", "--json").json["waiting"])
    (queued,) = box.stoker("fleet", "--json").json["queue"]
    for document in (waiter, queued):
        assert datetime.fromisoformat(document["expected_start"]).timestamp() == pytest.approx(
            time.time() + 3600, abs=90
        )
    box.mark("go")
    run.finish()
    assert box.marks[-1] == "1"
