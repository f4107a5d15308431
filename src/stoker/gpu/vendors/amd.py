"""AMD GPUs, from the kernel driver's KFD topology. No ROCm is needed."""

import glob
import os
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from stoker.gpu.model import Gpu, Process, UnusableGpu, host_name, process_name
from stoker.gpu.probe import run_in_threads
from stoker.gpu.vendors import pci

KFD = "sys/class/kfd/kfd"
_APUS = "gfx902 gfx909 gfx90c gfx1013 gfx1033 gfx1035 gfx1036 gfx1037 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153".split()
_MI300A = 0x74A0
_DISCRETE = range(0x6600, 0x8000)
"""The PCI ids of AMD's discrete GPUs. Those of its integrated graphics lie below and above."""
_DEVICE_TIMEOUT = 3.0
"""A GPU that is slower stays listed, and its check decides whether it hangs."""
# For kernels too old to give an architecture.
_OLD_ARCHS = {
    range(0x6860, 0x6880): "gfx900",
    range(0x66A0, 0x66B0): "gfx906",
    range(0x7388, 0x7391): "gfx908",
    range(0x73A0, 0x73C0): "gfx1030",
    range(0x73C0, 0x73E0): "gfx1031",
}
_DEVICES = {
    "gfx908": "738c",
    "gfx90a": "7408 740c 740f",
    "gfx942": "74a0 74a1 74a2 74a5 74a9 74b5 74b6 74b9 74bd",
    "gfx950": "75a0 75a3 75b0 75b3",
    "gfx1030": "73a1 73a3 73bf",
    "gfx1100": "7448 7449 744a 744c 745e",
    "gfx1101": "7470 747e",
    "gfx1102": "7480",
    "gfx1103": "15bf",
    "gfx1150": "150e",
    "gfx1151": "1586",
    "gfx1200": "7590",
    "gfx1201": "7550 7551",
}
DEVICE_ARCHS = {int(device, 16): arch for arch, devices in _DEVICES.items() for device in devices.split()}
"""For a GPU of which only the PCI id is known, as from the labels of a cluster's node."""
MODELS = {
    0x6860: "Instinct MI25",
    0x738C: "Instinct MI100",
    0x7408: "Instinct MI250X",
    0x740C: "Instinct MI250",
    0x740F: "Instinct MI210",
    0x74A0: "Instinct MI300A",
    0x74A1: "Instinct MI300X",
    0x74A2: "Instinct MI308X",
    0x74A5: "Instinct MI325X",
    0x75A0: "Instinct MI350X",
    0x75A3: "Instinct MI355X",
}


def read_sysfs(path: Path) -> str:
    """Read a sysfs value, or return "": drivers differ in what they offer, and a forbidden node cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_properties(folder: Path) -> dict[str, int]:
    """Parse the numeric values in the `read_properties` file of a KFD folder."""
    rows = (line.split() for line in read_sysfs(folder / "properties").splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}


def glob_sysfs(folder: Path, pattern: str) -> list[Path]:
    """Glob in a folder. Unlike `Path.glob`, this does not raise when a folder vanishes, as those of sysfs do."""
    return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder))]


def numbered_entries(folder: Path) -> list[Path]:
    """List a folder's entries whose names are numbers, in numeric order."""
    return sorted((path for path in glob_sysfs(folder, "*") if path.name.isdecimal()), key=lambda path: int(path.name))


def arch_of_device(device_id: int) -> str:
    """Return the architecture of the GPU with this PCI id, or an empty string."""
    return DEVICE_ARCHS.get(device_id) or next((arch for ids, arch in _OLD_ARCHS.items() if device_id in ids), "")


def _arch(facts: dict[str, int]) -> str:
    if not (version := facts.get("gfx_target_version")):
        return arch_of_device(facts.get("device_id", 0)) or "unknown"
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"


def compute_processes(kfd: Path, gpu_id: str) -> tuple[Process, ...]:
    """List a GPU's processes. One that merely opened the driver has no memory and no queue, and is left out."""
    found = []
    for folder in numbered_entries(kfd / "proc") if gpu_id else ():
        memory = read_sysfs(folder / f"vram_{gpu_id}")
        used = int(memory) if memory.isdecimal() else 0
        if used or any(read_sysfs(queue) == gpu_id for queue in glob_sysfs(folder, "queues/*/gpuid")):
            found.append(Process(int(folder.name), process_name(int(folder.name)), used))
    return tuple(found)


