"""A GPU that is there and cannot be used is the machine's fault. NVIDIA's driver is a stand-in."""

import pytest
from support.hosts import NODES, amd_host, pci_device
from support.nvidia_hosts import DRIVER_NOT_LOADED, VERSION_MISMATCH, NvidiaHost

from stoker.gpu.inventory import discover

H100, RTX_4090 = (0x10DE, 0x2330, 0x030200), (0x10DE, 0x2684, 0x030000)
MI300X, RX_7900, RADEON_780M = (0x1002, 0x74A1, 0x120000), (0x1002, 0x744C, 0x030000), (0x1002, 0x15BF, 0x030000)


def only_the_cpu_job_runs(box, cause):
    box.jobs("""
        cpu:
          steps: [{run: mark cpu}]
        vague:
          runs-on: self-hosted
          steps: [{run: mark vague}]
        any:
          runs-on: gpu
          steps: [{run: mark any}]
    """)
    assert cause in box.run(status=3).text
    assert box.marks == ["cpu"]
    assert box.stoker("quarantine", "list", "--json").json["quarantined"] == []
    assert cause in box.stoker("doctor", status=1).text


@pytest.mark.parametrize(("status", "canary"), [(802, "true"), (803, "false"), (999, "true")])
def test_cuda_that_does_not_start(box, status, canary):
    NvidiaHost(box, 2).set_driver(cuda_error=status)
    box.write("stoker.toml", f"[health]\ncanary = {canary}", box.home / ".config/stoker")
    only_the_cpu_job_runs(box, f"({status})")


@pytest.mark.parametrize("facts", [{"cuda_error": 999}, {"hidden_from_cuda": 1}, {"context_error": 46}])
def test_a_job_moves_on_from_the_one_gpu_that_cuda_cannot_use(box, facts):
    host = NvidiaHost(box, 2)
    host.set(0, **facts)
    result = box.stoker("exec", "cuda-gpus")
    assert result.out.split() == host.ids[1:]
    assert f"{host.ids[0]} failed its check" in result.err


@pytest.mark.parametrize(("status", "cause"), [(DRIVER_NOT_LOADED, "not loaded"), (VERSION_MISMATCH, "mismatch")])
def test_an_nvidia_driver_that_is_not_loaded_or_does_not_match(box, status, cause):
    NvidiaHost(box, 1).set_driver(nvml_error=status)
    pci_device(box.host, 1, *H100, "nouveau")
    only_the_cpu_job_runs(box, cause)


def test_mig_mode_without_instances_as_after_a_reboot(box):
    NvidiaHost(box, 1).partition(0, 0)
    only_the_cpu_job_runs(box, "has no MIG instance")


def test_an_amd_driver_that_is_not_loaded(box):
    pci_device(box.host, 1, *MI300X)
    only_the_cpu_job_runs(box, "not loaded")


def test_integrated_graphics_do_not_stand_in_for_a_gpu_without_a_driver(box):
    amd_host(box.host, 1)
    path = box.host / NODES / "1/properties"
    path.write_text(path.read_text().replace("90010", "100306"))
    pci_device(box.host, 2, *RTX_4090)
    only_the_cpu_job_runs(box, "not loaded")
    box.stoker("exec", "--vendor", "amd", "true")


@pytest.mark.parametrize(
    ("device", "driver", "is_fault"),
    [
        (H100, None, True),
        (RTX_4090, None, True),
        (RX_7900, None, True),
        (MI300X, "amdgpu", True),
        pytest.param(H100, "nvidia", False, id="a container that was given no GPU"),
        pytest.param(RTX_4090, "nouveau", False, id="a desktop without NVIDIA's software"),
        (H100, "vfio-pci", False),
        (MI300X, "vfio-pci", False),
        (RTX_4090, "pci-stub", False),
        (RADEON_780M, None, False),
        (RADEON_780M, "amdgpu", False),
        pytest.param((0x8086, 0x46A6, 0x030000), None, False, id="Intel's graphics"),
        pytest.param((0x10DE, 0x22A3, 0x068000), None, False, id="an NVSwitch"),
    ],
)
def test_which_pci_devices_need_a_driver(root, device, driver, is_fault):
    pci_device(root, 1, *device, driver)
    assert discover().driver_fails == is_fault
