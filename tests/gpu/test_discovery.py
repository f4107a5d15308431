import pytest
from support.hosts import amd_host, captured_desktop, captured_host, reported_host
from support.shared import needs_shared

from stoker.config.health import HealthConfig
from stoker.gpu.health.check import HealthCheck
from stoker.gpu.health.monitor import GpuMonitor
from stoker.gpu.inventory import discover


@needs_shared
@pytest.mark.parametrize(
    ("capture", "arch", "model", "count", "physical_count"),
    [
        ("mi210-x8", "gfx90a", "Instinct MI210", 8, 8),
        ("mi300x-cpx", "gfx942", "Instinct MI300X", 63, 8),
        ("mi308x-partitioned", "gfx942", "Instinct MI308X", 32, 8),
        ("vega10-2018", "gfx900", "Instinct MI25", 2, 2),
    ],
)
def test_captured_servers(root, capture, arch, model, count, physical_count):
    captured_host(root, capture)
    gpus = discover().gpus
    kinds = {(gpu.vendor, gpu.arch, gpu.model, gpu.processes, gpu.partition) for gpu in gpus}
    assert kinds == {("amd", arch, model, (), count > physical_count)}
    assert (len({gpu.id for gpu in gpus}), len({gpu.board for gpu in gpus})) == (count, physical_count)
    one_per_physical_gpu = list({gpu.board: gpu for gpu in gpus}.values())
    assert {checkup.result for checkup in HealthCheck(one_per_physical_gpu, HealthConfig(), root).wait()} == {
        "unchecked"
    }


@needs_shared
@pytest.mark.parametrize(
    ("capture", "arch", "count", "reading"),
    [
        ("mi100_rocm571", "gfx908", 6, (6782976, 39, 31)),
        ("mi100_rocm602", "gfx908", 4, (6750208, 36, 53)),
        ("rx6700xt_rocm430", "gfx1031", 1, (1622728704, 6, 45)),
        ("rx6700xt_rocm571", "gfx1031", 1, (1564491776, 6, 45)),
        ("rx6700xt_rocm602", "gfx1031", 1, (1572757504, None, 45)),
        ("rx6700xt_rocm612", "gfx1031", 1, (1572745216, 6, 45)),
        ("vega-10-XT", "gfx900", 1, (17776640, 15, 39)),
        ("vega-20-WKS-GL-XE", "gfx906", 1, (10850304, 26, 36)),
    ],
)
def test_machines_that_rocm_smi_reported(root, capture, arch, count, reading):
    reported = reported_host(root, capture)
    gpus = discover().gpus
    assert [(gpu.arch, gpu.pci, gpu.vbios) for gpu in gpus] == [
        (arch, entry["PCI Bus"].lower(), entry["VBIOS version"]) for entry in reported
    ]
    assert len({gpu.board for gpu in gpus}) == count
    assert "fault" not in {checkup.result for checkup in HealthCheck(gpus, HealthConfig(), root).wait()}
    sample = GpuMonitor(gpus[:1], HealthConfig()).finish()[-1]
    assert (sample.memory, sample.watts, sample.celsius) == reading


@needs_shared
@pytest.mark.parametrize(
    ("capture", "apu", "vbios", "reading"),
    [
        ("phoenix", ("gfx1103", 31433977856), "113-PHXGENERIC-001", (0, 1272893440 + 211398656, 3.103, 25)),
        ("strixpoint", ("gfx1150", 16441004032), "113-STRIXEMU-001", (0.03, 514580480 + 3946811392, 9.087, 38)),
        ("rx9070xt", None, "113-EXT109069-101", (0.03, None, 55, 42)),
    ],
)
def test_captured_desktops(root, capture, apu, vbios, reading):
    captured_desktop(root, capture)
    (gpu,) = discover().gpus
    assert ((gpu.arch, gpu.memory) if gpu.shares_memory else None, gpu.vbios) == (apu, vbios)
    (checkup,) = HealthCheck([gpu], HealthConfig(), root).wait()
    assert {finding.level for finding in checkup.findings} == {"unknown"}  # the desktop's memory is no fault
    sample = GpuMonitor([gpu], HealthConfig()).finish()[-1]
    assert (sample.utilisation, sample.memory, sample.watts, sample.celsius, sample.throttled) == (*reading, ())


def test_a_gpu_without_its_device_is_named_and_left_out(box):
    amd_host(box.host, 2)
    (box.host / "dev/dri/renderD128").unlink()
    result = box.stoker("gpus")
    assert "cannot open /dev/dri/renderD128" in result.err
    assert "renderD129  Instinct MI210  gfx90a" in result.out
    box.steps("- run: mark $ROCR_VISIBLE_DEVICES", job="runs-on: rocm")
    box.run()
    assert box.marks == ["0"]  # ROCr numbers the GPUs that it can open


def test_configuration_outranks_the_label(box):
    amd_host(box.host, 2)
    box.steps("- run: mark $STOKER_GPUS", job="runs-on: [self-hosted, linux-gfx1151-big]")
    text = box.run(status=3).text
    assert "gfx1151" in text
    assert "2 x Instinct MI210 (gfx90a)" in text
    box.write("stoker.toml", '[runners."linux-gfx1151-*"]\ngpus = 1')
    box.run()
    assert box.marks == ["renderD128"]
