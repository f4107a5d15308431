"""All the GPUs of this machine, and whether they could ever satisfy a runner."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.labels import GpuRequirements
from stoker.config.runners import ResolvedRunner
from stoker.errors import MachineError
from stoker.gpu import slurm
from stoker.gpu.model import Gpu, UnusableGpu, sysroot
from stoker.gpu.probe import ProbeProcess
from stoker.gpu.vendors import amd, pci

_Answer = tuple[list[Gpu], list[UnusableGpu]]


class Inventory(Struct, frozen=True):
    """The usable GPUs of this machine, and why each of the others cannot be used."""

    gpus: list[Gpu]
    unusable: list[UnusableGpu]

    @property
    def notes(self) -> list[str]:
        """Why each GPU that is here and not among the `gpus` cannot be used."""
        return [problem.message for problem in self.unusable]

    @property
    def driver_fails(self) -> bool:
        return any(problem.is_broken for problem in self.unusable)

    @property
    def advice(self) -> str:
        """What to do about the GPUs that cannot be used."""
        return next((problem.advice for problem in self.unusable if problem.advice), "")

    @property
    def has_only_slurm_gpus(self) -> bool:
        """Whether Slurm has allocated GPUs, although Stoker can discover none here."""
        return not self.gpus and not self.notes and bool(slurm.job_gpus())

    def fitting(self, need: GpuRequirements) -> list[Gpu]:
        """Return the GPUs that fit. Integrated graphics do not stand in for another vendor's GPU that is broken."""
        fitting = [gpu for gpu in self.gpus if gpu.fits(need)]
        broken = {problem.vendor for problem in self.unusable if problem.is_broken}
        only_integrated = all(gpu.shares_memory and broken - {gpu.vendor} for gpu in fitting)
        takes_any_kind = not (need.vendor or need.arch or need.model)
        return [] if only_integrated and takes_any_kind else fitting

    def describe(self) -> str:
        kinds = Counter(f"{gpu.model} ({gpu.arch})" for gpu in self.gpus)
        usable = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
        return "; ".join([usable or "no GPU", *self.notes])


class Discovery:
    """A running search for GPUs, which queries each vendor's driver in a child process."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self._pending: dict[str, tuple[ProbeProcess[_Answer], float]] = {}
        self._answers: dict[str, _Answer] = {}
        root = sysroot()
        self._driverless = amd.find_driverless(root)
        if (
            not os.environ.get("STOKER_SYSROOT")
            or os.path.exists(root / "dev/nvidiactl")
            or pci.find_gpus(root, "nvidia")
        ):
            from stoker.gpu.vendors import nvidia

            self._start_probe("NVIDIA", nvidia.discover, 45)  # without persistence mode, each GPU takes seconds to wake
        if os.path.exists(root / amd.KFD):
            self._start_probe("AMD", partial(amd.discover, root), 15)

    def _start_probe(self, vendor: str, query: Callable[[], _Answer], limit: float) -> None:
        self._pending[vendor] = ProbeProcess(_Answer, lambda send: send(query())), limit

    def result(self, timeout: float = math.inf) -> Inventory | None:
        """Return the inventory, or None if a driver has not answered after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        for vendor, (child, limit) in list(self._pending.items()):
            if answers := child.read(min(self.started + limit, deadline) - time.monotonic()):
                self._answers[vendor] = answers[0]
            elif child.ended or time.monotonic() >= self.started + limit:
                cause = f"it hung for {limit:g} s"
                if child.ended:
                    cause = child.error or "its library crashed"
                self._answers[vendor] = [], [UnusableGpu(vendor.lower(), f"{vendor}'s driver does not answer: {cause}")]
            else:
                return None
            self._pending.pop(vendor)[0].close()
        found = self._answers.values()
        unusable = [problem for _, others in found for problem in others]
        return Inventory([gpu for gpus, _ in found for gpu in gpus], unusable + self._driverless)

    def close(self) -> None:
        for child, _ in self._pending.values():
            child.close()


def discover() -> Inventory:
    """Find this machine's GPUs, waiting until every driver has answered or timed out."""
    inventory = Discovery().result()
    assert inventory is not None
    return inventory


def cpu_architecture() -> str:
    """Return this machine's CPU architecture as runner labels name it, such as `x64` or `arm64`."""
    machine = os.uname().machine
    return {"x86_64": "x64", "aarch64": "arm64"}.get(machine, machine)


def check_fit(runner: ResolvedRunner, inventory: Inventory | None = None, subject: str = "") -> None:
    """Raise MachineError if this machine can never run a job of this runner.

    The message starts with `subject`, which defaults to the runner's labels.
    """
    need, advice = runner.requirements, ""
    if runner.os:
        asked, available, count = runner.os, "Linux", 0
    elif runner.cpu not in ("", cpu_architecture()):
        asked, available, count = f"an {runner.cpu} CPU", f"an {cpu_architecture()} CPU", 0 if need.count == 0 else 1
    elif need.count == 0 or need.optional:
        return
    else:
        inventory = inventory or discover()
        if len(inventory.fitting(need)) >= (need.count or 1) or inventory.has_only_slurm_gpus:
            return
        asked, available, count = need.describe(), inventory.describe(), min(need.count or 1, len(inventory.gpus))
        advice = inventory.advice
        if any(gpu.is_mig for gpu in inventory.fitting(replace(need, count=1))):
            advice = "a process can use only one MIG instance; turn MIG off, or ask for one GPU"
    entry = runner.configured_as or runner.label
    subject = subject or f"'{', '.join(runner.labels)}'"
    raise MachineError(
        f"{subject} asks for {asked}, and this machine has {available}",
        advice or f'to run it here anyway, give [runners."{entry}"] just "gpus = {count}" in stoker.toml',
    )
