"""NVIDIA GPUs, through NVML."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from typing import Any

import pynvml
from msgspec.structs import replace

from stoker.gpu.model import Gpu, Process, UnusableGpu, process_name, sysroot
from stoker.gpu.probe import run_in_threads
from stoker.gpu.vendors import pci

# These open a compute context without computing for anyone. /proc cuts a name at 15 characters.
_IGNORED_PROCESSES = (
    "Xorg",
    "Xwayland",
    "gnome-",
    "kwin",
    "plasmashell",
    "nvidia-cuda-mps",
    "nv-hostengine",
    "xdg-desktop",
)
_DESKTOP_MEMORY = 512 * 1024 * 1024
_LOAD_DRIVER = "install NVIDIA's driver for this kernel and run 'modprobe nvidia'; the kernel's log says why that fails"
_MAKE_INSTANCES = "instances do not outlast a reboot; create them with 'nvidia-smi mig -cgi', or turn MIG off"


def try_nvml(query: Callable[..., Any], *args: Any) -> Any:
    """Call an NVML function. Return None if this GPU or driver cannot answer."""
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def _running_processes(query: Callable[[Any], Any], older_query: Callable[[Any], Any], handle: Any) -> Any:
    """List a GPU's processes, falling back to the older query, which is all that drivers before 510 have."""
    try:
        return try_nvml(query, handle) or ()
    except pynvml.NVMLLibraryMismatchError:
        return try_nvml(older_query, handle) or ()


def compute_processes(handle: Any) -> Iterator[Process]:
    """Yield the processes that compute on a GPU, leaving out desktops and NVIDIA's own services."""
    graphics = pynvml.nvmlDeviceGetGraphicsRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses_v2
    compute = pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetComputeRunningProcesses_v2
    drawing = {process.pid for process in _running_processes(*graphics, handle)}
    for process in _running_processes(*compute, handle):
        name = process_name(process.pid)
        is_window = process.pid in drawing and (process.usedGpuMemory or 0) < _DESKTOP_MEMORY
        if not is_window and not name.startswith(_IGNORED_PROCESSES):
            yield Process(process.pid, name, process.usedGpuMemory)


def _instances(handle: Any) -> list[Any]:
    """Return the GPU's handle, or those of its MIG instances: CUDA cannot use a partitioned GPU whole."""
    mode = try_nvml(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [handle]
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    return [found for slot in slots if (found := try_nvml(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot))]


def _read_gpus(handle: Any, index: int) -> Iterator[Gpu]:
    slot = try_nvml(pynvml.nvmlDeviceGetPciInfo, handle)
    address = f"{slot.domain:04x}:{slot.bus:02x}:{slot.device:02x}.0" if slot else ""
    numa = sysroot() / f"sys/bus/pci/devices/{address}/numa_node"
    capability = try_nvml(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    minor = try_nvml(pynvml.nvmlDeviceGetMinorNumber, handle)
    compute_mode = try_nvml(pynvml.nvmlDeviceGetComputeMode, handle)
    for instance in _instances(handle):
        uuid = pynvml.nvmlDeviceGetUUID(instance)
        memory = try_nvml(pynvml.nvmlDeviceGetMemoryInfo, instance)
        yield Gpu(
            id=uuid,
            vendor="nvidia",
            arch=f"sm{capability[0]}{capability[1]}" if capability else "unknown",
            model=pynvml.nvmlDeviceGetName(instance),
            board=pynvml.nvmlDeviceGetUUID(handle),
            selector=uuid,
            pci=address,
            memory=memory.total if memory else None,
            device="" if minor is None else f"/dev/nvidia{minor}",
            numa=int(numa.read_text()) if numa.is_file() else -1,
            processes=tuple(compute_processes(instance)),
            vbios=try_nvml(pynvml.nvmlDeviceGetVbiosVersion, handle) or "",
            driver=try_nvml(pynvml.nvmlSystemGetDriverVersion) or "",
            partition=instance is not handle,
            shares_memory=memory is None,
            takes_one_process=compute_mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
            number=index if instance is handle else None,
        )


def _find_nvlink_groups(handles: dict[str, Any]) -> dict[str, str]:
    """Map each board id to its group of NVLink peers, which is named after the first of them."""
    islands: dict[str, str] = {}
    for first, second in combinations(handles, 2):
        link = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        if try_nvml(pynvml.nvmlDeviceGetP2PStatus, handles[first], handles[second], link) == pynvml.NVML_P2P_STATUS_OK:
            islands[second] = islands.setdefault(first, f"nvlink-{first[4:12]}")
    return islands


def _read_physical_gpu(index: int) -> tuple[Any, list[Gpu]] | str:
    """Return a physical GPU's handle and its leasable units, or else the error that it gives."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        return handle, list(_read_gpus(handle, index))
    except pynvml.NVMLError as error:
        is_forbidden = error.value == pynvml.NVML_ERROR_NO_PERMISSION  # a device cgroup keeps it for somebody else
        return (None, []) if is_forbidden else str(error)
    except Exception as error:  # a thread that gave no answer would be taken for a hung one
        return f"{type(error).__name__}: {error}"


def find_driverless() -> list[UnusableGpu]:
    """Report the GPUs on the PCI bus that no kernel driver has taken."""
    return [
        UnusableGpu("nvidia", f"NVIDIA's driver is not loaded for the GPU at {gpu.address}", _LOAD_DRIVER)
        for gpu in pci.find_gpus(sysroot(), "nvidia")
        if not gpu.driver
    ]


def _explain_nvml_failure(error: Any) -> list[UnusableGpu]:
    """Report why NVML did not start.

    Nothing is reported where no GPU is meant to be used: in a container that was given none, or on a desktop with
    nouveau.
    """
    gpus = pci.find_gpus(sysroot(), "nvidia")
    has_device_file = os.path.exists(sysroot() / "dev/nvidiactl")
    if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        if gpus and has_device_file:
            return [
                UnusableGpu("nvidia", "NVIDIA's libnvidia-ml.so.1 is not installed", "install the driver's libraries")
            ]
        return find_driverless()
    if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
        addresses = ", ".join(gpu.address for gpu in gpus)
        return [UnusableGpu("nvidia", f"NVIDIA's driver is not loaded for {addresses}", _LOAD_DRIVER)] if gpus else []
    return [UnusableGpu("nvidia", f"NVIDIA's driver does not answer: {error}")]


def discover() -> tuple[list[Gpu], list[UnusableGpu]]:
    """Return the usable NVIDIA GPUs, and why each of the others is not usable."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return [], _explain_nvml_failure(error)
    answers = run_in_threads([partial(_read_physical_gpu, index) for index in range(count)], timeout=20)
    gpus: list[Gpu] = []
    handles: dict[str, Any] = {}
    unusable = find_driverless()
    for index, answer in enumerate(answers):
        if isinstance(answer, tuple):
            handle, found = answer
            gpus += found
            handles |= {gpu.board: handle for gpu in found}
            if handle and not found:
                message = f"NVIDIA GPU {index} is in MIG mode and has no MIG instance"
                unusable.append(UnusableGpu("nvidia", message, _MAKE_INSTANCES))
        else:
            unusable.append(
                UnusableGpu("nvidia", f"NVIDIA GPU {index} does not answer: {answer or 'the driver hangs'}")
            )
    islands = _find_nvlink_groups(handles)
    return [replace(gpu, island=islands.get(gpu.board, "")) for gpu in gpus], unusable
