"""Watches a GPU before, during and after one try of an item.

The supervisor watches too, and it alone reports and quarantines. But it reads a GPU only now and then, and in that time
a broken GPU can fail many items.
"""

import os
import select
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from stoker.config.health import HealthConfig
from stoker.errors import StokerError
from stoker.gpu.health import quarantine
from stoker.gpu.health.monitor import GpuMonitor, Observation
from stoker.gpu.health.records import GpuIncident, HealthResult
from stoker.gpu.model import Gpu
from stoker.gpu.probe import run_in_probe, run_in_threads
from stoker.gpu.vendors.sensor import reading_timeout
from stoker.gpu.vendors.sensor_factory import open_sensor
from stoker.protocol.job_api import HandleGpuFaults
from stoker.transport import job_calls

_SETTINGS = HealthConfig()


class Baseline(Struct, frozen=True):
    """A GPU as it was before the first item. Each try compares with this, so no error goes unseen between tries."""

    gpu: Gpu
    counters: dict[str, int] | None
    heeds_quarantine: bool


def _read_counters(gpu: Gpu) -> dict[str, int]:
    return open_sensor(gpu).counters()


def take_baselines(gpus: Sequence[Gpu]) -> dict[str, Baseline]:
    """Return each GPU's baseline, by its id."""
    if not gpus:
        return {}
    timeout = max(reading_timeout(gpu, _SETTINGS) for gpu in gpus)
    read_all = partial(run_in_threads, [partial(_read_counters, gpu) for gpu in gpus], timeout)
    counters = run_in_probe(list[dict[str, int] | None], read_all, timeout + 1) or [None] * len(gpus)
    quarantined = quarantine.active_records()
    is_on_purpose = all(gpu.board in quarantined for gpu in gpus)  # as in a sweep
    return {gpu.id: Baseline(gpu, counts, not is_on_purpose) for gpu, counts in zip(gpus, counters, strict=True)}


def take_charge_of_faults(gpus: Iterable[str]) -> None:
    """Keep the engine from cancelling the job if one of these GPUs breaks. It stays in charge of all others."""
    if folder := os.environ.get(job_calls.VARIABLE):
        with suppress(StokerError, OSError):  # the job is then cancelled and retried, like any other
            job_calls.call(Path(folder), HandleGpuFaults(tuple(gpus)), type(None))


def faults_seen_by_supervisor() -> dict[str, str]:
    """Return what has broken each of the job's GPUs. A container sees neither the kernel's log nor the quarantine."""
    if folder := os.environ.get(job_calls.VARIABLE):
        with suppress(StokerError, OSError):
            return job_calls.call(Path(folder), job_calls.GetGpuFaults(), dict[str, str])
    return {}


class FaultWatch:
    """Call `read` whenever `descriptors` are readable, and `finish` last. With no baseline, it watches nothing."""

    def __init__(self, baseline: Baseline | None) -> None:
        """Return once the GPU has been read for the first time."""
        self.fault = ""
        """Why the GPU must get no further item."""
        self._monitor: GpuMonitor | None = None
        self._baseline = baseline
        self._check_quarantine()
        if baseline is None or self.fault:
            return
        gpu = baseline.gpu
        before = HealthResult(gpu.id, gpu.board, "unchecked", counters=baseline.counters or {})
        self._monitor = GpuMonitor([gpu], _SETTINGS, [] if baseline.counters is None else [before])
        waiter = select.poll()
        waiter.register(self._monitor, select.POLLIN)
        waiter.poll()  # the monitor reports even a reading that hangs
        self.read()

    @property
    def descriptors(self) -> list[int]:
        return [self._monitor.fileno()] if self._monitor and not self._monitor.ended else []

    def _check_quarantine(self) -> None:
        """The supervisor may know of a fault that cannot be seen from here, such as one in the kernel's log."""
        baseline = self._baseline
        if baseline and baseline.heeds_quarantine and (record := quarantine.active_records().get(baseline.gpu.board)):
            self.fault = self.fault or f"it is quarantined: {record.reason}"

    def _note(self, observations: Sequence[Observation]) -> None:
        for seen in observations:
            if isinstance(seen, GpuIncident) and seen.cause == "hardware":
                self.fault = self.fault or seen.summary
        if observations:
            self._check_quarantine()

    def read(self) -> None:
        if self._monitor:
            self._note(self._monitor.read())

    def finish(self) -> None:
        """Take a last reading."""
        if self._monitor:
            self._note(self._monitor.finish())
