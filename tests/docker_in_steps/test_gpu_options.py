"""Each way of asking for GPUs is restricted to the job's lease. The GPUs are stand-ins, and no engine is needed."""

import re
import shlex

import pytest
from msgspec.structs import replace
from support.hosts import amd_host
from support.nvidia_hosts import NvidiaHost

from stoker.containers.arguments import CommandLine, split
from stoker.containers.creation import SWITCHES
from stoker.containers.gpu_devices import GpuOptionRewriter
from stoker.containers.gpu_numbers import gpus_inside
from stoker.gpu import visibility
from stoker.gpu.model import Gpu
from stoker.gpu.vendors import amd
from stoker.worker.job_containers.definitions import ContainerDefinition

NVIDIA = [Gpu(f"GPU-{n}", "nvidia", "sm90", "H100", f"GPU-{n}", f"GPU-{n}", device=f"/dev/nvidia{n}") for n in (4, 6)]
NUMBERED = [replace(gpu, number=number) for number, gpu in enumerate(NVIDIA, 1)]
BOTH = "--env NVIDIA_VISIBLE_DEVICES=GPU-4,GPU-6"
KFD, SECOND, FOURTH = (f"--device /dev/null:/dev/{node}" for node in ("kfd", "dri/renderD129", "dri/renderD131"))


def amd_variables(rocr, hip):
    return f"--env ROCR_VISIBLE_DEVICES={rocr} --env HIP_VISIBLE_DEVICES={hip}"


def rewrite(options, gpus, root, kind="docker", **env):
    gpu_rewriter = GpuOptionRewriter(split(shlex.split(options), SWITCHES), gpus, root, kind, env)
    words = CommandLine(gpu_rewriter.options(), [], SWITCHES).words()
    for node in ("/dev/kfd", "/dev/dri/renderD129", "/dev/dri/renderD131"):  # on a machine that has the real one
        words = [f"/dev/null:{word}" if word.partition(":")[0] == node else word for word in words]
    return " ".join(words), " ".join(gpu_rewriter.warnings)


@pytest.fixture
def two_of_four(tmp_path):
    amd_host(tmp_path, 4)
    return amd.discover(tmp_path)[0][1::2]


@pytest.mark.parametrize(
    ("asked", "given", "warning"),
    [
        ("--device=/dev/dri --device /dev/kfd", f"{SECOND} {FOURTH} {KFD}", ""),
        ("--device /dev/dri/:/dev/dri:rw", f"{SECOND}:rw {FOURTH}:rw", ""),
        ("-itv/dev/dri:/dev/dri", f"-i -t {SECOND} {FOURTH}", ""),
        ("--mount type=bind,src=/dev/dri,dst=/dev/dri", f"{SECOND} {FOURTH}", ""),
        ("--device /dev/dri/renderD131", FOURTH, ""),
        ("--device /dev/dri/renderD128", SECOND, "it gets /dev/dri/renderD129 in its place"),
        (" ".join(f"--device /dev/dri/renderD{n}" for n in range(128, 132)), f"{SECOND} {FOURTH}", "left out"),
        ("--device /dev/dri/card0", "", "left out"),
        ("--device amd.com/gpu=all", f"{KFD} {SECOND} {FOURTH}", ""),
        ("--device amd.com/gpu=1", f"{KFD} {FOURTH}", ""),
        ("--gpus all", f"{KFD} {SECOND} {FOURTH}", ""),
        ("--runtime=amd -e AMD_VISIBLE_DEVICES=all", f"{KFD} {SECOND} {FOURTH}", ""),
        ("--runtime amd -e AMD_VISIBLE_DEVICES=0", f"{KFD} {SECOND}", ""),
        (
            "--device-cgroup-rule 'c 226:* rw'",
            "--device-cgroup-rule c 226:129 rw --device-cgroup-rule c 226:131 rw",
            "",
        ),
        ("--device-cgroup-rule 'a *:* rwm'", "--device-cgroup-rule a *:* rwm", "every GPU"),
        ("--device /dev/dri -e ROCR_VISIBLE_DEVICES", f"{SECOND} {FOURTH} {amd_variables('0,1', '0,1')}", ""),
        ("--device /dev/dri -e ROCR_VISIBLE_DEVICES=1,3", f"{SECOND} {FOURTH} {amd_variables('0,1', '0,1')}", ""),
        ("--device /dev/dri -e ROCR_VISIBLE_DEVICES=1", f"-e ROCR_VISIBLE_DEVICES=1 {SECOND} {FOURTH}", ""),
        ("--device /dev/dri/renderD131 -e ROCR_VISIBLE_DEVICES", f"{FOURTH} {amd_variables('0', '0')}", ""),
        ("--privileged", f"--privileged {amd_variables('1,3', '0,1')}", "--privileged opens every GPU"),
        ("--privileged -e ROCR_VISIBLE_DEVICES=0", f"--privileged {amd_variables('1', '0')}", "--privileged"),
        ("--privileged=false --device /dev/fuse -v /dev/shm:/dev/shm", None, ""),
    ],
)
def test_amd(tmp_path, two_of_four, asked, given, warning):
    found, warned = rewrite(asked, two_of_four, tmp_path, ROCR_VISIBLE_DEVICES="1,3")
    assert found == (asked if given is None else given)
    assert warning in warned if warning else not warned


