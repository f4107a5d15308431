"""All the GPUs of this machine, and whether they could ever satisfy a runner."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.labels import Need
from stoker.config.runners import Runner
from stoker.errors import MachineError
from stoker.gpu import allocation, amd, pci
from stoker.gpu.child import Child
from stoker.gpu.model import Gpu, Unusable, sysroot

_Answer = tuple[list[Gpu], list[Unusable]]


class Inventory(Struct, frozen=True):
    gpus: list[Gpu]
    unusable: list[Unusable]

    @property
    def notes(self) -> list[str]:
        """Why each GPU that is here and not among the `gpus` cannot be used."""
        return [one.message for one in self.unusable]

    @property
    def driver_fails(self) -> bool:
        return any(one.is_broken for one in self.unusable)

    @property
    def advice(self) -> str:
        """What to do about the GPUs that cannot be used."""
        return next((one.advice for one in self.unusable if one.advice), "")

    @property
    def is_slurms_word_alone(self) -> bool:
        """Slurm has given GPUs, and they are of no kind that can be found here."""
        return not self.gpus and not self.notes and bool(allocation.given())

    def fitting(self, need: Need) -> list[Gpu]:
        """The GPUs that would do. Integrated graphics do not stand in for another vendor's GPU that is broken."""
        fitting = [gpu for gpu in self.gpus if gpu.fits(need)]
        broken = {one.vendor for one in self.unusable if one.is_broken}
        only_integrated = all(gpu.shares_memory and broken - {gpu.vendor} for gpu in fitting)
        takes_any_kind = not (need.vendor or need.arch or need.model)
        return [] if only_integrated and takes_any_kind else fitting

    def describe(self) -> str:
        kinds = Counter(f"{gpu.model} ({gpu.arch})" for gpu in self.gpus)
        return "; ".join([", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPU", *self.notes])


class Discovery:
    """Asks each vendor's driver in a child process."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self._asked: dict[str, tuple[Child[_Answer], float]] = {}
        self._answers: dict[str, _Answer] = {}
        root = sysroot()
        self._driverless = amd.without_driver(root)
        if not os.environ.get("STOKER_SYSROOT") or os.path.exists(root / "dev/nvidiactl") or pci.gpus(root, "nvidia"):
            from stoker.gpu import nvidia

            self._ask("NVIDIA", nvidia.discover, 45)  # without persistence mode, each GPU takes seconds to wake
        if os.path.exists(root / amd.KFD):
            self._ask("AMD", partial(amd.discover, root), 15)

    def _ask(self, vendor: str, question: Callable[[], _Answer], limit: float) -> None:
        self._asked[vendor] = Child(_Answer, lambda send: send(question())), limit

    def result(self, patience: float = math.inf) -> Inventory | None:
        """None if a driver is still to answer after `patience` seconds."""
        give_up = time.monotonic() + patience
        for vendor, (child, limit) in list(self._asked.items()):
            if answers := child.read(min(self.began + limit, give_up) - time.monotonic()):
                self._answers[vendor] = answers[0]
            elif child.ended or time.monotonic() >= self.began + limit:
                cause = (child.error or "its library crashed") if child.ended else f"it hung for {limit:g} s"
                self._answers[vendor] = [], [Unusable(vendor.lower(), f"{vendor}'s driver does not answer: {cause}")]
            else:
                return None
            self._asked.pop(vendor)[0].close()
        found = self._answers.values()
        unusable = [one for _, others in found for one in others]
        return Inventory([gpu for gpus, _ in found for gpu in gpus], unusable + self._driverless)

    def close(self) -> None:
        for child, _ in self._asked.values():
            child.close()


def discover() -> Inventory:
    inventory = Discovery().result()
    assert inventory is not None
    return inventory


def cpu() -> str:
    machine = os.uname().machine
    return {"x86_64": "x64", "aarch64": "arm64"}.get(machine, machine)


def check_fit(runner: Runner, inventory: Inventory | None = None) -> None:
    """Raises MachineError if this machine can never take the job."""
    need, advice = runner.need, ""
    if runner.os:
        asked, here, count = runner.os, "Linux", 0
    elif runner.cpu not in ("", cpu()):
        asked, here, count = f"an {runner.cpu} CPU", f"an {cpu()} CPU", 0 if need.count == 0 else 1
    elif need.count == 0 or need.optional:
        return
    else:
        inventory = inventory or discover()
        if len(inventory.fitting(need)) >= (need.count or 1) or inventory.is_slurms_word_alone:
            return
        asked, here, count = need.describe(), inventory.describe(), min(need.count or 1, len(inventory.gpus))
        advice = inventory.advice
        if any(gpu.is_mig for gpu in inventory.fitting(replace(need, count=1))):
            advice = "a process can use only one MIG instance; turn MIG off, or ask for one GPU"
    entry = runner.configured_as or runner.label
    raise MachineError(
        f"'{', '.join(runner.labels)}' asks for {asked}, and this machine has {here}",
        advice or f'to run it here anyway, give [runners."{entry}"] just "gpus = {count}" in stoker.toml',
    )
