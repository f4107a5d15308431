"""The check after a job: whether its GPU memory was freed."""

import time
from collections.abc import Sequence
from functools import partial

from stoker.config.health import HealthConfig
from stoker.gpu.health.records import HealthFinding, HealthResult
from stoker.gpu.model import Gpu
from stoker.gpu.probe import run_in_probe, run_in_threads
from stoker.gpu.vendors.sensor import format_gib, reading_timeout
from stoker.gpu.vendors.sensor_factory import open_sensor

_SETTLE_SECONDS = 5.0
"""A driver frees a dead process's memory in the background."""
_TOLERATED_BYTES = 256 * 2**20


def _check_gpu(gpu: Gpu, before: int | None, settle_seconds: float) -> list[HealthFinding]:
    """Wait for a GPU's memory use to fall back to `before`, and report the memory or processes that remain."""
    sensor = open_sensor(gpu)
    if sensor.find_absence():
        return []
    if gpu.shares_memory or sensor.drives_display():  # a desktop's use comes and goes
        before = None
    deadline, pause = time.monotonic() + settle_seconds, 0.005
    while True:
        memory, processes = sensor.memory(), sensor.processes()
        leaked = memory.used - before if memory and before is not None else 0
        # A process that has a name is alive, so it is not one of the job's that the driver has yet to forget.
        settled = any(process.name for process in processes) or (leaked <= _TOLERATED_BYTES and not processes)
        if settled or time.monotonic() >= deadline:
            break
        pause = min(2 * pause, 0.2)
        time.sleep(pause)
    holders = ", ".join(map(str, processes))
    advice = "Stoker ends only the processes that it started"
    if leaked > _TOLERATED_BYTES:
        message = f"{format_gib(leaked)} of {gpu.id}'s memory did not come back"
        if holders:
            return [HealthFinding("memory", "warning", f"{message}; it is used outside Stoker by {holders}", advice)]
        return [HealthFinding("memory", "warning", f"{message}, and no process is seen to hold it", "reset the GPU")]
    return (
        [HealthFinding("processes", "warning", f"{gpu.id} is used outside Stoker by {holders}", advice)]
        if holders
        else []
    )


def check_after_job(
    gpus: Sequence[Gpu], settings: HealthConfig, checkups: Sequence[HealthResult]
) -> list[HealthFinding]:
    """Report GPU memory that a job did not free, and outside processes on its GPUs.

    Call this once the job's processes and containers are gone. It waits a few seconds for memory that is still in use.
    """
    if not gpus:
        return []
    before = {checkup.gpu: checkup.used_memory for checkup in checkups}
    settle_seconds = min(_SETTLE_SECONDS, settings.timeout)
    limit = settle_seconds + max(reading_timeout(gpu, settings) for gpu in gpus)
    checks = [partial(_check_gpu, gpu, before.get(gpu.id), settle_seconds) for gpu in gpus]
    answers = run_in_probe(list[list[HealthFinding] | None], lambda: run_in_threads(checks, limit), limit + 2) or [
        None
    ] * len(gpus)
    findings = []
    for gpu, answer in zip(gpus, answers, strict=True):
        no_answer = HealthFinding("memory", "unknown", f"{gpu.id} did not say whether its memory came back")
        findings += [no_answer] if answer is None else answer
    return findings
