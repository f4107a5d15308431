"""The variables name the leased GPUs, in a form that frameworks accept. NVIDIA's driver is a stand-in."""

import os
import signal
from contextlib import closing

import pytest
from support.box import until
from support.hosts import NODES, amd_host, pci_device
from support.nvidia_hosts import GPU_IS_LOST, NO_PERMISSION, NvidiaHost

from stoker.gpu import slurm, visibility
from stoker.gpu.leasing import cuda_numbers
from stoker.gpu.model import Gpu

CUDA, ROCR, HIP = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "ROCR", "HIP"))
H100 = Gpu("GPU-a", "nvidia", "sm90", "H100", "GPU-a", "GPU-a", number=1)
SHOW = "echo $STOKER_GPUS $CUDA_VISIBLE_DEVICES; cuda-gpus"


def given(box, *flags):
    lines = box.stoker("exec", *flags, "env").out.splitlines()
    return dict(line.split("=", 1) for line in lines if line.partition("=")[0] in visibility.VARIABLES)


@pytest.mark.parametrize(
    ("first", "numbers"),
    [
        pytest.param({"pid": 1}, "1,2", id="busy"),
        pytest.param({"pid": 1, "capability": 75}, "1,2", id="slower"),
        pytest.param({"pid": 1, "bus": 9}, "0,1", id="later on the bus"),
        pytest.param({"nvml_error": GPU_IS_LOST}, "0,1", id="lost"),
        pytest.param({"nvml_error": NO_PERMISSION}, "0,1", id="forbidden"),
        pytest.param({"pid": 1, "hidden_from_cuda": 1}, "0,1", id="known to NVML alone"),
        pytest.param(None, "0,1", id="in MIG mode"),
    ],
)
def test_the_numbers_name_the_leased_gpus_whatever_the_first_gpu_is(box, first, numbers):
    host = NvidiaHost(box, 4)
    host.set(0, **first) if first else host.partition(0, 1)
    box.env |= {"CUDA_DEVICE_ORDER": "FASTEST_FIRST", CUDA: "3"}
    leased, value, *seen = box.stoker("exec", "--gpus", 2, "sh", "-c", SHOW).out.split()
    assert leased.split(",") == seen == host.ids[1:3]
    assert value == numbers


def test_a_mig_instance_goes_by_its_uuid(box):
    (instance,) = NvidiaHost(box, 1).partition(0, 1)
    assert given(box)[CUDA] == instance


def test_a_gpu_goes_by_its_uuid_if_cuda_hangs(monkeypatch):
    monkeypatch.setattr(cuda_numbers, "_read_cuda_view", lambda numbers: signal.pause())
    monkeypatch.setattr(cuda_numbers, "_DEADLINE", 0.2)
    with closing(cuda_numbers.CudaNumberSearch([H100])) as asked:
        assert visibility.variables_for(until(lambda: asked.result(1)))[CUDA] == "GPU-a"


@pytest.mark.parametrize("sandbox", ["true", "false"])
def test_a_workflow_counts_its_own_gpus_and_cannot_reorder_them(box, sandbox):
    box.write("stoker.toml", f'[runners."*"]\nsandbox = {sandbox}')
    host = NvidiaHost(box, 3)
    host.set(0, pid=os.getpid(), capability=75)
    settings = {
        f"{CUDA}: 0": host.ids[1:2],
        f"{CUDA}: '1,0'": host.ids[:0:-1],
        f"{CUDA}: '2,1'": host.ids[2:] if sandbox == "true" else host.ids[:0:-1],  # the machine's numbers
        f"{CUDA}: '0,1,2,3'": host.ids[1:],
        f"{CUDA}: {host.ids[2]}": host.ids[2:],
        f"{CUDA}: {host.ids[0]}": [],
        f"{CUDA}: ''": [],
        "CUDA_DEVICE_ORDER: FASTEST_FIRST": host.ids[1:],
    }
    steps = (f"- {{run: mark $(cuda-gpus), env: {{{setting}}}}}" for setting in settings)
    box.steps("\n".join(steps), "runs-on: h100-2gpu")
    box.run()
    assert [mark.split() for mark in box.marks] == list(settings.values())


def test_a_job_without_gpus_sees_none_of_either_vendor(box):
    amd_host(box.host, 1)
    NvidiaHost(box, 1)
    assert given(box, "--gpus", 0) == {CUDA: "", "NVIDIA_VISIBLE_DEVICES": "none", ROCR: "", HIP: ""}


def test_a_machine_without_gpus_gets_no_variable(box):
    box.env[CUDA] = "3"
    assert given(box, "--gpus", 0) == {}


def test_gpus_are_hidden_even_before_the_driver_has_made_its_device_files(root):
    pci_device(root, 1, 0x10DE, 0x2330, 0x030200, "nvidia")
    assert visibility.variables_for([])[CUDA] == ""


def test_gpus_are_hidden_once_their_device_files_appear(root):
    assert CUDA not in visibility.variables_for([])
    (root / "dev").mkdir(parents=True, exist_ok=True)
    (root / "dev/nvidiactl").touch()
    assert visibility.variables_for([])[CUDA] == ""


def test_amd_gpus_of_mixed_architectures_go_by_number(box):
    amd_host(box.host, 3)
    path = box.host / NODES / "1/properties"
    path.write_text(path.read_text().replace("90010", "110000"))
    assert given(box, "--gpus", 2, "--arch", "gfx90a") == {ROCR: "1,2", HIP: "0,1"}


@pytest.mark.parametrize(
    ("setting", "result", "warned"),
    [
        ({ROCR: "1"}, {ROCR: "3", HIP: "0"}, False),
        ({HIP: "1"}, {ROCR: "2,3", HIP: "1"}, False),
        ({HIP: "0,1,2,3"}, {ROCR: "2,3", HIP: "0,1"}, True),
        ({CUDA: "1"}, {ROCR: "2,3", HIP: "1", CUDA: "1"}, False),
        ({CUDA: ""}, {ROCR: "2,3", HIP: "", CUDA: ""}, False),
        ({ROCR: ""}, {ROCR: "", HIP: ""}, False),
    ],
)
def test_hips_variable_follows_what_an_amd_workflow_sets(gpus, setting, result, warned):
    """PyTorch refuses a HIP list that is longer than ROCr's, and vLLM one that differs from CUDA's."""
    leased = visibility.variables_for(gpus[2:])
    env = leased | setting
    assert bool(visibility.restrict_to_lease(env, leased)) == warned
    assert env == {"STOKER_GPUS": "renderD130,renderD131", **result}


def test_an_nvidia_job_beside_amd_graphics_has_variables_that_agree(gpus):
    found = visibility.variables_for([H100])
    assert (found[CUDA], found[HIP], found[ROCR]) == ("1", "1", "")


def test_gpus_known_only_from_slurm(root, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_GPUS", "2,3")
    monkeypatch.setenv(CUDA, "2,3")
    assert slurm.variables_for_undiscovered_gpus("amd") == {"STOKER_GPUS": "2,3", ROCR: "2,3", HIP: "0,1"}
    assert slurm.variables_for_undiscovered_gpus("nvidia")["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
