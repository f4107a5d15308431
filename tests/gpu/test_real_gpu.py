"""The health check and the monitor on a real NVIDIA GPU. Nothing else may be using it."""

import re
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest
from msgspec.structs import replace
from support import nvidia
from support.box import until
from support.nvidia_hosts import add_cuda_program
from support.planted import canary_on, with_changed_code, with_wrong_byte

from stoker.config.health import HealthConfig
from stoker.gpu.canary.cuda import Cuda
from stoker.gpu.health import quarantine
from stoker.gpu.health.after_job import check_after_job
from stoker.gpu.health.check import HealthCheck
from stoker.gpu.health.monitor import GpuMonitor
from stoker.gpu.health.records import GpuIncident, GpuSample
from stoker.gpu.leasing.cuda_numbers import CudaNumberSearch

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return nvidia.real_gpu()


@contextmanager
def working(gpu, what):
    command = ["env", f"CUDA_VISIBLE_DEVICES={gpu.id}", sys.executable, "-P", nvidia.__file__, what]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process, process.stdout.readline()
        finally:
            process.kill()


def check(gpu, folder, **options):
    return HealthCheck([gpu], HealthConfig(), folder, **options).wait()[0]


def test_a_healthy_gpu_passes(gpu, tmp_path):
    checkup = check(gpu, tmp_path)
    print(gpu, checkup)
    assert checkup.result == "pass"
    assert checkup.verified_memory >= 0.95 * checkup.free_memory > 0.9 * gpu.memory
    assert checkup.arithmetic == ("integer", "float32", "float64", "matrix")
    assert check(gpu, tmp_path, share=True).verified_memory == 256 << 20


def test_the_numbers_that_a_job_gets_name_its_leased_gpus(gpu, box):
    del box.env["STOKER_SYSROOT"]
    add_cuda_program(box)
    script = "echo $STOKER_GPUS $CUDA_VISIBLE_DEVICES; cuda-gpus"
    for count in (1, "all"):
        leased, numbers, *seen = box.stoker("exec", "--gpus", count, "sh", "-c", script).out.split()
        print(leased, numbers, seen)
        assert seen == leased.split(",")
        assert all(number.isdecimal() for number in numbers.split(","))


def test_in_a_sandbox_only_a_job_with_a_lease_finds_a_gpu_and_its_leak_is_seen_and_ended(gpu, box):
    del box.env["STOKER_SYSROOT"]
    add_cuda_program(box)
    look = "mark $GITHUB_JOB $PPID $(CUDA_VISIBLE_DEVICES=0 cuda-gpus) $(nvidia-smi -L | grep -c UUID)"
    box.jobs(f"""
        none:
          steps: [run: '{look}']
        leased:
          runs-on: gpu-1
          needs: none
          steps:
            - run: |
                {look}
                setsid {sys.executable} -P {nvidia.__file__} spin > spinning 2>&1 & remember $!
                until [ -s spinning ]; do sleep 0.1; done; sleep 3
    """)
    result = box.run()
    print(result.err)
    assert box.marks == ["none 1 0", f"leased 1 {gpu.id} 1"]
    assert float(re.search(r"peak ([\d.]+) GiB", result.err)[1]) > 4
    assert "Ended 1 process that the job left" in result.err and "Warning" not in result.err
    assert box.leftovers() == []
    assert [state["state"] for state in box.stoker("gpus", "--json").json["gpus"] if state["id"] == gpu.id] == ["free"]


def test_a_wrong_guess_at_a_cuda_number_is_corrected(gpu):
    with closing(CudaNumberSearch([replace(gpu, number=63)])) as numbering:
        assert until(lambda: numbering.result(1)) == [gpu]


def test_one_wrong_byte_is_caught(gpu, tmp_path):
    checkup = check(gpu, tmp_path, canary=canary_on(with_wrong_byte(Cuda)))
    assert checkup.result == "fault"
    assert "wrong in 1 place," in checkup.findings[-1].message
    assert checkup.findings[-1].message.endswith("0x0000000000001000")


