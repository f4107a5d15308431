"""Reads the GPU drivers' errors from the kernel's log, and attributes each to the job or to the hardware."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from stoker.gpu.health.records import APPLICATION, BROKEN, CONTAINED, NOTICE, GpuIncident, IncidentKind
from stoker.gpu.model import Gpu, sysroot
from stoker.gpu.vendors import xids

# The first match counts. A job's endless kernel causes time-outs and resets too, so those alone blame no GPU.
_AMDGPU: tuple[tuple[str, str, IncidentKind], ...] = (
    ("reset failed", r"GPU reset\(\d+\) failed|ASIC reset failed|GPU Recovery Failed", BROKEN),
    ("device lost", r"device lost from bus", BROKEN),
    # Without "new" the line gives the total, and older kernels print that whenever the counter is read.
    ("RAS", r"(?<!\d)[1-9]\d* new uncorrectable hardware error|uncorrectable hardware error\s*\(", BROKEN),
    ("RAS poison", r"poison (?:is )?consum|sram_ecc", CONTAINED),
    ("PCIe", r"severity=Uncorrect\w+ \(Fatal\)", BROKEN),
    ("overheated", r"critical thermal fault|over temperature range", BROKEN),
    ("page fault", r"page fault|IO_PAGE_FAULT|GPU fault detected", APPLICATION),
    ("timeout", r"ring \S+ timeout|qcm fence wait loop timeout|queue preemption (?:failed|time)", NOTICE),
    ("reset", r"GPU reset begin", NOTICE),
    ("PCIe", r"severity=Uncorrect", NOTICE),
)


def _parse_nvidia_line(gpu: Gpu, line: str) -> GpuIncident | None:
    if xid := re.search(r"NVRM: Xid \([^)]*\): (\d+),(.*)", line):
        return xids.to_incident(gpu, int(xid[1]), xid[2])
    return xids.to_incident(gpu, 79) if "fallen off the bus" in line else None


def _parse_amd_line(gpu: Gpu, line: str) -> GpuIncident | None:
    for code, pattern, (cause, quarantines) in _AMDGPU:
        if re.search(pattern, line, re.I):
            text = re.sub(rf"^.*?{re.escape(gpu.pci)}: (amdgpu: )?", "", line)
            return GpuIncident(gpu.id, time.time(), cause, f"amdgpu {code}", text[:300], quarantines)
    return None


def parse_line(gpu: Gpu, line: str) -> GpuIncident | None:
    """Return the incident that a line of the kernel's log reports for this GPU, if any."""
    if not gpu.pci or gpu.pci.removesuffix(".0") not in line.lower():
        return None
    incident = (_parse_nvidia_line if gpu.vendor == "nvidia" else _parse_amd_line)(gpu, line)
    if incident and incident.cause == "application" and gpu.partition:  # other jobs use the same physical GPU
        return replace(incident, cause="notice")
    return incident


def open_log() -> int:
    """Open the kernel's log at its end. Return -1 if it is unreadable, as it is for ordinary users on most systems."""
    try:
        log = os.open(sysroot() / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return -1
    with suppress(OSError):
        os.lseek(log, 0, os.SEEK_END)
    return log


def new_lines(log: int) -> Iterator[str]:
    """Yield the lines logged since the last call, without their record headers."""
    while log >= 0:
        try:
            data = os.read(log, 65536)
        except BrokenPipeError:  # records were overwritten before they were read
            continue
        except OSError:
            return
        if not data:
            return
        for line in data.decode(errors="replace").splitlines():
            yield re.sub(r"^\d+,\d+,\d+,[^;]*;", "", line)
