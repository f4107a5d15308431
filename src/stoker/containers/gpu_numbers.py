"""Translates the host's GPU numbers for a container, which numbers the GPUs that it was given from 0."""

from collections.abc import Mapping, Sequence
from typing import Any

from stoker.gpu.model import Gpu
from stoker.gpu.visibility import BUS_ORDER, CUDA, HIP, NVIDIA, ORDER, ROCR, first_indices, split_devices


def by_host_numbers(value: str, gpus: Sequence[Gpu], is_inherited: bool) -> list[Gpu]:
    """Return the leased NVIDIA GPUs that `value` names, if it holds the host's numbers for them, or else an empty list.

    It does if it is inherited from the host, or if it makes no sense as a count of the job's GPUs from 0.
    """
    wanted = split_devices(value)
    numbered = {str(gpu.number): gpu for gpu in gpus if gpu.number is not None}
    counts_from_zero = set(wanted) <= set(split_devices(first_indices(len(gpus))))
    if set(wanted) <= numbered.keys() and (is_inherited or not counts_from_zero):
        return [numbered[number] for number in wanted]
    return []


def _positions(named: Sequence[Gpu], inside: Sequence[Gpu]) -> str:
    return ",".join(str(inside.index(gpu)) for gpu in named if gpu in inside)


def renumbered(
    given: Mapping[str, str], host: Mapping[str, str], gpus: Sequence[Gpu], inside: Sequence[Gpu]
) -> dict[str, str]:
    """Return new values for those of the variables `given` to a container that hold the host's numbers.

    `gpus` are the job's GPUs, and `inside` those that the container has.
    """
    variables: dict[str, str] = {}
    nvidia = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
    if named := by_host_numbers(given.get(CUDA, ""), nvidia, is_inherited=given.get(CUDA) == host.get(CUDA)):
        in_bus_order = sorted((gpu for gpu in nvidia if gpu in inside), key=lambda gpu: gpu.pci)
        variables |= {CUDA: _positions(named, in_bus_order), ORDER: BUS_ORDER}
    if ROCR in given and given[ROCR] == host.get(ROCR):
        amd = {gpu.selector: gpu for gpu in gpus if gpu.vendor == "amd"}
        named = [amd[number] for number in split_devices(given[ROCR]) if number in amd]
        variables[ROCR] = _positions(named, [gpu for gpu in amd.values() if gpu in inside])
        if given.get(HIP) in (None, first_indices(len(named))):  # anything else is a choice among them, and still holds
            variables[HIP] = first_indices(len(split_devices(variables[ROCR])))
    if CUDA in variables and not given.get(ROCR) and given.get(HIP) == given[CUDA]:  # the host keeps the two equal
        variables[HIP] = variables[CUDA]
    return variables


def gpus_inside(description: Mapping[str, Any], gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return those of the job's GPUs that a container has. `description` is the output of the engine's `inspect`."""
    host_config, config = description["HostConfig"], description["Config"]
    nodes = [device["PathInContainer"] for device in host_config.get("Devices") or ()]
    words = [name for request in host_config.get("DeviceRequests") or () for name in request["DeviceIDs"] or ()]
    words += (word for word in config.get("CreateCommand") or () if ".com/gpu=" in word)  # Podman's CDI names
    words += (entry for entry in config.get("Env") or () if entry.startswith(f"{NVIDIA}="))
    uuids = [uuid for word in words for uuid in split_devices(word.rpartition("=")[2])]
    lists_no_nodes = not nodes  # as rootless Podman does, whatever it has passed
    return [gpu for gpu in gpus if gpu.id in uuids or gpu.device in nodes or (gpu.vendor == "amd" and lists_no_nodes)]
