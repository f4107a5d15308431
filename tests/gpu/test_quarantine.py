"""Quarantine, its breaker, `stoker doctor`, and what leases make of them."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.hosts import amd_host, captured_host, outsider, ras, vanish
from support.shared import needs_shared

from stoker.config.labels import GpuRequirements
from stoker.errors import MachineError
from stoker.gpu.health import quarantine
from stoker.gpu.health.records import GpuIncident, HealthFinding
from stoker.gpu.inventory import discover
from stoker.gpu.leasing.leases import Lease
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.states import LeaseHolder
from stoker.gpu.probe import run_in_probe
from stoker.gpu.vendors import amd

WRONG = HealthFinding("canary", "fault", "wrong")


def states(box):
    return [gpu["state"] for gpu in box.stoker("gpus", "--json").json["gpus"]]


def lease(count=1, **request):
    return Lease(
        GpuRequest(GpuRequirements(count), **request), LeaseHolder("job", "user", os.getpid(), ""), lambda token: True
    )


def poll_lease(pending):
    while (wait := pending.poll()) and wait.kind == "driver":
        pass
    return wait.detail if wait else [gpu.id for gpu in pending.gpus]


def test_quarantine_survives_a_reboot_a_new_store_and_a_torn_write(box, gpus):
    box.stoker("quarantine", "add", "renderD128", "--reason", "fan \x1b[31mrattles")
    with (quarantine.machine_folder() / "ledger.jsonl").open("a") as ledger:
        ledger.write('{"type":"quaran')
    quarantine.add(gpus[2], "second")
    shutil.rmtree(box.host / "run", ignore_errors=True)
    box.env |= {"STOKER_HOME": str(box.top / "other"), "HOME": str(box.top)}
    assert states(box) == ["quarantined", "free", "quarantined", "free"]
    listed = box.stoker("quarantine", "list", "--json").json
    assert (listed["scope"], [record["reason"] for record in listed["quarantined"]]) == (
        "machine",
        ["fan rattles", "second"],
    )
    assert box.stoker("quarantine", "release", "--all", "--json").json["released"] == ["renderD128", "renderD130"]
    assert not quarantine.active_records()


def test_a_wrong_id_changes_nothing(box, gpus):
    assert "did you mean" in box.stoker("quarantine", "add", "renderD128", "renderD12", status=2).err
    assert not quarantine.active_records()


@needs_shared
def test_partitions_are_quarantined_with_their_physical_gpu(box):
    captured_host(box.host, "mi308x-partitioned")
    (entry,) = box.stoker("quarantine", "add", "renderD129", "--json").json["quarantined"]
    assert (len(entry["ids"]), states(box).count("quarantined")) == (4, 4)


def test_only_defects_of_the_gpu_count(gpus):
    harmless = [
        HealthFinding("disk", "fault", "full", of_machine=True),
        HealthFinding("memory", "fault", "taken", transient=True),
        HealthFinding("link", "warning", "narrow"),
        HealthFinding("canary", "unknown", "no ROCm"),
        GpuIncident(gpus[0].id, 0, "application", "Xid 31", "illegal memory access"),
        GpuIncident(gpus[0].id, 0, "hardware", "Xid 94", "contained"),
    ]
    assert quarantine.auto_quarantine(gpus[0], harmless, gpus).action == "none"
    assert quarantine.auto_quarantine(gpus[0], [*harmless, WRONG], gpus).action == "quarantined"
    assert quarantine.active_records()[gpus[0].board].reason == "wrong"


@pytest.mark.parametrize(("gpu_count", "most"), [(1, 1), (2, 1), (8, 4)])
def test_the_breaker_stops_at_half(root, gpu_count, most):
    amd_host(root, gpu_count)
    machine = discover().gpus
    actions = [quarantine.auto_quarantine(gpu, [WRONG], machine).action for gpu in machine]
    assert actions == ["quarantined"] * most + ["breaker"] * (gpu_count - most)


def test_leases_skip_quarantined_gpus(gpus):
    quarantine.add(gpus[0], "rattles")
    with pytest.raises(MachineError, match=r"renderD128 is quarantined \(rattles\)"):
        poll_lease(lease(4))
    every, named = lease(None), lease(gpus=("renderD128",), quarantined_too=True)
    assert poll_lease(every) == ["renderD129", "renderD130", "renderD131"]
    assert poll_lease(named) == ["renderD128"]
    every.release(True)
    named.release(True)


def test_a_lease_that_exchanges_its_gpus_keeps_its_turn(gpus):
    first, others, late = lease(), lease(3), lease(2)
    assert (poll_lease(first), len(poll_lease(others))) == (["renderD128"], 3)
    assert "leased by" in poll_lease(late)
    first.exchange([gpus[0].board])
    others.release(True)
    assert poll_lease(late) == ["renderD128", "renderD130"]
    assert poll_lease(first) == ["renderD129"]
    first.release(True)
    late.release(True)


def test_doctor_quarantines_and_a_release_accepts_the_errors_so_far(box, gpus):
    ras(box.host, 1, uncorrectable=2)
    outsider(box.host, os.getpid(), 2)
    report = box.stoker("doctor", "--json", status=1).json
    assert [(entry["result"], entry["action"]) for entry in report["gpus"][:2]] == [
        ("unchecked", None),
        ("fault", "quarantined"),
    ]
    assert any(
        f"pid {os.getpid()}" in finding["message"] and finding["card"] == "renderD130" for finding in report["findings"]
    )
    assert all(finding["advice"] for finding in report["findings"] if finding["level"] == "fault")
    quarantine.release(gpus[1])
    box.stoker("doctor", "renderD129")
    ras(box.host, 1, uncorrectable=3)
    assert "now quarantined" in box.stoker("doctor", "--deep", status=1).out


def test_a_gpu_that_vanished_stays_listed_and_can_be_released(box, gpus):
    quarantine.auto_quarantine(gpus[3], [WRONG], gpus)
    vanish(box.host, 3)
    assert states(box) == ["free", "free", "free", "quarantined"]
    assert "renderD131: the GPU is not found" in box.stoker("doctor", status=1).out
    box.stoker("quarantine", "release", "renderD131")
    assert not quarantine.active_records()


def test_doctor_on_a_machine_without_a_gpu(box):
    assert box.stoker("doctor", "--json").json["gpus"] == []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be two users")
def test_quarantine_is_per_user_until_root_runs_the_advised_command(monkeypatch):
    def as_user(uid, work):
        def answer():
            os.environ["HOME"] = f"{top}/home/{uid}"
            os.setuid(uid)
            os.umask(0o077)
            return work(), sorted(entry.gpu.id for entry in quarantine.active_records().values())

        return run_in_probe(list, answer, 60)

    with tempfile.TemporaryDirectory() as top:
        monkeypatch.setenv("STOKER_SYSROOT", top)
        monkeypatch.delenv("XDG_STATE_HOME", raising=False)
        amd_host(Path(top), 2)
        subprocess.run(f"chmod 755 {top}; install -d -m 1777 {top}/home", shell=True, check=True)
        first, second = discover().gpus
        assert as_user(61, lambda: quarantine.add(first, "mine"))[1] == [first.id]
        advice, seen = as_user(62, quarantine.sharing_advice)
        assert seen == []
        subprocess.run(advice.removeprefix("as root, run: "), shell=True, check=True)
        assert as_user(61, lambda: quarantine.add(second, "ours"))[1] == [first.id, second.id]
        assert as_user(62, quarantine.sharing_advice) == ["", [second.id]]
        assert as_user(62, lambda: quarantine.release(second))[1] == []


def test_a_job_that_names_no_hardware_does_not_run_without_the_gpus_that_failed(root, monkeypatch):
    amd_host(root, 1)
    monkeypatch.setattr(amd, "discover", lambda _: os._exit(1))
    vague = Lease(
        GpuRequest(GpuRequirements(None, optional=True)), LeaseHolder("job", "user", 1, ""), lambda token: True
    )
    with pytest.raises(MachineError, match="AMD's driver does not answer: its library crashed"):
        poll_lease(vague)


def test_a_record_that_release_0_1_0_wrote_is_honoured(box):
    """The line has that release's fields, and no others."""
    amd_host(box.host, 2)
    record = (
        '{"type":"quarantined","card":{"id":"renderD128","vendor":"amd","arch":"gfx90a","model":"Instinct MI210",'
        '"board":"GPU-000000000000a000","selector":"0","pci":"0000:01:00.0","memory":null,'
        '"device":"/dev/dri/renderD128","island":"xgmi-1","numa":0,"processes":[],"vbios":"","driver":"6.8.0",'
        '"partition":false,"shares_memory":false,"node":1,"in_sysfs":false},"at":1790000000.5,"host":"box",'
        '"boot":"earlier","user":"root","evidence":[{"check":"operator","message":"fan","advice":""}],'
        '"automatic":false,"job":""}'
    )
    box.write("var/lib/stoker/quarantine/ledger.jsonl", f"{record}\n", box.host)
    assert box.stoker("exec", "printenv", "STOKER_GPUS").out == "renderD129\n"
