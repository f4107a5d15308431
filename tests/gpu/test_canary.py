"""The HIP canary's kernels and the canary's procedure, on a stand-in for ROCm that computes on the CPU."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.hosts import ras, telemetry
from support.planted import canary_on, with_wrong_byte
from support.shared import ROOT

from stoker.config.containers import ContainersConfig
from stoker.config.health import HealthConfig
from stoker.gpu import canary
from stoker.gpu.canary.hip import Hip
from stoker.gpu.health import monitor, quarantine
from stoker.gpu.health.canary_runner import run_on_gpu
from stoker.gpu.health.check import HealthCheck
from stoker.gpu.health.doctor import DoctorCheck
from stoker.gpu.health.records import HealthFinding
from stoker.gpu.inventory import discover

FOLDER = Path(canary.__file__).parent


@pytest.fixture(scope="session")
def rocm(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    (lib := tmp_path_factory.mktemp("rocm") / "lib").mkdir()
    source = ROOT / "tests/support/hip_stand_in.cpp"
    subprocess.run(["g++", "-O1", "-shared", "-fPIC", f"-I{FOLDER}", source, "-o", lib / "libamdhip64.so"], check=True)
    (lib / "libhiprtc.so").symlink_to("libamdhip64.so")
    return lib.parent


@pytest.fixture
def check(root, gpus, rocm, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(rocm))
    ras(root, 0)

    def check(fault="", share=True, canary=run_on_gpu, containers=None, **settings):
        monkeypatch.setenv("STAND_IN_FAULT", fault)
        return HealthCheck(
            gpus[:1],
            HealthConfig(**settings).with_container_settings(containers or ContainersConfig()),
            root,
            share,
            canary=canary,
        ).wait()[0]

    return check


def test_the_kernels_give_what_python_expects(check):
    checkup = check(share=False)
    assert (checkup.result, checkup.findings, checkup.units) == ("pass", (), 2)
    assert checkup.arithmetic == ("integer", "float32", "float64", "matrix")
    assert (checkup.free_memory, checkup.verified_memory) == (128 << 20, 64 << 20)


def test_a_matrix_unit_that_is_inexact_on_negative_numbers_passes(check):
    """RDNA's is, though every sum would fit."""
    assert check("inexact below zero").result == "pass"


def test_a_shared_gpu_gets_a_gentle_check(check):
    assert check(share=True).verified_memory == 16 << 20


def test_the_canarys_work_is_not_counted_as_the_jobs(check, root, gpus, monkeypatch):
    monkeypatch.setattr(monitor, "_UTILISATION_LAG", 3600)
    telemetry(root, 0, used=5, busy=100)
    sample = monitor.GpuMonitor(gpus[:1], HealthConfig(), [check()]).finish()[-1]
    assert (sample.memory, sample.utilisation) == (5, None)


def test_one_wrong_byte_is_caught(check):
    (finding,) = check(canary=canary_on(with_wrong_byte(Hip))).findings
    assert finding.level == "fault"
    assert "wrong in 1 place," in finding.message


@pytest.mark.parametrize(
    ("fault", "result", "words"),
    [
        ("float32", "fault", "wrong float32 arithmetic on multiprocessor 1"),
        ("one matrix", "fault", "wrong matrix arithmetic on multiprocessor 1"),
        ("ECC", "fault", "hipErrorECCNotCorrectable"),
        ("no work", "fault", "read back 0 bytes"),
        ("all matrices", "unchecked", "points at ROCm's compiler"),
        ("idle unit", "unchecked", "only 1 of 2 multiprocessors"),
        ("no device", "unchecked", "hipErrorNoDevice"),
        ("crash", "unchecked", "the canary ended unexpectedly"),
        ("abort", "fault", "ROCm aborted"),
        ("compiler aborts", "unchecked", "the canary ended unexpectedly"),
    ],
)
def test_each_planted_defect_gives_the_expected_result(check, fault, result, words):
    checkup = check(fault)
    (finding,) = checkup.findings
    assert checkup.result == result
    assert words in finding.message


def test_a_kernel_that_never_ends_is_a_fault(check):
    checkup = check("hang", timeout=2)
    assert (checkup.result, checkup.findings[0].message) == ("fault", "the canary hung: no answer in 2 s")


def test_the_canary_runs_in_an_image_if_the_host_has_no_working_rocm(check, box, monkeypatch):
    """The engine is a stand-in, which runs the mounted folder with a Python that cannot see Stoker."""
    script = f"""
        echo "$@" > {box.top}/arguments; cd {box.top}
        while [ "$1" != -- ]; do case $1 in --volume=*) from=${{1#*=}}; cp -r "${{from%%:*}}" canary;; esac; shift; done
        [ "$2" = rocm/dev ] || {{ echo "No such image: $2" >&2; exit 125; }}
        shift 2; STAND_IN_FAULT=$IMAGE_FAULT {sys.executable} -E -S "$@"; exit $?
    """
    box.command("docker", script)
    monkeypatch.setenv("PATH", box.env["PATH"])
    assert check("no device", hip_image="rocm/dev").result == "pass"
    assert "--device=/dev/kfd --device=/dev/dri/renderD128 " in (box.top / "arguments").read_text()
    for fault, result in (("abort", "fault"), ("compiler aborts", "unchecked")):
        with monkeypatch.context() as image:
            image.setenv("IMAGE_FAULT", fault)
            assert check("no device", hip_image="rocm/dev").result == result
    missing = check("no device", hip_image="rocm/absent")
    assert missing.result == "unchecked"
    assert "No such image" in missing.findings[0].message
    box.command("podman", script)
    box.command("docker", "exit 125")
    site = ContainersConfig(engine="podman", images={"rocm/absent": "rocm/dev"})
    assert check("no device", hip_image="rocm/absent", containers=site).result == "pass"


def test_a_soak_releases_only_what_stoker_quarantined_and_now_passes(check, root, gpus):
    for gpu in gpus[:2]:
        quarantine.auto_quarantine(gpu, [HealthFinding("canary", "fault", "wrong")], gpus)
    quarantine.add(gpus[2], "added manually")
    ras(root, 1, uncorrectable=1)

    def actions(soak):
        doctor = DoctorCheck(HealthConfig(), root, lambda token: True, share=True, soak=soak, canary=run_on_gpu)
        return [diagnosis.action for diagnosis in doctor.examine(discover())]

    assert actions(soak=0) == [""] * 4
    assert actions(soak=0.1) == ["released", "", "", ""]
    assert set(quarantine.active_records()) == {gpus[1].board, gpus[2].board}
