"""The GPUs on the PCI bus, which are visible even when their driver is not loaded."""

import os
from pathlib import Path

from msgspec import Struct

_VENDORS = {"nvidia": 0x10DE, "amd": 0x1002}
_VGA = 0x0300
_GPU_CLASSES = (_VGA, 0x0302, 0x0380, 0x1200)
"""VGA, 3D and other display controllers, and processing accelerators such as MI300."""
_RESERVING_DRIVERS = ("vfio", "pci-stub", "pciback")
"""A driver with one of these in its name keeps a device for a virtual machine."""


class PciGpu(Struct, frozen=True):
    address: str
    device_id: int
    is_vga: bool
    driver: str
    """The kernel driver that has taken it, if any."""


def _read_hex(path: Path) -> int:
    try:
        return int(path.read_text(), 16)
    except (OSError, ValueError):
        return 0


def find_gpus(root: Path, vendor: str) -> list[PciGpu]:
    """List this vendor's GPUs, except those that are reserved for virtual machines."""
    found = []
    for folder in sorted(root.glob("sys/bus/pci/devices/*")):
        if _read_hex(folder / "vendor") != _VENDORS[vendor]:
            continue
        kind = _read_hex(folder / "class") >> 8
        driver = os.path.basename(os.readlink(folder / "driver")) if os.path.islink(folder / "driver") else ""
        is_virtual_function = os.path.islink(folder / "physfn")
        is_reserved = any(name in driver for name in _RESERVING_DRIVERS) or (is_virtual_function and not driver)
        if kind in _GPU_CLASSES and not is_reserved:
            found.append(PciGpu(folder.name, _read_hex(folder / "device"), kind == _VGA, driver))
    return found