@pytest.mark.parametrize(
    ("asked", "given", "warning"),
    [
        ("", BOTH, ""),
        ("--gpus all", f'--gpus "device=GPU-4,GPU-6" {BOTH}', ""),
        ("--gpus=count=-1", f'--gpus "device=GPU-4,GPU-6" {BOTH}', ""),
        ("--gpus 1", "--gpus device=GPU-4 --env NVIDIA_VISIBLE_DEVICES=GPU-4", ""),
        ("--gpus 8", f'--gpus "device=GPU-4,GPU-6" {BOTH}', "not this job's"),
        ("--gpus device=1", "--gpus device=GPU-6 --env NVIDIA_VISIBLE_DEVICES=GPU-6", ""),
        ("--gpus '\"device=1,0\"'", '--gpus "device=GPU-6,GPU-4" --env NVIDIA_VISIBLE_DEVICES=GPU-6,GPU-4', ""),
        ("--gpus device=GPU-5", "--gpus device=GPU-4 --env NVIDIA_VISIBLE_DEVICES=GPU-4", "not this job's (GPU-5)"),
        ("--gpus 'all,\"capabilities=a,b\"'", f'--gpus "device=GPU-4,GPU-6","capabilities=a,b" {BOTH}', ""),
        ("--gpus many", f"--gpus many {BOTH}", ""),
        ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=all", f"--runtime nvidia {BOTH}", ""),
        ("--runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=1", "--runtime nvidia --env NVIDIA_VISIBLE_DEVICES=GPU-6", ""),
        ("-e NVIDIA_VISIBLE_DEVICES=void", "--env NVIDIA_VISIBLE_DEVICES=void", ""),
        (
            "--device nvidia.com/gpu=all",
            "--device nvidia.com/gpu=GPU-4 --device nvidia.com/gpu=GPU-6 --env NVIDIA_VISIBLE_DEVICES=void",
            "",
        ),
        (
            "--privileged -e CUDA_VISIBLE_DEVICES=1",
            f"--privileged {BOTH} --env CUDA_VISIBLE_DEVICES=GPU-6",
            "every GPU",
        ),
    ],
)
def test_nvidia(tmp_path, asked, given, warning):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()
    found, warned = rewrite(asked, NVIDIA, tmp_path)
    assert found == given
    assert warning in warned if warning else not warned


@pytest.mark.parametrize(
    ("asked", "gpus", "numbers"),
    [
        ("--gpus all", "GPU-4,GPU-6", None),
        ("--gpus all -e CUDA_VISIBLE_DEVICES", "GPU-4,GPU-6", "0,1"),
        ("--runtime nvidia -e CUDA_VISIBLE_DEVICES=1,2", "GPU-4,GPU-6", "0,1"),
        ("--gpus all -e CUDA_VISIBLE_DEVICES=2", "GPU-4,GPU-6", "1"),
        ("--gpus all -e CUDA_VISIBLE_DEVICES=1", "GPU-4,GPU-6", "1"),
        ("--gpus device=GPU-6 -e CUDA_VISIBLE_DEVICES", "GPU-6", "0"),
        ("--gpus '\"device=1,2\"'", "GPU-4,GPU-6", None),
        ("--privileged", "GPU-4,GPU-6", "1,2"),
        ("--privileged -e CUDA_VISIBLE_DEVICES", "GPU-4,GPU-6", "1,2"),
        ("--privileged -e CUDA_VISIBLE_DEVICES=0", "GPU-4,GPU-6", "1"),
    ],
)
def test_the_hosts_numbers_become_the_containers(box, asked, gpus, numbers):
    NvidiaHost(box, 3)
    found, warned = rewrite(asked, NUMBERED, box.host, **visibility.variables_for(NUMBERED))
    variables = dict(re.findall(r"(?:-e|--env) (\w+)=(\S*)", found))
    assert (variables["NVIDIA_VISIBLE_DEVICES"], variables.get("CUDA_VISIBLE_DEVICES")) == (gpus, numbers)
    assert "not this job's" not in warned


