"""Finds the cheapest offer that suits a job."""

import re
from collections.abc import Set
from typing import Any

from msgspec.structs import replace

from stoker.config.labels import GpuRequirements, amd_arch
from stoker.config.pools import VastPoolConfig
from stoker.errors import MachineError
from stoker.gpu.model import Gpu
from stoker.pools.vast.client import Offer, VastClient
from stoker.pools.vast.image import RentalImage, vendor_of
from stoker.protocol.spec import Payload
from stoker.store.rentals import format_dollars

_PAGE_SIZE = 256
_MAX_PAGES = 12


def _offered_gpu(offer: Offer) -> Gpu:
    arch = f"sm{(offer.compute_cap or 0) // 10}"
    if offer.gpu_arch == "amd":
        words = offer.gpu_name.split()
        arch = next(filter(None, (amd_arch("".join(words[n:])) for n in range(len(words)))), "")
    return Gpu("", offer.gpu_arch or "nvidia", arch, offer.gpu_name, "", "")


def _search_filters(spec: Payload, entry: VastPoolConfig, image: RentalImage, avoided: Set[str]) -> dict[str, Any]:
    need, vendor = spec.runner.requirements, vendor_of(spec, entry)
    filters: dict[str, dict[str, Any]] = {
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
        filters["cuda_max_good"] = {"gte": cuda}
    if entry.min_gpu_memory_gb:
        filters["gpu_ram"] = {"gte": entry.min_gpu_memory_gb * 1000}
    if capability := re.fullmatch(r"sm(\d+)", need.arch):
        filters["compute_cap"] = {"eq": int(capability[1]) * 10}
    if image.is_vm:
        filters["vms_enabled"] = {"eq": True}
    matches = (re.fullmatch(r"vast-(\d+)", name) for name in sorted(avoided))
    if machines := [int(match[1]) for match in matches if match]:
        filters["machine_id"] = {"notin": machines}
    return filters | {field: filters.get(field, {}) | more for field, more in entry.filters.items()}


def _suits(offer: Offer, need: GpuRequirements, entry: VastPoolConfig) -> bool:
    return offer.dph_total <= entry.max_price and offer.num_gpus >= (need.count or 1) and _offered_gpu(offer).fits(need)


async def find_cheapest(
    client: VastClient, spec: Payload, entry: VastPoolConfig, image: RentalImage, avoided: Set[str], taken: Set[int]
) -> Offer:
    """Read offers in order of price until one suits, since Vast.ai matches a GPU model only by its exact name."""
    need, floor = spec.runner.requirements, {"gt": 0.0}
    query = _search_filters(spec, entry, image, avoided)
    query |= {
        "order": [["dph_total", "asc"]],
        "type": "on-demand",
        "limit": _PAGE_SIZE,
        "allocated_storage": entry.disk_gb,
    }
    for _ in range(_MAX_PAGES):
        offers = await client.search(query | {"dph_total": floor | {"lte": entry.max_price}})
        free = (offer for offer in offers if offer.id not in taken and offer.machine not in avoided)
        if suiting := [offer for offer in free if _suits(offer, need, entry)]:
            return min(suiting, key=lambda offer: offer.dph_total)
        if not offers:
            break
        highest = max(offer.dph_total for offer in offers)  # others of that price may have been cut off
        floor = {"gt" if floor == {"gte": highest} else "gte": highest}
    what = "a machine"
    if need.count != 0 and not need.optional:
        what = replace(need, count=need.count or 1).describe()
    if image.is_vm:
        what += " in a VM"
    demands = [f"at most {format_dollars(entry.max_price)} an hour", f"a reliability of {entry.min_reliability:g}"]
    if "gte" in (cuda := query.get("cuda_max_good", {})):
        demands.append(f"CUDA {cuda['gte']:g}")
    hint = "try later, or ask for less"
    if avoided:
        hint += "; 'stoker rentals' lists the machines that are avoided"
    raise MachineError(f"Vast.ai has no offer of {what} with {', '.join(demands)}", hint)
