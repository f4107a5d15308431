"""Confirms that a job gave its GPUs' memory back."""

import time
from collections.abc import Sequence
from functools import partial

from stoker.config.health import Health
from stoker.gpu.child import ask, at_once
from stoker.gpu.findings import Checkup, Finding
from stoker.gpu.model import Gpu
from stoker.gpu.sensor import gib, patience
from stoker.gpu.sensor_factory import open_sensor

_SETTLING = 5.0
"""A driver frees a dead process's memory in the background."""
_SLACK = 256 * 2**20


def _look(gpu: Gpu, before: int | None, settling: float) -> list[Finding]:
    sensor = open_sensor(gpu)
    if sensor.find_absence():
        return []
    if gpu.shares_memory or sensor.drives_display():  # a desktop's use comes and goes
        before = None
    deadline, pause = time.monotonic() + settling, 0.005
    while True:
        memory, processes = sensor.memory(), sensor.processes()
        kept = memory.used - before if memory and before is not None else 0
        # A process that has a name is alive, so it is not one of the job's that the driver has yet to forget.
        settled = any(process.name for process in processes) or (kept <= _SLACK and not processes)
        if settled or time.monotonic() >= deadline:
            break
        time.sleep(pause := min(2 * pause, 0.2))
    holders = ", ".join(map(str, processes))
    advice = "Stoker ends only the processes that it started"
    if kept > _SLACK:
        message = f"{gib(kept)} of {gpu.id}'s memory did not come back"
        if holders:
            return [Finding("memory", "warning", f"{message}; it is used outside Stoker by {holders}", advice)]
        return [Finding("memory", "warning", f"{message}, and no process is seen to hold it", "reset the GPU")]
    return [Finding("processes", "warning", f"{gpu.id} is used outside Stoker by {holders}", advice)] if holders else []


def aftermath(gpus: Sequence[Gpu], settings: Health, checkups: Sequence[Checkup]) -> list[Finding]:
    """Call it once the job's processes and containers are gone. It blocks for as long as memory is missing, briefly."""
    if not gpus:
        return []
    before = {checkup.gpu: checkup.used_memory for checkup in checkups}
    settling = min(_SETTLING, settings.timeout)
    limit = settling + max(patience(gpu, settings) for gpu in gpus)
    looks = [partial(_look, gpu, before.get(gpu.id), settling) for gpu in gpus]
    answers = ask(list[list[Finding] | None], lambda: at_once(looks, limit), limit + 2) or [None] * len(gpus)
    findings = []
    for gpu, answer in zip(gpus, answers, strict=True):
        silent = Finding("memory", "unknown", f"{gpu.id} did not say whether its memory came back")
        findings += [silent] if answer is None else answer
    return findings
