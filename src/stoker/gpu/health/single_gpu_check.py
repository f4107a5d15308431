"""The steps of one GPU's health check, which run in a child process."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.health import HealthConfig
from stoker.gpu import visibility
from stoker.gpu.canary import cuda
from stoker.gpu.canary.device import UnavailableError, UnusableError
from stoker.gpu.health import passive
from stoker.gpu.health.check_messages import BaselineRead, CheckFinished, ProblemFound, Send, StageStarted
from stoker.gpu.health.records import HealthFinding
from stoker.gpu.model import Gpu
from stoker.gpu.vendors.sensor import reading_timeout
from stoker.gpu.vendors.sensor_factory import open_sensor

_CANNOT_CHECK = (77, 126, 127)
"""A test's "skipped", and the shell's "cannot run" and "not found"."""
_MACHINE_ERRORS = {
    34: "take CUDA's stubs folder out of LD_LIBRARY_PATH",
    802: "start nvidia-fabricmanager, in the same version as the driver",
    803: "libcuda and the kernel's module differ in version; after a driver update, reboot",
    804: "take CUDA's compatibility package off the library path",
}
"""CUDA's errors that every GPU of the machine would give, with what to do about each."""


Canary = Callable[[Gpu, HealthConfig, bool, float, Send], None]
"""Takes the GPU, the settings, whether to be gentle, the seconds to repeat for, and where to report."""


def run_canary(gpu: Gpu, settings: HealthConfig, gentle: bool, soak: float, send: Send) -> None:
    """Run the real canary, importing it only when it is needed."""
    if gpu.vendor == "amd" and os.environ.get("STOKER_SYSROOT"):
        send(ProblemFound(HealthFinding("canary", "unknown", "no canary runs under STOKER_SYSROOT")))
        return
    from stoker.gpu.health.canary_runner import run_on_gpu

    run_on_gpu(gpu, settings, gentle, soak, send)


def _hide_other_gpus(gpu: Gpu) -> None:
    """Set this process's variables so that it sees only this GPU."""
    for name in visibility.VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(visibility.variables_for([gpu]))


def _cuda_refusal_finding(error: UnusableError) -> HealthFinding:
    """Describe CUDA's refusal of a GPU.

    The GPU is skipped and not quarantined, since the usual causes lie in the driver and end with a reboot.
    """
    advice = _MACHINE_ERRORS.get(error.status, "see the kernel's log, and the compute mode that nvidia-smi shows")
    of_machine = error.status in _MACHINE_ERRORS
    return HealthFinding("driver", "fault", f"CUDA cannot use the GPU: {error}", advice, of_machine, transient=True)


def _run_check_command(gpu: Gpu, command: str, inherited: Mapping[str, str]) -> HealthFinding | None:
    """Run the `command` of `[health]` on this GPU. Return a finding unless it succeeds."""
    import subprocess
    import tempfile

    env = {name: value for name, value in inherited.items() if name not in visibility.VARIABLES}
    # A pipe would stay open for as long as anything that the command left in the background.
    with tempfile.TemporaryFile() as log:
        status = subprocess.call(command, shell=True, env=env | visibility.variables_for([gpu]), stdout=log, stderr=log)
        log.seek(max(0, log.tell() - 500))
        output = " ".join(log.read(500).decode(errors="replace").split())
    if status == 0:
        return None
    message = f"the check command ended with status {status}" + (f": {output}" if output else "")
    return HealthFinding(
        "command", "unknown" if status in _CANNOT_CHECK else "fault", message, "see command in [health]"
    )


class SingleGpuCheck(Struct, frozen=True):
    """The settings and the steps of a health check, to be run once for each GPU."""

    settings: HealthConfig
    folder: Path
    share: bool
    soak: float
    canary: Canary
    in_use: Mapping[str, bool]
    """Nothing is run on these GPUs, since other jobs are. The value says whether a GPU's last full check proved it."""

    def run(self, gpu: Gpu, accepted: Mapping[str, int], send: Send) -> None:
        """Check the GPU and send the results. `accepted` holds the error counts from its last quarantine release."""
        inherited = dict(os.environ)
        try:
            should_continue = self._run_builtin_checks(gpu, accepted, send)
        except UnusableError as error:
            send(ProblemFound(_cuda_refusal_finding(error)))
            should_continue = False
        if should_continue and gpu.id not in self.in_use:
            send(StageStarted("command", "the check command", self.settings.timeout))
            if self.settings.command and (finding := _run_check_command(gpu, self.settings.command, inherited)):
                send(ProblemFound(finding))
        send(CheckFinished())

    def _run_builtin_checks(self, gpu: Gpu, accepted: Mapping[str, int], send: Send) -> bool:
        """Run the passive checks and the canary. Return False if a passive check found a fault."""
        settings = self.settings
        reading = StageStarted("driver", "reading the GPU's state", reading_timeout(gpu, settings))
        send(StageStarted("disk", f"measuring the disk at {self.folder}", settings.timeout, of_machine=True))
        findings = list(passive.check_disk(self.folder, settings))
        send(reading)
        sensor = open_sensor(gpu)
        if missing := passive.check_presence(gpu, sensor):
            send(ProblemFound(missing))
            return False
        memory, counters = sensor.memory(), sensor.counters()
        send(BaselineRead(memory.used if memory else None, counters))
        sensor.sample()  # what would hang the monitor should hang here, before any step has run
        gentle = self.share or gpu.shares_memory or sensor.drives_display()
        findings += (
            *passive.check_error_counters(counters, accepted),
            *sensor.vendor_findings(),
            *passive.check_link(sensor),
        )
        if gpu.id in self.in_use:
            occupancy = []
            findings = [finding for finding in findings if finding.check != "throttling"]  # it is not idle
            if not self.in_use[gpu.id]:
                findings.append(HealthFinding("canary", "unknown", "the canary did not run for the GPU's first job"))
        else:
            occupancy = list(passive.check_occupancy(sensor, memory, gentle))
        findings += occupancy
        for finding in findings:
            send(ProblemFound(finding))
        if any(finding.level == "fault" for finding in findings):
            return False
        if gpu.id in self.in_use:
            return True
        _hide_other_gpus(replace(gpu, number=None))  # outside a lease the number is unconfirmed, so use the UUID
        if gpu.vendor == "nvidia":
            send(StageStarted("driver", "starting CUDA", settings.timeout))
            os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # one stream needs no more, and each takes time to open
            with suppress(UnavailableError):
                cuda.start()
        if settings.canary:
            send(StageStarted("canary", "the canary", settings.timeout + self.soak))
            is_in_use = any(finding.check == "processes" for finding in occupancy)
            self.canary(gpu, settings, gentle or is_in_use, self.soak, send)
            send(reading)  # ECC hides from the canary the errors that it provokes
            if (after := sensor.counters()) != counters:
                send(BaselineRead(memory.used if memory else None, after))
                for finding in passive.check_error_counters(after, counters):
                    send(ProblemFound(finding))
        elif not settings.command:
            send(ProblemFound(HealthFinding("canary", "unknown", "the canary is turned off in [health]")))
        return True
