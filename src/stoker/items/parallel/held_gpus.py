"""Works out which GPUs this process holds, and the variables that show an item just one of them.

`STOKER_GPUS` has their ids, which are the same everywhere. Their numbers are not: the host counts all of its GPUs, and
a sandbox or a container only its own. The vendors' variables have the numbers that hold here, where they are set.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stoker.gpu import visibility
from stoker.gpu.model import Gpu
from stoker.gpu.visibility import CUDA, HIP, NVIDIA, OPENCL, ORDER, ROCR, split_devices

HELD = "STOKER_GPUS"
"""Every job and leased command has this variable. It is empty if they have no GPU."""


class HeldGpu(Struct, frozen=True):
    id: str
    variables: dict[str, str]
    """What an item's environment needs on top of this process's, in order to see this GPU alone."""
    device: Gpu | None = None
    """None if the GPU cannot be discovered from here, and so cannot be watched."""


def _numbers(ids: Sequence[str], listed: Sequence[str], found: Mapping[str, Gpu]) -> dict[str, str]:
    """Return the number that each of one vendor's GPUs has here, by its id. `listed` is the vendor's variable."""
    if len(listed) == len(ids):  # the ids are in the machine's order, which a workflow may have changed
        return dict(zip(ids, sorted(listed, key=int) if all(map(str.isdecimal, listed)) else listed, strict=True))
    if not found:
        return {gpu: str(position) for position, gpu in enumerate(ids)}
    return {gpu.id: gpu.selector if gpu.number is None else str(gpu.number) for gpu in found.values()}


def _nvidia(ids: Sequence[str], env: Mapping[str, str], found: Mapping[str, Gpu]) -> dict[str, dict[str, str]]:
    listed, variables = split_devices(env.get(CUDA, "")), {}
    numbers = _numbers(ids, listed, found)
    for gpu in ids:
        if gpu in numbers and (CUDA not in env or numbers[gpu] in listed or gpu in listed):
            variables[gpu] = {CUDA: numbers[gpu], ORDER: visibility.BUS_ORDER, NVIDIA: gpu}
            if ROCR in env or HIP in env:  # as in `visibility.variables_for`
                variables[gpu] |= {ROCR: "", HIP: numbers[gpu]}
    return variables


def _amd(
    ids: Sequence[str], env: Mapping[str, str], found: Mapping[str, Gpu], has_nvidia: bool
) -> dict[str, dict[str, str]]:
    listed = split_devices(env.get(ROCR, ""))
    numbers = _numbers(ids, listed, found)
    shown = listed if ROCR in env else sorted(numbers.values(), key=int)
    if (chosen := env.get(HIP, None if has_nvidia else env.get(CUDA))) is not None:  # it counts within ROCr's list
        shown = [number for position, number in enumerate(shown) if str(position) in split_devices(chosen)]
    others = {name: "0" for name in (CUDA, OPENCL) if env.get(name)}  # HIP reads these too
    if has_nvidia:
        others |= {CUDA: "", NVIDIA: "none"}
    return {gpu: {ROCR: numbers[gpu], HIP: "0"} | others for gpu in ids if numbers.get(gpu) in shown}


def _is_amd(gpu: str, env: Mapping[str, str]) -> bool:
    """The id of a GPU that Slurm allocated, and that Stoker cannot discover, is only a number."""
    return gpu.startswith("renderD") or (not env.get(CUDA) and gpu in split_devices(env.get(ROCR, "")))


def held_gpus(env: Mapping[str, str], discovered: Sequence[Gpu]) -> list[HeldGpu]:
    """Return the GPUs that this environment holds, without those that it hides.

    If some of them were discovered, the others have vanished or were not passed to this container, and are left out.
    """
    ids = split_devices(env.get(HELD, ""))
    found = {gpu.id: gpu for gpu in discovered if gpu.id in ids}
    amd, nvidia = [gpu for gpu in ids if _is_amd(gpu, env)], [gpu for gpu in ids if not _is_amd(gpu, env)]
    variables = _nvidia(nvidia, env, {gpu: found[gpu] for gpu in nvidia if gpu in found})
    variables |= _amd(amd, env, {gpu: found[gpu] for gpu in amd if gpu in found}, bool(nvidia))
    return [
        HeldGpu(gpu, variables[gpu] | {HELD: gpu}, replace(found[gpu], processes=()) if found else None)
        for gpu in ids
        if gpu in variables and (gpu in found or not found)
    ]
