"""What a node's labels say about its GPUs. NVIDIA's GPU feature discovery and AMD's node labeller set them. No I/O."""

import re

from msgspec import Struct

from stoker.config import labels
from stoker.config.labels import GpuRequirements
from stoker.gpu.model import Gpu
from stoker.gpu.vendors import amd
from stoker.pools.kubernetes.objects import Node, Requirement, SelectorTerm

RESOURCES = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu"}
NVIDIA_PRODUCT = "nvidia.com/gpu.product"
_NVIDIA_CAPABILITY = ("nvidia.com/gpu.compute.major", "nvidia.com/gpu.compute.minor")
_AMD_DEVICE = "amd.com/gpu.device-id"
_AMD_PRODUCT = "amd.com/gpu.product-name"
_AMD_COUNTED_DEVICE = re.compile(r"(?:beta\.)?amd\.com/gpu\.device-id\.([0-9a-f]{4})")
"""Older labellers put the id into the key, with a count as its value."""
# For a node that is labelled with its product alone.
_NVIDIA_MODELS = {
    "sm70": "v100",
    "sm75": "t4",
    "sm80": "a100 a30 a800",
    "sm86": "a10 a10g a40",
    "sm89": "l4 l20 l40 l40s",
    "sm90": "h100 h200 h800 h20 gh200",
    "sm100": "b200 gb200",
}
_NVIDIA_ARCH = {model: arch for arch, models in _NVIDIA_MODELS.items() for model in models.split()}


class NodeGpus(Struct, frozen=True):
    """One vendor's GPUs on one node."""

    node: Node
    kind: Gpu
    """Its model and architecture are empty if the labels do not tell them."""
    labels: dict[str, str]
    """The labels that tell the kind."""

    @property
    def resource(self) -> str:
        return RESOURCES[self.kind.vendor]

    @property
    def count(self) -> int:
        return int(self.node.capacity(self.resource))

    @property
    def term(self) -> SelectorTerm:
        """Selects all nodes with GPUs of this kind."""
        return SelectorTerm(tuple(Requirement(key, "In", (value,)) for key, value in self.labels.items()))

    def describe(self) -> str:
        arch = f" ({self.kind.arch})" if self.kind.arch else ""
        return f"{self.count} x {self.kind.model or self.resource}{arch}"


def _nvidia_gpus(node: Node) -> NodeGpus:
    given = node.metadata.labels
    found = {key: given[key] for key in (NVIDIA_PRODUCT, *_NVIDIA_CAPABILITY) if key in given}
    model = found.get(NVIDIA_PRODUCT, "").replace("-", " ")
    if all(key in found for key in _NVIDIA_CAPABILITY):
        arch = "sm" + "".join(found[key] for key in _NVIDIA_CAPABILITY)
    else:
        arch = _NVIDIA_ARCH.get(labels.parse_labels([model or "gpu"]).requirements.model, "")
    return NodeGpus(node, Gpu("", "nvidia", arch, model, "", "", partition=" MIG " in model), found)


def _amd_gpus(node: Node) -> NodeGpus:
    given = node.metadata.labels
    found = {key: given[key] for key in (_AMD_DEVICE, _AMD_PRODUCT) if key in given}
    device = found.get(_AMD_DEVICE, "")
    counted = {key: match[1] for key in given if (match := _AMD_COUNTED_DEVICE.fullmatch(key))}
    if not device and len(set(counted.values())) == 1:
        key, device = counted.popitem()
        found[key] = given[key]
    device_id = int(device, 16) if re.fullmatch(r"[0-9a-f]{4}", device) else 0
    model = found.get(_AMD_PRODUCT, "").replace("_", " ") or amd.MODELS.get(device_id, "")
    arch = amd.arch_of_device(device_id) or labels.parse_labels([model or "gpu"]).requirements.arch
    return NodeGpus(node, Gpu("", "amd", arch, model, "", ""), found)


def gpus_of(node: Node) -> list[NodeGpus]:
    """Return the GPUs that a node's device plugins offer, by vendor."""
    readers = {"nvidia": _nvidia_gpus, "amd": _amd_gpus}
    return [read(node) for vendor, read in readers.items() if node.capacity(RESOURCES[vendor])]


def term_for_architecture(vendor: str, arch: str) -> SelectorTerm | None:
    """Return a term for nodes of an architecture, which needs no such node to exist, or None if there is none."""
    if vendor == "nvidia" and (match := re.fullmatch(r"sm(\d+)(\d)", arch)):
        pairs = zip(_NVIDIA_CAPABILITY, match.groups(), strict=True)
        return SelectorTerm(tuple(Requirement(key, "In", (value,)) for key, value in pairs))
    need = GpuRequirements(1, arch=arch)
    devices = [device for device, its in amd.DEVICE_ARCHS.items() if arch and Gpu("", "", its, "", "", "").fits(need)]
    return SelectorTerm((Requirement(_AMD_DEVICE, "In", tuple(f"{one:04x}" for one in devices)),)) if devices else None
