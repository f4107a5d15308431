"""Faults planted in copies of real machines' files: the GPU is quarantined, and the job finishes on another."""

import pytest
from support import hosts
from support.shared import needs_shared

from stoker.config.labels import GpuRequirements
from stoker.gpu.health import quarantine
from stoker.gpu.inventory import discover
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.schedule import schedule
from stoker.gpu.leasing.states import MachineState

pytestmark = needs_shared


@pytest.fixture
def gpus(box, capture, monkeypatch):
    hosts.captured_host(box.host, capture)
    monkeypatch.setenv("STOKER_SYSROOT", str(box.host))
    monkeypatch.setenv("HOME", str(box.home))
    return discover().gpus


@pytest.fixture
def victim(gpus):
    """The GPU that a job gets first."""
    return schedule([GpuRequest(GpuRequirements(1))], MachineState(gpus), 0).starts[0][0]


def plant(box, gpu, fault):
    number = int(gpu.id.removeprefix("renderD")) - 128
    if fault == "vanish":
        hosts.vanish(box.host, number)
    elif fault == "hang":
        hosts.hang(box.host, number)
    else:  # partitions find their physical GPU's counts under its PCI device
        box.write("draft", "ue: 1\nce: 0\n", ras := box.host / f"sys/bus/pci/devices/{gpu.pci}/ras")
        (ras / "draft").replace(ras / "umc_err_count")


def start(box, victim, fault):
    box.write("stoker.toml", f"[health]\nsample_interval = 0.05\ntimeout = {2 if fault == 'hang' else 60}")
    box.steps(f"- run: mark on $STOKER_GPUS; [ $STOKER_GPUS != {victim.id} ] || await never", "runs-on: gpu-1")
    return box.start("run", "--json")


def assert_it_passed_elsewhere(record, gpus, victim):
    (job,) = record["jobs"]
    (other,) = [gpu for gpu in gpus if [gpu.id] == job["gpus"]]
    assert (record["conclusion"], job["conclusion"]) == ("success", "success")
    assert other.board != victim.board
    assert list(quarantine.active_records()) == [victim.board]


@pytest.mark.parametrize(("capture", "fault"), [("mi300x-cpx", "ras"), ("vega10-2018", "hang")])
def test_a_fault_before_the_job_moves_it_to_another_gpu(box, gpus, victim, fault):
    plant(box, victim, fault)
    result = start(box, victim, fault).finish()
    assert_it_passed_elsewhere(result.json["runs"][0], gpus, victim)
    assert f"{victim.id} failed its check" in result.text
    assert f"on {victim.id}" not in box.marks
    checks = box.stoker("show", "--json").json["jobs"][0]["checks"]
    assert [(event["card"] == victim.id, event["result"]) for event in checks] == [
        (True, "fault"),
        (False, "unchecked"),
    ]


@pytest.mark.parametrize(
    ("capture", "fault"),
    [("mi210-x8", "ras"), ("mi210-x8", "hang"), ("mi308x-partitioned", "ras"), ("mi300x-cpx", "vanish")],
)
def test_a_fault_during_the_job_moves_it_to_another_gpu(box, gpus, victim, fault):
    run = start(box, victim, fault)
    box.marked(f"on {victim.id}")
    plant(box, victim, fault)
    (record,) = run.finish().json["runs"]
    assert_it_passed_elsewhere(record, gpus, victim)
    assert [(job["gpus"], job["machine_fault"]) for job in record["retried"]] == [([victim.id], True)]
    assert box.stoker("show").out.count(" a  ") == 2
