"""The health checks and the monitor, with faults planted in stand-in files and a stand-in for NVML."""

import os
import shutil
from types import SimpleNamespace

import pynvml
import pytest
from msgspec.structs import replace
from support.box import alive, until
from support.hosts import NODES, device_file, hang, kernel_says, outsider, ras, telemetry, vanish

from stoker.config.health import HealthConfig
from stoker.gpu.health.after_job import check_after_job
from stoker.gpu.health.check import HealthCheck
from stoker.gpu.health.monitor import GpuMonitor
from stoker.gpu.health.records import GpuIncident, GpuSample
from stoker.gpu.inventory import Discovery, discover
from stoker.gpu.model import Gpu
from stoker.gpu.vendors import amd, kernel_log

H100 = Gpu("GPU-1", "nvidia", "sm90", "H100", "GPU-1", "GPU-1", pci="0000:1b:00.0")
MI210 = Gpu("renderD128", "amd", "gfx90a", "MI210", "GPU-a", "0", pci="0000:1b:00.0")


def check(gpus, root, share=False, **settings):
    return HealthCheck(gpus, HealthConfig(**settings), root, share).wait()


def problems(checkup):
    return {(finding.check, finding.level) for finding in checkup.findings if finding.level != "unknown"}


def incidents(seen):
    return [
        (observation.gpu, observation.cause, observation.code, observation.quarantines)
        for observation in seen
        if isinstance(observation, GpuIncident)
    ]


