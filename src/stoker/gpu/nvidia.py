"""NVIDIA GPUs, through NVML."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from typing import Any

import pynvml
from msgspec.structs import replace

from stoker.gpu import pci
from stoker.gpu.child import at_once
from stoker.gpu.model import Gpu, Process, Unusable, process_name, sysroot

# These open a compute context without computing for anyone. /proc cuts a name at 15 characters.
_NOT_WORK = ("Xorg", "Xwayland", "gnome-", "kwin", "plasmashell", "nvidia-cuda-mps", "nv-hostengine", "xdg-desktop")
_DESKTOP_MEMORY = 512 * 1024 * 1024
_LOAD_DRIVER = "install NVIDIA's driver for this kernel and run 'modprobe nvidia'; the kernel's log says why that fails"
_MAKE_INSTANCES = "instances do not outlast a reboot; create them with 'nvidia-smi mig -cgi', or turn MIG off"


def ask(query: Callable[..., Any], *args: Any) -> Any:
    """None where this GPU or driver cannot say."""
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def _running(query: Callable[[Any], Any], older_query: Callable[[Any], Any], handle: Any) -> Any:
    """Drivers before 510 have only the older query."""
    try:
        return ask(query, handle) or ()
    except pynvml.NVMLLibraryMismatchError:
        return ask(older_query, handle) or ()


def processes(handle: Any) -> Iterator[Process]:
    graphics = pynvml.nvmlDeviceGetGraphicsRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses_v2
    compute = pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetComputeRunningProcesses_v2
    drawing = {process.pid for process in _running(*graphics, handle)}
    for process in _running(*compute, handle):
        name = process_name(process.pid)
        is_window = process.pid in drawing and (process.usedGpuMemory or 0) < _DESKTOP_MEMORY
        if not is_window and not name.startswith(_NOT_WORK):
            yield Process(process.pid, name, process.usedGpuMemory)


def _instances(handle: Any) -> list[Any]:
    """The GPU, or its MIG instances: CUDA cannot use a partitioned GPU whole."""
    mode = ask(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [handle]
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    return [found for slot in slots if (found := ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot))]


def _gpus(handle: Any, index: int) -> Iterator[Gpu]:
    slot = ask(pynvml.nvmlDeviceGetPciInfo, handle)
    address = f"{slot.domain:04x}:{slot.bus:02x}:{slot.device:02x}.0" if slot else ""
    numa = sysroot() / f"sys/bus/pci/devices/{address}/numa_node"
    capability = ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    minor = ask(pynvml.nvmlDeviceGetMinorNumber, handle)
    for instance in _instances(handle):
        uuid = pynvml.nvmlDeviceGetUUID(instance)
        memory = ask(pynvml.nvmlDeviceGetMemoryInfo, instance)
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
            processes=tuple(processes(instance)),
            vbios=ask(pynvml.nvmlDeviceGetVbiosVersion, handle) or "",
            driver=ask(pynvml.nvmlSystemGetDriverVersion) or "",
            partition=instance is not handle,
            shares_memory=memory is None,
            number=index if instance is handle else None,
        )


def _islands(handles: dict[str, Any]) -> dict[str, str]:
    """Names each board's group of NVLink peers after the first of them."""
    islands: dict[str, str] = {}
    for first, second in combinations(handles, 2):
        link = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        if ask(pynvml.nvmlDeviceGetP2PStatus, handles[first], handles[second], link) == pynvml.NVML_P2P_STATUS_OK:
            islands[second] = islands.setdefault(first, f"nvlink-{first[4:12]}")
    return islands


def _board(index: int) -> tuple[Any, list[Gpu]] | str:
    """A physical GPU's handle and what can be leased of it, or else the error that it gives."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        return handle, list(_gpus(handle, index))
    except pynvml.NVMLError as error:
        is_forbidden = error.value == pynvml.NVML_ERROR_NO_PERMISSION  # a device cgroup keeps it for somebody else
        return (None, []) if is_forbidden else str(error)
    except Exception as error:  # a thread that gave no answer would be taken for a hung one
        return f"{type(error).__name__}: {error}"


def without_driver() -> list[Unusable]:
    """The GPUs on the PCI bus that no kernel driver has taken."""
    return [
        Unusable("nvidia", f"NVIDIA's driver is not loaded for the GPU at {gpu.address}", _LOAD_DRIVER)
        for gpu in pci.gpus(sysroot(), "nvidia")
        if not gpu.driver
    ]


def _why_nvml_fails(error: Any) -> list[Unusable]:
    """Nothing, where no GPU is meant to be used: in a container that was given none, or on a desktop with nouveau."""
    gpus = pci.gpus(sysroot(), "nvidia")
    has_device_file = os.path.exists(sysroot() / "dev/nvidiactl")
    if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        if gpus and has_device_file:
            return [Unusable("nvidia", "NVIDIA's libnvidia-ml.so.1 is not installed", "install the driver's libraries")]
        return without_driver()
    if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
        addresses = ", ".join(gpu.address for gpu in gpus)
        return [Unusable("nvidia", f"NVIDIA's driver is not loaded for {addresses}", _LOAD_DRIVER)] if gpus else []
    return [Unusable("nvidia", f"NVIDIA's driver does not answer: {error}")]


def discover() -> tuple[list[Gpu], list[Unusable]]:
    """The usable GPUs, and why each of the others is not."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return [], _why_nvml_fails(error)
    boards = at_once([partial(_board, index) for index in range(count)], patience=20)
    gpus: list[Gpu] = []
    handles: dict[str, Any] = {}
    unusable = without_driver()
    for index, board in enumerate(boards):
        if isinstance(board, tuple):
            handle, found = board
            gpus += found
            handles |= {gpu.board: handle for gpu in found}
            if handle and not found:
                message = f"NVIDIA GPU {index} is in MIG mode and has no MIG instance"
                unusable.append(Unusable("nvidia", message, _MAKE_INSTANCES))
        else:
            unusable.append(Unusable("nvidia", f"NVIDIA GPU {index} does not answer: {board or 'the driver hangs'}"))
    islands = _islands(handles)
    return [replace(gpu, island=islands.get(gpu.board, "")) for gpu in gpus], unusable
