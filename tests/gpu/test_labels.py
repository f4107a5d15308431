"""Tests label parsing. Most labels come from public GPU projects, and the expected results are model-labelled."""

import pytest

from stoker.config.labels import GpuRequirements, parse_labels
from stoker.gpu.model import Gpu

CPU_MACHINES = """
    ubuntu-22.04  linux-amd64-cpu16  linux-amd64-cpu16m  amd-do-linux.jax.cpu  ah-ubuntu_22_04-c7g_4x-50
    linux.2xlarge  self-hosted,linux.2xlarge  linux.c7i.2xlarge  linux.arm64.2xlarge  linux.12xlarge.memory
    linux.24xlarge.amd  linux.large  linux.arm64.m7g.metal  t3.medium  aws-m6i-8xlarge-cache
    linux.24xl.spr-metal  linux.20_04.4x  linux.24_04.16x  linux-x64-large  ubicloud-standard-8
    linux-x86-n2-16  linux-x86-n4-4  linux-arm64-c4a-16  linux-arm64-t2a-48  e2-standard-8  Standard_D8s_v5
    aws-general-8-plus  aws-highmemory-32-plus  mt-l-x86iavx512-8-64  linux-16-core  linux-32cores
    azure-linux-scale  azure-linux-scale-rocm  aws-linux-scale-rocm-prod  build-only-aiter  aiter-di-ci-spur-login
    self-hosted,Linux,X64,threadripper  namespace-profile-tinygrad
"""
GPU_MACHINES = {
    "self-hosted linux": GpuRequirements(None, optional=True),
    "self-hosted Linux tinybox": GpuRequirements(None, optional=True),
    "self-hosted large": GpuRequirements(None, optional=True),
    "self-hosted gpu": GpuRequirements(None),
    "self-hosted gpu 2xlarge": GpuRequirements(None),
    "self-hosted amd 32-core": GpuRequirements(None, "amd"),
    "gpu-runner-2": GpuRequirements(None),
    "gpu-8-core": GpuRequirements(None),
    "linux-n1-16-gpu": GpuRequirements(None),
    "gpu-2-large": GpuRequirements(2),
    "gpux4": GpuRequirements(4),
    "rocm-gpu-6.4": GpuRequirements(None, "amd"),
    "mi300-6.4.1": GpuRequirements(None, "amd", "gfx942"),
    "rocm-6.4-gpu": GpuRequirements(None, "amd"),
    "cuda-12.8-gpu": GpuRequirements(None, "nvidia"),
    "cuda12.4-gpu": GpuRequirements(None, "nvidia"),
    "linux.rocm.gpu.mi300.2": GpuRequirements(2, "amd", "gfx942"),
    "linux.rocm.gpu.gfx942.4": GpuRequirements(4, "amd", "gfx942"),
    "cuda-12": GpuRequirements(None, "nvidia"),
    "linux-cuda-16core": GpuRequirements(None, "nvidia"),
    "mi-250": GpuRequirements(None, "amd", "gfx90a"),
    "linux-amd-rocm-mi325-ubuntu-24": GpuRequirements(None, "amd", "gfx942"),
    "linux-mi325-1gpu-ossci": GpuRequirements(1, "amd", "gfx942"),
    "linux-mi325-8-nightly": GpuRequirements(8, "amd", "gfx942"),
    "linux-aiter-do-mi350x-8": GpuRequirements(8, "amd", "gfx950"),
    "linux.rocm.gpu.ecosystem.mi350.1": GpuRequirements(1, "amd", "gfx950"),
    "amd-do-linux.jax.gpu.gfx950.4": GpuRequirements(4, "amd", "gfx950"),
    "linux-gfx120X-gpu-rocm": GpuRequirements(None, "amd", "gfx120x"),
    "Linux X64 iree-w7900x2": GpuRequirements(2, "amd", "gfx1100"),
    "Linux X64 rdna3": GpuRequirements(None, "amd", "gfx11xx"),
    "linux-x86-64-4gpu-amd": GpuRequirements(4, "amd"),
    "linux-amd64-gpu-l4-latest-1": GpuRequirements(1, "nvidia", model="l4"),
    "linux-amd64-gpu-l4-earliest-1": GpuRequirements(1, "nvidia", model="l4"),
    "linux-amd64-gpu-rtxpro6000-latest-2": GpuRequirements(2, "nvidia", model="rtxpro6000"),
    "linux-x86-g2-16-l4-1gpu": GpuRequirements(1, "nvidia", model="l4"),
    "linux-x86-a3-8g-h100-8gpu": GpuRequirements(8, "nvidia", model="h100"),
    "a2-highgpu-4g": GpuRequirements(4, "nvidia", model="a100"),
    "g2-standard-24": GpuRequirements(2, "nvidia", model="l4"),
    "linux.g5.12xlarge.nvidia.gpu": GpuRequirements(4, "nvidia", model="a10g"),
    "linux.g4dn.metal.nvidia.gpu": GpuRequirements(8, "nvidia", model="t4"),
    "aws-g6e-xlarge-plus": GpuRequirements(1, "nvidia", model="l40s"),
    "p5en.48xlarge": GpuRequirements(8, "nvidia", model="h200"),
    "p6-b200.48xlarge": GpuRequirements(8, "nvidia", model="b200"),
    "g9z.4xlarge": GpuRequirements(None),
    "4-core-ubuntu-gpu-t4": GpuRequirements(1, "nvidia", model="t4"),
    "mt-l-x86iamx-22-225-h100": GpuRequirements(1, "nvidia", model="h100"),
    "mt-l-bx86iamx-176-1800-h100-8": GpuRequirements(8, "nvidia", model="h100"),
    "linux.dgx.b200": GpuRequirements(1, "nvidia", model="b200"),
    "linux.dgx.b200.8": GpuRequirements(8, "nvidia", model="b200"),
    "self-hosted linux-a100": GpuRequirements(None, "nvidia", model="a100"),
    "self-hosted gpu-ci gpu-l40s l40s-4gpu aws": GpuRequirements(4, "nvidia", model="l40s"),
    "8xH100": GpuRequirements(8, "nvidia", model="h100"),
    "8x-h100": GpuRequirements(8, "nvidia", model="h100"),
    "2-h100": GpuRequirements(2, "nvidia", model="h100"),
    "h100-8x": GpuRequirements(8, "nvidia", model="h100"),
    "h100-80gb-4": GpuRequirements(4, "nvidia", model="h100"),
    "l4x2": GpuRequirements(2, "nvidia", model="l4"),
    "linux-x86-ct5lp-224-8tpu": GpuRequirements(8, "google"),
    "linux-max1550-pvc-8": GpuRequirements(8, "intel"),
}


@pytest.mark.parametrize("labels", CPU_MACHINES.split())
def test_a_cpu_machine_takes_no_gpu(labels):
    assert parse_labels(labels.split(",")).requirements == GpuRequirements(0)


@pytest.mark.parametrize("labels", GPU_MACHINES)
def test_labels_give_the_expected_gpu_request(labels):
    assert parse_labels(labels.split()).requirements == GPU_MACHINES[labels]


@pytest.mark.parametrize(
    ("label", "name", "fits"),
    [
        ("rtxpro6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", True),
        ("rtxpro6000", "NVIDIA RTX 6000 Ada Generation", False),
        ("rtxa6000", "NVIDIA RTX A6000", True),
        ("a100", "NVIDIA A100-SXM4-80GB", True),
        ("l4", "NVIDIA L40S", False),
    ],
)
def test_a_model_matches_the_name_that_the_driver_reports(label, name, fits):
    assert Gpu("", "nvidia", "sm90", name, "", "").fits(parse_labels([label]).requirements) == fits