def plant(root, gpu, name, text):
    (path := device_file(root, gpu, name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_what_could_not_be_checked_is_neither_a_pass_nor_a_fault(root, gpus):
    ras(root, 0)
    assert [result.result for result in check(gpus[:2], root)] == ["unchecked", "unchecked"]
    assert [result.result for result in check(gpus[:2], root, canary=False, command="true")] == ["pass", "unchecked"]


@pytest.mark.parametrize(
    ("name", "text", "finding"),
    [
        ("ras/umc_err_count", "ue: 1\nce: 0\n", ("errors", "fault")),
        ("ras/umc_err_count", "ue: 0\nce: 0\nde: 1\n", ("errors", "warning")),
        ("ras/umc_err_count", "ue: 0\nce: 12\n", None),
        ("ras/umc_err_count", "\0nonsense", None),
        ("ras/gpu_vram_bad_pages", "0x00000001 : 0x00001000 : R\n", None),
        ("ras/gpu_vram_bad_pages", "0x00000001 : 0x00001000 : P\n", ("remapping", "warning")),
        ("ras/gpu_vram_bad_pages", "0x00000001 : 0x00001000 : F\n", ("remapping", "fault")),
        ("current_link_width", "4\n", ("link", "warning")),
        ("hwmon/hwmon3/temp2_input", "101000\n", ("throttling", "warning")),
    ],
)
def test_passive_checks(root, gpus, name, text, finding):
    for file, value in {"max_link_width": "16", "hwmon/hwmon3/temp2_crit": "100000", name: text}.items():
        plant(root, 0, file, value)
    assert problems(check(gpus[:1], root)[0]) == ({finding} if finding else set())


def test_occupied_memory_moves_the_job_but_is_not_a_defect(root, gpus):
    telemetry(root, 0, used=40 << 30)
    (fault,) = [finding for finding in check(gpus[:1], root)[0].findings if finding.level == "fault"]
    assert (fault.message, fault.transient) == ("only 24.0 GiB of 64.0 GiB is free", True)
    assert not problems(check(gpus[:1], root, share=True)[0])
    plant(root, 0, "drm/card1/card1-DP-1/enabled", "enabled\n")
    assert not problems(check(gpus[:1], root)[0])


def test_a_full_disk_is_the_machines_fault(root, gpus):
    (checkup,) = check(gpus[:1], root / "not/there/yet", min_free_disk_gib=1e6)
    assert [finding.of_machine for finding in checkup.findings if finding.level == "fault"] == [True]


def test_a_hung_gpu_and_a_vanished_one_do_not_hold_up_the_others(root, gpus):
    hang(root, 0)
    vanish(root, 1)
    shutil.rmtree(root / NODES / "3")
    checkups = check(gpus, root, timeout=2)
    assert list(map(problems, checkups)) == [{("driver", "fault")}, {("device", "fault")}, {("device", "fault")}, set()]


def test_gpus_are_checked_at_once(root, gpus):
    meet = f"touch {root}/$STOKER_GPUS.here; until [ $(ls {root}/*.here | wc -l) = 4 ]; do sleep 0.02; done"
    assert not any(map(problems, check(gpus, root, command=meet)))


def test_the_configured_check_command(root, gpus):
    command = "case $ROCR_VISIBLE_DEVICES in 1) echo fan stuck; exit 1;; 2) exit 77;; 3) no-such-program;; esac"
    command_findings = [
        [finding for finding in checkup.findings if finding.check == "command"]
        for checkup in check(gpus, root, command=command)
    ]
    assert [[finding.level for finding in findings] for findings in command_findings] == [
        [],
        ["fault"],
        ["unknown"],
        ["unknown"],
    ]
    assert command_findings[1][0].message.endswith("status 1: fan stuck")


def test_a_command_that_hangs_is_ended(root, gpus):
    (checkup,) = check(gpus[:1], root, command=f"sleep 300 & echo $! > {root}/pid; wait", timeout=2)
    assert problems(checkup) == {("command", "fault")}
    until(lambda: not alive(int((root / "pid").read_text())))


def test_a_gpu_that_hangs_at_discovery_fails_its_check(root, gpus, monkeypatch):
    monkeypatch.setattr(amd, "_DEVICE_TIMEOUT", 0.1)
    hang(root, 0, "vbios_version")
    first, *others = discover().gpus
    assert len(others) == 3
    assert problems(check([first], root, timeout=1)[0]) == {("driver", "fault")}


def test_discovery_outlives_a_hung_driver(root, gpus):
    (root / NODES / "1/properties").unlink()
    os.mkfifo(root / NODES / "1/properties")
    discovery = Discovery()
    assert discovery.result(timeout=0.05) is None
    discovery.started -= 60
    assert discovery.result().notes == ["AMD's driver does not answer: it hung for 15 s"]


def test_the_monitor_sees_even_the_first_and_last_instant(root, gpus):
    for gpu in range(4):
        ras(root, gpu)
    checkups = check(gpus, root)
    ras(root, 0, uncorrectable=1)
    watch = GpuMonitor(gpus, HealthConfig(sample_interval=3600), checkups)
    ras(root, 1, corrected=5)
    vanish(root, 2)
    telemetry(root, 3, used=1 << 30, busy=80)
    for _ in range(100):
        kernel_says(root, 3, "[gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:8 pasid:32770)")
    seen = watch.finish()
    assert sorted(incidents(seen)) == [
        ("renderD128", "hardware", "umc uncorrectable", True),
        ("renderD129", "notice", "umc corrected", False),
        ("renderD130", "hardware", "vanished", True),
        ("renderD131", "application", "amdgpu page fault", False),
    ]
    last = [
        observation for observation in seen if isinstance(observation, GpuSample) and observation.gpu == "renderD131"
    ][-1]
    assert (last.memory, last.utilisation) == (1 << 30, 0.8)


def test_the_monitor_reports_a_gpu_that_hangs(root, gpus):
    watch = GpuMonitor(gpus[:1], HealthConfig(timeout=1, sample_interval=0.05))
    hang(root, 0)
    assert until(lambda: incidents(watch.read())) == [("renderD128", "hardware", "hung", True)]
    assert not incidents(watch.finish())


def test_an_unloaded_driver_quarantines_no_gpu(root, gpus):
    (root / "dev/kfd").unlink()
    assert incidents(GpuMonitor(gpus[:1], HealthConfig()).finish()) == [("renderD128", "hardware", "vanished", False)]


@pytest.mark.parametrize(
    ("gpu", "line", "verdict"),
    [
        (H100, "NVRM: Xid (PCI:0000:1b:00): 31, pid=723, name=python3, channel 0x0000000a", ("application", False)),
        (H100, "NVRM: Xid (PCI:0000:1b:00): 94, pid=1, Contained: SM (0x1)", ("hardware", False)),
        (H100, "NVRM: Xid (PCI:0000:1b:00): 48, An uncorrectable double bit error", ("hardware", True)),
        (H100, "NVRM: Xid (PCI:0000:1b:00): 999, new", ("notice", False)),
        (H100, "NVRM: GPU 0000:1b:00.0: GPU has fallen off the bus.", ("hardware", True)),
        (H100, "NVRM: Xid (PCI:0000:1c:00): 79, GPU has fallen off the bus.", None),
        (
            MI210,
            "amdgpu 0000:1b:00.0: amdgpu: 2 new uncorrectable hardware errors detected in umc block",
            ("hardware", True),
        ),
        (MI210, "amdgpu 0000:1b:00.0: amdgpu: 2 uncorrectable hardware errors detected in umc block", None),
        (MI210, "amdgpu 0000:1b:00.0: amdgpu: GPU reset begin!", ("notice", False)),
        (MI210, "amdgpu 0000:1b:00.0: amdgpu: GPU reset(2) failed", ("hardware", True)),
        (replace(MI210, partition=True), "amdgpu 0000:1b:00.0: amdgpu: [gfxhub0] retry page fault", ("notice", False)),
    ],
)
def test_kernel_messages_are_attributed_to_the_job_or_the_hardware(gpu, line, verdict):
    incident = kernel_log.parse_line(gpu, line)
    assert (incident and (incident.cause, incident.quarantines)) == verdict


@pytest.mark.parametrize(
    ("report", "verdict"),
    [
        *((f"{xid}, pid=1, name=python", ("hardware", True)) for xid in (46, 110, 136, 155, 156, 158)),
        ("144, SAW_MVB Nonfatal XC0 i0 Link 00 (0x00000001 0x00000001)", ("notice", False)),
        ("144, SAW_MVB Fatal XC0 i0 Link 00 (0x00000001 0x00000002)", ("hardware", True)),
        ("145, pid=7, name=Fatal XC0, RLW_RXPIPE Nonfatal XC0 i0 Link 13 (0x0409a0c2 0x00000008)", ("notice", False)),
        ("145, RLW_REMAP Fatal XC0 i0 Link 00 (0x00000004 0x00000040)", ("hardware", True)),
        ("146, TLW_RX/TLW_RX_PIPE0 Fatal XC0 i0 Link 00 (0x0000000a 0x00000004)", ("hardware", True)),
        ("149, NETIR_BER_EVENT  Nonfatal XC0 i0 Link 03 (0x00086226 0x00000001)", ("notice", False)),
        ("149, NETIR Fatal   XC0 i0 Link -1 (0x000fe406 0x00000000)", ("hardware", True)),
        ("149, NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x004505c6 0x00000000)", ("hardware", True)),
        ("149, NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x026101c6 0x00000000)", ("hardware", False)),
        ("150, MSE_WATCHDOG Fatal XC0 i0 Link -1 (0x00000000 0x00000000)", ("hardware", True)),
        ("154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)", ("hardware", True)),
        ("154, GPU recovery action changed from 0x0 (None) to 0x3 (Drain P2P)", ("notice", False)),
        ("154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", ("notice", False)),
    ],
)
def test_xids_follow_nvidias_catalogue(report, verdict):
    incident = kernel_log.parse_line(H100, f"NVRM: Xid (PCI:0000:1b:00): {report}")
    assert (incident.cause, incident.quarantines) == verdict


def test_the_aca_counters_of_an_mi300_are_read(root, gpus):
    ras(root, 0, uncorrectable=1, aca=True)
    ras(root, 1, aca=True)
    broken, healthy = check(gpus[:2], root)
    assert [finding.message for finding in broken.findings] == [
        "umc uncorrectable errors since the driver was loaded: 1"
    ]
    assert [finding.check for finding in healthy.findings] == ["canary"]
    ras(root, 1, uncorrectable=1, aca=True)
    seen = GpuMonitor(gpus[1:2], HealthConfig(), [healthy]).finish()
    assert incidents(seen) == [("renderD129", "hardware", "umc uncorrectable", True)]


def test_memory_that_does_not_come_back_is_reported_with_its_holder(root, gpus):
    for gpu in range(3):
        telemetry(root, gpu, used=1 << 30)
    checkups = check(gpus, root)
    telemetry(root, 0, used=3 << 30)
    telemetry(root, 1, used=3 << 30)
    outsider(root, os.getpid(), 1)
    leaked, held = (finding.message for finding in check_after_job(gpus, HealthConfig(timeout=1), checkups))
    assert leaked == "2.0 GiB of renderD128's memory did not come back, and no process is seen to hold it"
    assert held.startswith(
        f"2.0 GiB of renderD129's memory did not come back; it is used outside Stoker by pid {os.getpid()}"
    )


@pytest.mark.parametrize(
    ("answers", "finding"),
    [
        ({}, None),
        ({"GetTotalEccErrors": 2}, ("errors", "fault")),
        ({"GetRemappedRows": (0, 9, 0, 1)}, ("remapping", "fault")),
        ({"GetRemappedRows": (0, 1, 1, 0)}, ("remapping", "warning")),
        ({"GetCurrentClocksThrottleReasons": 0x05}, None),
        ({"GetCurrentClocksThrottleReasons": 0x48}, ("throttling", "warning")),
        ({"GetCurrentClocksThrottleReasons": 0x48, "GetTotalEccErrors": 0}, ("throttling", "fault")),
        ({"GetCurrPcieLinkWidth": 8, "GetMaxPcieLinkWidth": 16}, ("link", "warning")),
        ({"GetMemoryInfo": pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)}, ("device", "fault")),
    ],
)
def test_what_nvml_reports(root, monkeypatch, answers, finding):
    def query(name):
        def answer(*_):
            value = known.get(name, pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED))
            if isinstance(value, Exception):
                raise value
            return value

        return answer

    known = {
        "GetHandleByUUID": "handle",
        "GetMemoryInfo": SimpleNamespace(used=0, total=80 << 30, reserved=0),
    } | answers
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    for name in filter(lambda name: name.startswith("nvmlDevice"), dir(pynvml)):
        monkeypatch.setattr(pynvml, name, query(name.removeprefix("nvmlDevice")))
    (checkup,) = check([H100], root, canary=False, command="true")
    assert problems(checkup) == ({finding} if finding else set())
    assert checkup.result != "unchecked"
