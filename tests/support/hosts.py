"""Stand-ins for machines with AMD GPUs: the files that the kernel driver would show."""

import json
import os
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

from support.shared import SHARED

NODES = "sys/class/kfd/kfd/topology/nodes"


def _write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def amd_host(root, gpus, hive_size=4, serial=0xA000):
    """Lay out a machine with MI210 GPUs, joined in hives. GPU n is renderD(128 + n), and KFD calls it 1000 + n."""
    _write(root / "dev/kfd")
    _write(root / "dev/kmsg")
    _write(root / NODES / "0/properties", "cpu_cores_count 16\nsimd_count 0\n")
    for n in range(gpus):
        properties = {
            "simd_count": 416,
            "gfx_target_version": 90010,
            "device_id": 0x740F,
            "drm_render_minor": 128 + n,
            "location_id": (n + 1) << 8,
            "unique_id": serial + n,
            "hive_id": 1 + n // hive_size,
        }
        _write(root / NODES / f"{n + 1}/properties", "".join(f"{key} {value}\n" for key, value in properties.items()))
        _write(root / NODES / f"{n + 1}/gpu_id", f"{1000 + n}\n")
        _write(root / f"dev/dri/renderD{128 + n}")


def pci_device(root, bus, vendor, device, kind, driver=None):
    """Add a PCI device. `kind` is its PCI class, and `driver` is the kernel driver that is bound to it."""
    folder = root / f"sys/bus/pci/devices/0000:{bus:02x}:00.0"
    for name, value in {"vendor": f"{vendor:#06x}", "device": f"{device:#06x}", "class": f"{kind:#08x}"}.items():
        _write(folder / name, f"{value}\n")
    (folder / "driver").unlink(missing_ok=True)
    if driver:
        (root / "sys/bus/pci/drivers" / driver).mkdir(parents=True, exist_ok=True)
        (folder / "driver").symlink_to(f"../../drivers/{driver}")


def outsider(root, pid, gpu):
    """Add a process that holds memory on a GPU. Return the file to remove when it lets go."""
    _write(path := root / f"sys/class/kfd/kfd/proc/{pid}/vram_{1000 + gpu}", "1048576\n")
    return path


def captured_desktop(root, capture):
    """Lay out a capture of one GPU's sysfs folder. Where it lacks the KFD topology, `amd_host`'s stands in."""
    source = SHARED / "data/amd/sysfs" / capture
    amd_host(root, 1)
    if (source / "kfd").is_dir():
        shutil.copytree(source / "kfd", root / "sys/class/kfd/kfd", dirs_exist_ok=True)
    shutil.copytree(source / "card1", root / "sys/class/drm/renderD128")


def reported_host(root, capture):
    """Lay out the sysfs files from which `rocm-smi` would print a captured report, and return the report's GPUs.

    The files are those of a kernel that does not name the GPUs' architecture.
    """
    report = json.loads((SHARED / f"data/amd/rocm-smi/{capture}.json").read_text())
    _write(root / "sys/module/amdgpu/version", report.pop("system")["Driver version"])
    amd_host(root, len(report))
    for n, gpu in enumerate(report.values()):
        properties = {
            "simd_count": 240,
            "device_id": int(gpu.get("GPU ID") or gpu["Device ID"], 16),
            "drm_render_minor": 128 + n,
            "location_id": int(gpu["PCI Bus"].split(":")[1], 16) << 8,
            "unique_id": int(gpu["Unique ID"].replace("N/A", "0"), 16),
        }
        _write(root / NODES / f"{n + 1}/properties", "".join(f"{key} {value}\n" for key, value in properties.items()))
        telemetry(root, n, gpu["VRAM Total Used Memory (B)"], gpu["GPU use (%)"], gpu["VRAM Total Memory (B)"])
        _write(device_file(root, n, "vbios_version"), f"{gpu['VBIOS version']}\n")
        sensors = {
            f"temp{k}_input": (f"Temperature (Sensor {name}) (C)", 1e3)
            for k, name in enumerate(("edge", "junction", "memory"), 1)
        }
        for name, (key, scale) in (sensors | {"power1_average": ("Average Graphics Package Power (W)", 1e6)}).items():
            if not gpu[key].startswith("N/A"):
                _write(device_file(root, n, f"hwmon/hwmon{n}/{name}"), f"{float(gpu[key]) * scale:.0f}\n")
    return list(report.values())


@cache
def _unpacked(capture):
    sys.path.insert(0, str(SHARED / "tools"))
    try:
        import amd_host as tool
    finally:
        sys.path.pop(0)
    folder = tempfile.TemporaryDirectory()
    tool.lay_out(capture, Path(folder.name))
    return folder


def captured_host(root, capture):
    """Lay out a captured server. Its topology, thousands of files, is shared between tests: do not change it."""
    source = Path(_unpacked(capture).name)
    shutil.copytree(source, root, ignore=shutil.ignore_patterns("topology"), dirs_exist_ok=True)
    (root / NODES).parent.symlink_to((source / NODES).parent)


def device_file(root, gpu, name):
    return root / f"sys/class/drm/renderD{128 + gpu}/device/{name}"


def ras(root, gpu, uncorrectable=0, corrected=0, block="umc", aca=False):
    """Set a RAS count, in the format that the kernel's documentation gives: no capture has these files.

    With `aca`, the file is the one that amdgpu_aca.c makes in its place, on MI300 and later.
    """
    path = device_file(root, gpu, f"ras/aca_{block}" if aca else f"ras/{block}_err_count")
    deferred = "de: 0\n" if aca else ""
    _write(draft := path.with_name("draft"), f"ue: {uncorrectable}\nce: {corrected}\n{deferred}")
    draft.replace(path)


def vanish(root, gpu):
    """Remove a GPU's device file."""
    (root / f"dev/dri/renderD{128 + gpu}").unlink()


def hang(root, gpu, name="ras/gfx_err_count"):
    """Make reading this file of the GPU block forever. Return the file to remove when the GPU recovers."""
    path = device_file(root, gpu, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    os.mkfifo(path)
    return path


def telemetry(root, gpu, used=0, busy=0, total=64 << 30):
    """Set a GPU's memory use and utilisation."""
    for name, value in {"mem_info_vram_total": total, "mem_info_vram_used": used, "gpu_busy_percent": busy}.items():
        _write(draft := device_file(root, gpu, "draft"), f"{value}\n")
        draft.replace(draft.with_name(name))


def kernel_says(root, gpu, text):
    """Append an amdgpu line to the kernel's log of a host that `amd_host` made."""
    with (root / "dev/kmsg").open("a") as log:
        log.write(f"3,1,1,-;amdgpu 0000:{gpu + 1:02x}:00.0: amdgpu: {text}\n")