def device_folders(root: Path, name: str, address: str) -> tuple[Path, Path]:
    """Return a GPU's DRM and PCI folders in sysfs. They are the same device only for the first partition."""
    return root / "sys/class/drm" / name / "device", root / "sys/bus/pci/devices" / address


def with_device_details(root: Path, gpu: Gpu) -> Gpu:
    """Add the model name, the VBIOS and any missing size, which must be read from the device itself and so can hang."""
    folders = device_folders(root, gpu.id, gpu.pci)
    names = ("product_name", "vbios_version", "mem_info_vram_total")
    product, vbios, size = (read_sysfs(folders[0] / name) or read_sysfs(folders[1] / name) for name in names)
    memory = gpu.memory or (int(size) if size.isdecimal() and not gpu.partition else None)
    return replace(gpu, model=product or gpu.model, vbios=vbios, memory=memory, in_sysfs=os.path.exists(folders[0]))


def _address(facts: dict[str, int]) -> str:
    location = facts.get("location_id", 0)
    return f"{facts.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.0"


def find_driverless(root: Path) -> list[UnusableGpu]:
    """Report the discrete GPUs on the PCI bus that no kernel driver has taken, and accelerators with no KFD."""
    has_kfd = os.path.exists(root / KFD)
    advice = "run 'modprobe amdgpu'; the kernel's log says why that fails"
    return [
        UnusableGpu("amd", f"AMD's compute driver is not loaded for the GPU at {gpu.address}", advice)
        for gpu in pci.find_gpus(root, "amd")
        if gpu.device_id in _DISCRETE
        and (not gpu.driver or (gpu.driver == "amdgpu" and not gpu.is_vga and not has_kfd))
    ]


def discover(root: Path) -> tuple[list[Gpu], list[UnusableGpu]]:
    """Return the usable AMD GPUs, and why each of the others is not usable."""
    kfd = root / KFD
    nodes = {node: read_properties(node) for node in numbered_entries(kfd / "topology/nodes")}
    cpu_nodes = {int(node.name) for node, facts in nodes.items() if facts.get("cpu_cores_count")}
    usable: dict[str, tuple[Path, dict[str, int]]] = {}
    inaccessible = {}
    for node, facts in nodes.items():
        if facts.get("simd_count"):
            device = f"dev/dri/renderD{facts.get('drm_render_minor', 0)}"
            denied = [path for path in ("dev/kfd", device) if not os.access(root / path, os.R_OK | os.W_OK)]
            if denied:
                cause = "join the group that owns it" if os.path.exists(root / denied[0]) else "it is missing"
                inaccessible[denied[0]] = UnusableGpu(
                    "amd", f"cannot open /{denied[0]} for an AMD GPU: {cause}", is_broken=False
                )
            else:
                usable.setdefault(device, (node, facts))
    # The low bits of a location number a physical GPU's partitions.
    partitioned = {_address(facts) for facts in nodes.values() if facts.get("location_id", 0) & 7}
    # The driver that comes with the kernel has no version of its own.
    driver = read_sysfs(root / "sys/module/amdgpu/version") or os.uname().release
    gpus = []
    for index, (device, (node, facts)) in enumerate(usable.items()):
        address, serial = _address(facts), facts.get("unique_id", 0)
        name = os.path.basename(device)
        arch = _arch(facts)
        banks = [read_properties(bank).get("size_in_bytes", 0) for bank in numbered_entries(node / "mem_banks")]
        peers = (read_properties(link).get("node_to") for link in numbered_entries(node / "io_links"))
        gpus.append(
            Gpu(
                id=name,
                vendor="amd",
                arch=arch,
                model=MODELS.get(facts.get("device_id", 0), arch),
                board=f"GPU-{serial:016x}" if serial else f"{host_name()}/{address}",
                selector=str(index),  # ROCr counts the KFD nodes that it can open, in order, of any architecture
                pci=address,
                memory=sum(banks) or None,
                device=f"/{device}",
                island=f"xgmi-{hive:x}" if (hive := facts.get("hive_id")) else "",
                numa=next((peer for peer in peers if peer is not None and peer in cpu_nodes), -1),
                processes=compute_processes(kfd, read_sysfs(node / "gpu_id")),
                driver=driver,
                partition=address in partitioned,
                shares_memory=arch in _APUS or facts.get("device_id") == _MI300A or bool(facts.get("cpu_cores_count")),
                node=int(node.name),
            )
        )
    answers = run_in_threads([partial(with_device_details, root, gpu) for gpu in gpus], _DEVICE_TIMEOUT)
    return [full or gpu for full, gpu in zip(answers, gpus, strict=True)], list(inaccessible.values())
