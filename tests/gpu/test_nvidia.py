"""NVIDIA discovery and health, through the real pynvml and a stand-in for the driver's libraries."""

import os

import pytest
from support.nvidia_hosts import GPU_IS_LOST, NO_PERMISSION, NvidiaHost


def listing(box):
    return box.stoker("gpus", "--json").json


def test_discovery_of_gpus_mig_instances_and_nvlink_groups(box):
    host = NvidiaHost(box, 6)
    instances = host.partition(1, 2)
    host.set(2, pid=os.getpid())
    host.set(5, name="NVIDIA L4", capability=89, memory=24 << 30, nvlink=9)
    gpus = {gpu["id"]: gpu for gpu in listing(box)["gpus"]}
    assert list(gpus) == [host.ids[0], *instances, *host.ids[2:]]
    first, instance, last = gpus[host.ids[0]], gpus[instances[1]], gpus[host.ids[5]]
    assert (first["arch"], first["memory"], first["driver"]) == ("sm90", 80 << 30, "580.65.06")
    assert (instance["board"], instance["memory"], instance["partition"]) == (host.ids[1], 10 << 30, True)
    assert (last["model"], last["arch"], last["pci"], last["device"]) == (
        "NVIDIA L4",
        "sm89",
        "0000:06:00.0",
        "/dev/nvidia5",
    )
    assert first["island"] == gpus[host.ids[3]]["island"] != gpus[host.ids[4]]["island"] == ""
    assert [name for name, gpu in gpus.items() if gpu["state"] == "busy"] == [host.ids[2]]


def test_a_job_gets_gpus_that_share_nvlink(box):
    host = NvidiaHost(box, 4)
    for n in range(4):
        host.set(n, nvlink=n % 2)
    assert box.stoker("exec", "--gpus", 2, "cuda-gpus").out.split() == host.ids[::2]


def test_a_lost_gpu_is_named_and_a_forbidden_one_is_not(box):
    host = NvidiaHost(box, 3)
    host.set(0, nvml_error=GPU_IS_LOST)
    host.set(1, nvml_error=NO_PERMISSION)
    found = listing(box)
    assert [gpu["id"] for gpu in found["gpus"]] == host.ids[2:]
    assert found["notes"] == ["NVIDIA GPU 0 does not answer: GPU is lost"]


def test_an_old_driver_that_lacks_calls_still_works(box):
    host = NvidiaHost(box, 2, old_driver=True)
    host.set(0, pid=os.getpid())
    found = listing(box)
    assert ([gpu["state"] for gpu in found["gpus"]], found["notes"]) == (["busy", "free"], [])
    result = box.stoker("exec", "cuda-gpus")
    assert result.out.split() == host.ids[1:]
    assert "ended unexpectedly" not in result.text and "cannot be watched" not in result.text


def test_the_check_finds_each_kind_of_fault(box):
    planted = [
        ({"uncorrectable": 1}, "errors", "fault"),
        ({"corrected": 100_000}, "errors", "warning"),
        ({"remap_failed": 1}, "remapping", "fault"),
        ({"remap_pending": 1}, "remapping", "warning"),
        ({"throttles": 0x48}, "throttling", "fault"),
        ({"recovery": 1}, "driver", "fault"),
        ({"lanes": 4}, "link", "warning"),
        ({"used": 60 << 30}, "memory", "fault"),
    ]
    host = NvidiaHost(box, len(planted) + 1)
    for n, (facts, _, _) in enumerate(planted):
        host.set(n, **facts)
    report = box.stoker("doctor", "--json", status=1).json
    found = [
        (finding["card"], finding["check"], finding["level"])
        for finding in report["findings"]
        if finding["card"] and finding["level"] != "unknown"
    ]
    assert found == [(host.ids[n], check, level) for n, (_, check, level) in enumerate(planted)]
    assert [n for n, gpu in enumerate(report["gpus"]) if gpu["action"] == "quarantined"] == [0, 2, 4, 5]


@pytest.mark.parametrize(
    ("facts", "said", "status"),
    [
        ({"xid": 31}, "illegal memory access", 1),
        ({"xid": 48}, "double-bit", 3),
        ({"xid": 149}, "NVLink error", 1),
        ({"recovery": 1, "xid": 145}, "NVLink error", 3),
        ({"uncorrectable": 2}, "rose from 0 to 2", 3),
        ({"nvml_error": GPU_IS_LOST}, "has vanished", 3),
    ],
)
def test_incidents_are_attributed_to_the_job_or_the_gpu(box, facts, said, status):
    host = NvidiaHost(box, 2)
    command = box.start("exec", "sh", "-c", "mark up; await go; exit 1")
    box.marked("up")
    host.set(0, **facts)
    command.wait_for_output(said)
    box.mark("go")
    command.finish(status)
    quarantined = box.stoker("quarantine", "list", "--json").json["quarantined"]
    assert [record["board"] for record in quarantined] == (host.ids[:1] if status == 3 else [])


def test_a_fatal_nvlink_error_is_not_lost_among_harmless_ones(box):
    host = NvidiaHost(box, 1)
    command = box.start("exec", "sh", "-c", "mark up; await go; exit 1")
    box.marked("up")
    host.kernel_says(0, 149, "NETIR_BER_EVENT Nonfatal XC0 i0 Link 03 (0x00086226 0x00000001)")
    host.kernel_says(0, 149, "NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x026101c6 0x00000000)")
    host.kernel_says(0, 149, "NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x004505c6 0x00000000)")
    box.mark("go")
    assert "is quarantined" in command.finish(3).text
