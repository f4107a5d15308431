"""Finds the cheapest offer that suits a job."""

import re
from collections.abc import Set
from typing import Any

from msgspec.structs import replace

from stoker.config.labels import Need, amd_arch
from stoker.config.vast import VastEntry
from stoker.errors import MachineError
from stoker.gpu.model import Gpu
from stoker.pools.vast.client import Client, Offer
from stoker.pools.vast.image import Image, vendor_of
from stoker.pools.vast.ledger import dollars
from stoker.protocol.spec import Payload

_PAGE = 256
_PAGES = 12


def _gpu(offer: Offer) -> Gpu:
    arch = f"sm{(offer.compute_cap or 0) // 10}"
    if offer.gpu_arch == "amd":
        words = offer.gpu_name.split()
        arch = next(filter(None, (amd_arch("".join(words[n:])) for n in range(len(words)))), "")
    return Gpu("", offer.gpu_arch or "nvidia", arch, offer.gpu_name, "", "")


def _conditions(spec: Payload, entry: VastEntry, image: Image, avoided: Set[str]) -> dict[str, Any]:
    need, vendor = spec.runner.need, vendor_of(spec, entry)
    found: dict[str, dict[str, Any]] = {
        "verified": {"eq": True},
        "external": {"eq": False},
        "rentable": {"eq": True},
        "gpu_arch": {"eq": vendor},
        "cpu_arch": {"eq": "arm64" if spec.runner.cpu == "arm64" else "amd64"},
        "num_gpus": {"gte": need.count or 1},
        "reliability": {"gte": entry.min_reliability},
        "disk_space": {"gte": entry.disk_gb},
        "duration": {"gte": entry.boot_timeout + spec.timeout},
        "inet_down_cost": {"lte": entry.max_traffic_price},
        "inet_up_cost": {"lte": entry.max_traffic_price},
    }
    if vendor == "nvidia" and (cuda := max(entry.min_cuda, image.cuda)):
        found["cuda_max_good"] = {"gte": cuda}
    if entry.min_gpu_memory_gb:
        found["gpu_ram"] = {"gte": entry.min_gpu_memory_gb * 1000}
    if capability := re.fullmatch(r"sm(\d+)", need.arch):
        found["compute_cap"] = {"eq": int(capability[1]) * 10}
    if image.is_vm:
        found["vms_enabled"] = {"eq": True}
    if machines := [int(match[1]) for name in sorted(avoided) if (match := re.fullmatch(r"vast-(\d+)", name))]:
        found["machine_id"] = {"notin": machines}
    return found | {field: found.get(field, {}) | more for field, more in entry.filters.items()}


def _suits(offer: Offer, need: Need, entry: VastEntry) -> bool:
    return offer.dph_total <= entry.max_price and offer.num_gpus >= (need.count or 1) and _gpu(offer).fits(need)


async def cheapest(
    client: Client, spec: Payload, entry: VastEntry, image: Image, avoided: Set[str], taken: Set[int]
) -> Offer:
    """The service matches a model by its exact name alone, so offers are read in order of price until one suits."""
    need, floor = spec.runner.need, {"gt": 0.0}
    query = _conditions(spec, entry, image, avoided)
    query |= {"order": [["dph_total", "asc"]], "type": "on-demand", "limit": _PAGE, "allocated_storage": entry.disk_gb}
    for _ in range(_PAGES):
        offers = await client.search(query | {"dph_total": floor | {"lte": entry.max_price}})
        free = (one for one in offers if one.id not in taken and one.machine not in avoided)
        if suiting := [one for one in free if _suits(one, need, entry)]:
            return min(suiting, key=lambda one: one.dph_total)
        if not offers:
            break
        highest = max(one.dph_total for one in offers)  # others of that price may have been cut off
        floor = {"gt" if floor == {"gte": highest} else "gte": highest}
    what = (
        replace(need, count=need.count or 1).describe() if need.count != 0 and not need.optional else "a machine"
    ) + " in a VM" * image.is_vm
    demands = [f"at most {dollars(entry.max_price)} an hour", f"a reliability of {entry.min_reliability:g}"]
    demands += [f"CUDA {cuda['gte']:g}"] if "gte" in (cuda := query.get("cuda_max_good", {})) else []
    hint = "try later, or ask for less" + "; 'stoker rentals' lists the machines that are avoided" * bool(avoided)
    raise MachineError(f"Vast.ai has no offer of {what} with {', '.join(demands)}", hint)
