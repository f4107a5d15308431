"""An NVIDIA GPU's live state, through NVML."""

import time
from collections.abc import Iterator
from typing import Any

import pynvml

from stoker.gpu.health.records import GpuIncident, GpuSample, HealthFinding
from stoker.gpu.model import Gpu, Process
from stoker.gpu.vendors import nvidia, xids
from stoker.gpu.vendors.nvidia import try_nvml
from stoker.gpu.vendors.sensor import UNCORRECTABLE, MemoryUse, VanishedGpu

_THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal",
    0x40: "hardware thermal",
    0x80: "hardware power brake",
}
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_NOT_FOUND)
_RECOVERY_ACTION = 230
"""The id of a field that NVML has in recent drivers."""
_RESET = "reset the GPU (nvidia-smi --gpu-reset) or reboot"


class NvidiaSensor:
    """The `Sensor` of an NVIDIA GPU."""

    def __init__(self, gpu: Gpu) -> None:
        pynvml.nvmlInit()
        self.gpu = gpu
        self.board: Any = try_nvml(pynvml.nvmlDeviceGetHandleByUUID, gpu.board)
        self.instance: Any = try_nvml(pynvml.nvmlDeviceGetHandleByUUID, gpu.id) if gpu.partition else self.board

    def find_absence(self) -> VanishedGpu | None:
        try:
            pynvml.nvmlDeviceGetMemoryInfo(self.instance or pynvml.nvmlDeviceGetHandleByUUID(self.gpu.id))
        except pynvml.NVMLError as error:
            if error.value in _LOST:
                return VanishedGpu(f"the driver says: {error}")
        return None

    def memory(self) -> MemoryUse | None:
        """Return the memory use as nvidia-smi counts it, without what the driver reserves for itself."""
        if info := try_nvml(pynvml.nvmlDeviceGetMemoryInfo, self.instance, pynvml.nvmlMemory_v2):
            return MemoryUse(info.used, info.total - info.reserved)
        info = try_nvml(pynvml.nvmlDeviceGetMemoryInfo, self.instance)
        return MemoryUse(info.used, info.total) if info else None

    def processes(self) -> tuple[Process, ...]:
        return tuple(nvidia.compute_processes(self.instance))

    def counters(self) -> dict[str, int]:
        kinds = {
            f"ECC {UNCORRECTABLE}": pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            "ECC corrected": pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
        }
        query = pynvml.nvmlDeviceGetTotalEccErrors
        counts = {name: try_nvml(query, self.board, kind, pynvml.NVML_VOLATILE_ECC) for name, kind in kinds.items()}
        return {name: count for name, count in counts.items() if count is not None}

    def link(self) -> tuple[int, int] | None:
        current = try_nvml(pynvml.nvmlDeviceGetCurrPcieLinkWidth, self.board)
        widest = try_nvml(pynvml.nvmlDeviceGetMaxPcieLinkWidth, self.board)
        return (current, widest) if current and widest else None

    def drives_display(self) -> bool:
        return bool(try_nvml(pynvml.nvmlDeviceGetDisplayActive, self.board))

    def _throttles(self) -> tuple[str, ...]:
        bits = try_nvml(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, self.board) or 0
        return tuple(name for bit, name in _THROTTLES.items() if bits & bit)

    def _needs_reset(self) -> bool:
        fields = try_nvml(pynvml.nvmlDeviceGetFieldValues, self.board, [_RECOVERY_ACTION])
        if not fields or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
            return False
        return fields[0].value.uiVal in xids.RESET_ACTIONS

    def vendor_findings(self) -> Iterator[HealthFinding]:
        if self._needs_reset():
            yield HealthFinding("driver", "fault", "the driver says that the GPU needs a reset", _RESET)
        _, _, pending, failed = try_nvml(pynvml.nvmlDeviceGetRemappedRows, self.board) or (0, 0, 0, 0)
        if failed:
            yield HealthFinding("remapping", "fault", "a bad memory row could not be remapped", "replace the GPU")
        if pending or try_nvml(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, self.board):
            yield HealthFinding("remapping", "warning", "bad memory waits to be taken out of use", _RESET)
        if slowed := {name for name in self._throttles() if name.startswith("hardware")}:
            time.sleep(0.3)  # the flag also shows for a moment while the clocks change
            if slowed := slowed.intersection(self._throttles()):
                message, advice = f"slowed while idle: {', '.join(sorted(slowed))}", "check its cooling and power"
                # Laptops and desktops live with this; a GPU with ECC is in a server, where it means a defect.
                yield HealthFinding("throttling", "fault" if self.counters() else "warning", message, advice)

    def sample(self) -> GpuSample:
        rates = try_nvml(pynvml.nvmlDeviceGetUtilizationRates, self.instance)
        power = try_nvml(pynvml.nvmlDeviceGetPowerUsage, self.board)
        memory = self.memory()
        return GpuSample(
            self.gpu.id,
            time.time(),
            utilisation=rates.gpu / 100 if rates else None,
            memory=memory.used if memory else None,
            watts=None if power is None else power / 1000,
            celsius=try_nvml(pynvml.nvmlDeviceGetTemperature, self.board, pynvml.NVML_TEMPERATURE_GPU),
            throttled=self._throttles(),
        )

    def incidents(self) -> Iterator[GpuIncident]:
        """Yield Xid errors as they happen. Unlike the kernel's log, NVML's events are open to every user."""
        events = try_nvml(pynvml.nvmlEventSetCreate)
        try:
            pynvml.nvmlDeviceRegisterEvents(self.board, pynvml.nvmlEventTypeXidCriticalError, events)
        except pynvml.NVMLError:
            return
        own_instance = try_nvml(pynvml.nvmlDeviceGetGpuInstanceId, self.instance) if self.gpu.partition else None
        while True:
            try:
                event = pynvml.nvmlEventSetWait_v2(events, 5000)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    return
            else:
                if own_instance is None or event.gpuInstanceId in (own_instance, 0xFFFFFFFF):
                    needs_reset = event.eventData in xids.DEPEND_ON_DETAILS and self._needs_reset()
                    yield xids.to_incident(self.gpu, event.eventData, needs_reset=needs_reset)