@pytest.mark.parametrize(
    ("kind", "after", "slip"),
    [
        ("integer", "xor.b32 %x, %x, %y;", "xor.b32 %x, %x, 1;"),
        ("float32", "fma.rn.f32 %a, %a, %b, %c;", "xor.b32 %a, %a, 1;"),
        ("float64", "fma.rn.f64 %wa, %wa, %wb, %wc;", "xor.b64 %wa, %wa, 1;"),
        (
            "matrix",
            "{%b0, %b1, %b2, %b3, %b4, %b5, %b6, %b7}, {%d0, %d1, %d2, %d3, %d4, %d5, %d6, %d7};",
            "add.f32 %d5, %d5, 1.0;",
        ),
    ],
)
def test_one_wrong_result_on_one_multiprocessor_is_caught(gpu, tmp_path, kind, after, slip):
    conditions = ["%unit, 5", "%repeat, 2"]
    if kind.startswith("float"):
        conditions.append("%round, 9")
    tests = "".join(f"setp.eq.and.u32 %now, {condition}, %now;" for condition in conditions)
    start = ".reg .pred %now; .reg .b32 %who; mov.u32 %who, %tid.x; setp.eq.u32 %now, %who, 77;"
    planted = f"{after} {{ {start} {tests} @%now {slip} }}"
    checkup = check(gpu, tmp_path, canary=canary_on(with_changed_code(Cuda, after, planted)))
    assert checkup.result == "fault"
    assert [finding.message for finding in checkup.findings if finding.check == "canary"] == [
        f"wrong {kind} arithmetic on multiprocessor 5"
    ]


def test_an_illegal_access_is_the_jobs_fault(gpu, tmp_path):
    watch, seen = GpuMonitor([gpu], HealthConfig()), []
    until(watch.read)
    with working(gpu, "trespass") as (_, said):
        assert "ILLEGAL_ADDRESS" in said
    until(
        lambda: (
            seen.extend(observation for observation in watch.read() if isinstance(observation, GpuIncident)) or seen
        ),
        "an Xid",
    )
    seen += [observation for observation in watch.finish() if isinstance(observation, GpuIncident)]
    print(seen)
    assert "application" in {observation.cause for observation in seen} <= {"application", "notice"}
    assert quarantine.auto_quarantine(gpu, seen, [gpu]).action == "none"
    assert check(gpu, tmp_path).result == "pass"


def test_telemetry_agrees_with_nvidia_smi(gpu):
    query = "--query-gpu=utilization.gpu,memory.used,power.draw,temperature.gpu"
    with working(gpu, "spin"):
        watch, samples = GpuMonitor([gpu], HealthConfig()), []
        until(
            lambda: (
                samples.extend(observation for observation in watch.read() if isinstance(observation, GpuSample))
                or len(samples) > 4
            )
        )
        theirs = subprocess.check_output(["nvidia-smi", "-i", gpu.id, query, "--format=csv,noheader,nounits"])
        ours = watch.finish()[-1]
    print(ours, theirs)
    busy, mib, watts, celsius = map(float, theirs.split(b","))
    assert ours.utilisation * 100 == pytest.approx(busy, abs=5) and busy > 90
    assert ours.memory / 2**20 == pytest.approx(mib, abs=2) and mib > 4096
    assert ours.watts == pytest.approx(watts, rel=0.05)
    assert ours.celsius == pytest.approx(celsius, abs=2)


def test_a_process_outside_stoker_is_named_and_left_alone(gpu, box):
    def state():
        return next(row for row in box.stoker("gpus", "--json").json["gpus"] if row["id"] == gpu.id)

    del box.env["STOKER_SYSROOT"]
    before = check(gpu, box.top)
    with working(gpu, "spin") as (process, _):
        assert (state()["state"], state()["processes"][0]["pid"]) == ("busy", process.pid)
        (finding,) = check_after_job([gpu], HealthConfig(), [before])
        assert "did not come back" in finding.message and f"pid {process.pid}" in finding.message
        assert process.poll() is None
    assert check_after_job([gpu], HealthConfig(), [before]) == []
    assert state()["state"] == "free"
