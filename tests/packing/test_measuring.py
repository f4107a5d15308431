"""What is measured of a job: its own GPU memory, its steps, and its use of the machine."""

import os
import subprocess
import sys

import msgspec
import pytest
from support.hosts import outsider, telemetry
from support.packing import GIB, SETTINGS, packing_host

from stoker.gpu.leasing.footprint import Footprint
from stoker.gpu.leasing.states import LeaseHolder
from stoker.gpu.model import Gpu, Process
from stoker.store.store import Store
from stoker.supervisor import own_gpu_memory

GPU = Gpu("g", "nvidia", "sm90", "H100", "b", "0")
NO_SUCH_PID = 2**22 + 1


def footprint_of_last_job(box):
    with Store(box.store) as store:
        (body,) = store.database.execute("SELECT footprint FROM footprints ORDER BY job DESC").fetchone()
    return msgspec.json.decode(body, type=Footprint)


def test_a_peak_between_two_samples_is_caught_in_its_step(box):
    packing_host(box, settings=SETTINGS + "sample_interval = 3600\n")
    fill = f"{sys.executable} -c 'import time; held = b\"x\" * (200 << 20); time.sleep(2.2)'"
    scripts = (fill, "hold 20 true", "sleep 0.2", "hold 3 true; sleep 0.2", "sleep 0.2")
    box.steps("\n".join(f"- run: {script}" for script in scripts), "runs-on: small")
    box.run()

    footprint = footprint_of_last_job(box)

    assert (footprint.gpu_memory, footprint.first_step, footprint.last_step) == (20 * GIB, 2, 4)
    assert 200 << 20 < footprint.memory < 400 << 20 and footprint.cores > 0
    assert footprint.seconds_before >= 2.2 and footprint.seconds > footprint.seconds_before + footprint.seconds_using


def test_the_memory_of_a_process_outside_the_job_is_not_the_jobs(box):
    packing_host(box)
    outsider(box.host, os.getpid(), 0).write_text(str(30 * GIB))
    telemetry(box.host, 0, used=30 * GIB)
    box.steps("- run: hold 2 true", "runs-on: small")
    assert "peak 2.0 GiB" in box.stoker("run", "--share").text
    assert footprint_of_last_job(box).gpu_memory == 2 * GIB


@pytest.mark.parametrize(
    ("sees_pids", "is_shared", "own_memory", "expected"),
    [
        (True, True, 3, 3),
        (True, True, None, None),
        (True, False, 3, 15),
        (False, True, 3, 3),
        (False, False, 3, 20),
    ],
)
def test_what_cannot_be_attributed_is_charged_only_to_a_job_that_is_alone(
    monkeypatch, sees_pids, is_shared, own_memory, expected
):
    monkeypatch.setattr(own_gpu_memory, "sees_the_drivers_pids", lambda: sees_pids)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        own = own_gpu_memory.OwnGpuMemory(LeaseHolder("job", "user", child.pid, "a" * 32), is_shared)
        processes = [Process(child.pid, "", own_memory), Process(os.getpid(), "", 5), Process(NO_SUCH_PID, "", 7)]
        assert own(GPU, processes, 20) == expected
        if is_shared and not sees_pids:
            assert own(GPU, processes[1:], 20) is None