@pytest.mark.parametrize(
    ("asked", "numbers"),
    [
        ("--gpus all -e CUDA_VISIBLE_DEVICES -e HIP_VISIBLE_DEVICES -e ROCR_VISIBLE_DEVICES", "0,1"),
        ("--privileged", "1,2"),
    ],
)
def test_beside_amd_graphics_hips_variable_stays_equal_to_cudas(box, monkeypatch, asked, numbers):
    amd_host(box.host, 1)
    NvidiaHost(box, 3)
    monkeypatch.setenv("STOKER_SYSROOT", str(box.host))
    found = rewrite(asked, NUMBERED, box.host, **visibility.variables_for(NUMBERED))[0]
    variables = dict(re.findall(r"--env (\w+)_VISIBLE_DEVICES=(\S*)", found))
    assert (variables["CUDA"], variables.get("HIP"), variables["ROCR"]) == (numbers, numbers, "")


def test_a_privileged_container_gets_uuids_where_stoker_sees_only_some_gpus(box):
    NvidiaHost(box, 3)
    (box.host / "dev/nvidia0").unlink()
    assert rewrite("--privileged", NUMBERED, box.host)[0].endswith("CUDA_VISIBLE_DEVICES=GPU-4,GPU-6")


@pytest.mark.parametrize(
    ("host_config", "config"),
    [
        ({"DeviceRequests": [{"DeviceIDs": ["GPU-6"]}]}, {}),
        ({"DeviceRequests": [{"DeviceIDs": ["nvidia.com/gpu=GPU-6"]}]}, {"Env": ["NVIDIA_VISIBLE_DEVICES=void"]}),
        ({"DeviceRequests": None, "Devices": None}, {"Env": ["STOKER_GPUS=GPU-4", "NVIDIA_VISIBLE_DEVICES=GPU-6"]}),
        ({"Devices": []}, {"CreateCommand": ["podman", "run", "--device", "nvidia.com/gpu=GPU-6"]}),
    ],
)
def test_the_gpus_of_a_running_container_are_read_from_its_record(host_config, config):
    assert gpus_inside({"HostConfig": host_config, "Config": config}, NUMBERED) == NUMBERED[1:]


def test_podman_is_given_cdi_names(tmp_path):
    assert rewrite("--gpus 1", NVIDIA, tmp_path, "podman")[0].startswith("--device nvidia.com/gpu=GPU-4 --env")


def test_env_file_cannot_add_gpus(tmp_path):
    (file := tmp_path / "env").write_text("A=b\n  NVIDIA_VISIBLE_DEVICES=0,1,2,3\n")
    assert rewrite(f"--env-file {file}", NVIDIA, tmp_path)[0] == f"--env-file {file} {BOTH}"


@pytest.mark.parametrize("asked", ["--gpus all", "--device /dev/dri", "--device nvidia.com/gpu=0", "--runtime nvidia"])
def test_a_job_with_no_lease_gets_no_gpu(tmp_path, two_of_four, asked):
    (tmp_path / "dev/nvidiactl").touch()
    found, warned = rewrite(asked, [], tmp_path)
    assert found.removeprefix("--runtime nvidia ") in [
        f"--env NVIDIA_VISIBLE_DEVICES={word}" for word in ("none", "void")
    ]
    assert "no GPU" in warned


def test_gpus_that_stoker_does_not_lease_stay(tmp_path):
    for name, text in {"dev/dri/renderD140": "", "sys/class/drm/renderD140/device/vendor": "0x8086\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert rewrite("--device /dev/dri", [], tmp_path) == ("--device /dev/null:/dev/dri/renderD140", "")


def test_the_command_is_not_read_as_options():
    line = split(shlex.split("-dt --rm=false -eA=b --name=n image --gpus all -- x"), SWITCHES)
    assert line.words() == shlex.split("-d -t --rm=false -e A=b --name n image --gpus all -- x")
    assert line.operands[0] == "image"


@pytest.mark.parametrize(
    ("value", "options", "leased", "given"),
    [
        ("", [], 2, f"""--gpus "device=GPU-4,GPU-6" {BOTH}"""),
        ("1", [], 2, "--gpus device=GPU-6 --env NVIDIA_VISIBLE_DEVICES=GPU-6"),
        ("", ["--runtime=nvidia"], 2, f"--runtime nvidia {BOTH}"),
        ("void", [], 2, "--env NVIDIA_VISIBLE_DEVICES=void"),
        ("", [], 0, "--env NVIDIA_VISIBLE_DEVICES=none"),
    ],
)
def test_a_job_container_that_asks_by_nvidias_variable_alone(tmp_path, monkeypatch, value, options, leased, given):
    monkeypatch.setenv("STOKER_SYSROOT", str(tmp_path))
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()
    name, gpus = "NVIDIA_VISIBLE_DEVICES", NVIDIA[:leased]
    asked = ContainerDefinition("cuda", options, {name: value}).on_runner(visibility.variables_for(gpus))
    assert rewrite(shlex.join([*asked.options, f"--env={name}={asked.env[name]}"]), gpus, tmp_path) == (given, "")
