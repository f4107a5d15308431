"""Monitors a job's GPUs from a child process, with a thread for each GPU."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stoker.config.health import HealthConfig
from stoker.gpu.health.records import GpuIncident, GpuSample, HealthResult
from stoker.gpu.model import Gpu, Process
from stoker.gpu.probe import ProbeProcess
from stoker.gpu.vendors import kernel_log
from stoker.gpu.vendors.sensor import UNCORRECTABLE, Sensor, reading_timeout
from stoker.gpu.vendors.sensor_factory import open_sensor

Observation = GpuSample | GpuIncident
ProcessObserver = Callable[[Gpu, Sequence[Process]], None]
"""Is given the processes on a GPU at every sample, in the monitor's process."""
OwnMemory = Callable[[Gpu, Sequence[Process], int | None], int | None]
"""Is given a GPU's processes and its used memory, in the monitor's process, and returns the part that is the job's."""
_TICK = 0.25
_PEAK_INTERVAL = 0.025
_PEAK_FACTOR = 1.05
_UTILISATION_LAG = 1.0
"""Utilisation is a mean over up to this long, so at first it shows the canary's work and not the job's."""
_QUIET_SECONDS = 10.0
"""One fault can print hundreds of lines, so repeats are dropped for this long, and twice as long each time."""


class JobWatch(NamedTuple):
    """How the monitor tells a job's work from that of others."""

    on_processes: ProcessObserver
    own_memory: OwnMemory
    catches_peaks: bool
    """Whether memory is also read between samples, so that a sample is taken early when it changes much."""


class _Reporter:
    """Sends samples and incidents from any thread to the parent process, dropping repeated incidents."""

    def __init__(self, send: Callable[[Observation], None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._quiet_periods: dict[tuple[str, str, str, bool], tuple[float, float]] = {}

    def __call__(self, observation: Observation) -> None:
        with self._lock:
            if isinstance(observation, GpuIncident):
                key = (observation.gpu, observation.code, observation.cause, observation.quarantines)
                until, quiet = self._quiet_periods.get(key, (0, _QUIET_SECONDS))
                if time.monotonic() < until:
                    return
                self._quiet_periods[key] = time.monotonic() + quiet, 2 * quiet
            self._send(observation)


class _GpuPoller(threading.Thread):
    """The thread that reads one GPU at intervals, and reports samples and incidents."""

    def __init__(
        self,
        gpu: Gpu,
        settings: HealthConfig,
        checkup: HealthResult | None,
        report: _Reporter,
        watch: JobWatch | None,
    ) -> None:
        super().__init__(daemon=True)
        self.gpu, self.settings, self.report = gpu, settings, report
        self.watch = watch
        self.peak_memory = 0
        self.counters = checkup.counters if checkup else None
        self.ignore_utilisation_until = time.monotonic() + _UTILISATION_LAG if checkup and checkup.units else 0
        self.stop = threading.Event()
        self.reading_seconds: float | None = None
        """How long the current reading has taken. Counted in ticks, so that a paused machine adds nothing."""
        self.is_hung = False

    def report_incident(self, code: str, message: str, broken: bool) -> None:
        self.report(GpuIncident(self.gpu.id, time.time(), "hardware" if broken else "notice", code, message, broken))

    def run(self) -> None:
        try:
            self.poll_until_stopped()
        except Exception as error:  # a thread's traceback would reach nobody
            self.report_incident("unwatched", f"the GPU cannot be watched any further: {error}", broken=False)

    def poll_until_stopped(self) -> None:
        self.reading_seconds = 0
        sensor = open_sensor(self.gpu)
        if incidents := getattr(sensor, "incidents", None):
            threading.Thread(target=self.forward_incidents, args=(incidents(),), daemon=True).start()
        slowed: set[str] = set()
        early_memory = 0
        while True:
            is_last = self.stop.is_set()
            self.reading_seconds = 0
            if absence := sensor.find_absence():
                self.reading_seconds = None
                message = f"the GPU has vanished: {absence.reason}"
                quarantines = not absence.driver_is_gone
                self.report(GpuIncident(self.gpu.id, time.time(), "hardware", "vanished", message, quarantines))
                return
            counters, sample = sensor.counters(), sensor.sample()
            processes = sensor.processes() if self.watch else ()
            self.reading_seconds = None
            memory = self.watch.own_memory(self.gpu, processes, sample.memory) if self.watch else sample.memory
            sample = replace(sample, memory=max(early_memory, memory or 0) or memory)
            self.report_new_errors(counters)
            self.report(
                replace(sample, utilisation=None) if time.monotonic() < self.ignore_utilisation_until else sample
            )
            for name in {name for name in sample.throttled if name.startswith("hardware")} - slowed:
                slowed.add(name)
                self.report_incident("throttled", f"the GPU was slowed: {name}", broken=False)
            if self.watch:
                self.watch.on_processes(self.gpu, processes)
            if is_last:
                return
            early_memory = self.wait_for_next_sample(sensor, sample.memory or 0, bool(processes))

    def wait_for_next_sample(self, sensor: Sensor, last_memory: int, had_processes: bool) -> int:
        """End early if the job's memory reaches a new peak, or its use of the GPU begins or ends.

        Return the memory that was then read, which may be gone again by the time of the sample, or else 0.
        """
        if not self.watch or not self.watch.catches_peaks:
            self.stop.wait(self.settings.sample_interval)
            return 0
        self.peak_memory = max(self.peak_memory, last_memory)
        due = time.monotonic() + self.settings.sample_interval
        while not self.stop.wait(_PEAK_INTERVAL) and time.monotonic() < due:
            self.reading_seconds = 0
            processes, used = sensor.processes(), sensor.memory()
            self.reading_seconds = None
            memory = self.watch.own_memory(self.gpu, processes, used.used if used else None) or 0
            has_begun_or_ended = (bool(memory), bool(processes)) != (bool(last_memory), had_processes)
            if has_begun_or_ended or memory > _PEAK_FACTOR * self.peak_memory:
                return memory
        return 0

    def forward_incidents(self, incidents: Iterator[GpuIncident]) -> None:
        for incident in incidents:
            self.report(incident)

    def report_new_errors(self, counters: dict[str, int]) -> None:
        before = counters if self.counters is None else self.counters
        for name, count in counters.items():
            was = before.get(name, 0)
            if count > was:
                self.report_incident(name, f"{name} errors rose from {was} to {count}", name.endswith(UNCORRECTABLE))
        self.counters = {**before, **counters}

    def tick(self) -> None:
        """Add a tick to the time of the current reading, and report a hang once it is over the limit."""
        if (reading_seconds := self.reading_seconds) is not None and self.is_alive() and not self.is_hung:
            self.reading_seconds = reading_seconds = reading_seconds + _TICK
            if reading_seconds >= (limit := reading_timeout(self.gpu, self.settings)):
                self.is_hung = True
                self.report_incident("hung", f"reading the GPU's state hung: no answer in {limit:g} s", broken=True)


def _monitor(
    gpus: Sequence[Gpu],
    settings: HealthConfig,
    checkups: Sequence[HealthResult],
    log: int,
    report: _Reporter,
    watch: JobWatch | None,
) -> None:
    """Run the child process: poll the GPUs and follow the kernel's log, until SIGUSR1 asks for a last reading."""
    checked = {checkup.gpu: checkup for checkup in checkups}
    pollers = [_GpuPoller(gpu, settings, checked.get(gpu.id), report, watch) for gpu in gpus]
    for poller in pollers:
        poller.start()
    ending = False
    while True:
        active = [poller for poller in pollers if poller.is_alive() and not poller.is_hung]
        if not ending and signal.sigtimedwait([signal.SIGUSR1], _TICK):
            ending = True
            for poller in pollers:
                poller.stop.set()
            continue
        if ending and active:
            active[0].join(_TICK)
        if not ending or (active and active[0].is_alive()):
            for poller in pollers:
                poller.tick()
        for line in kernel_log.new_lines(log):
            for incident in filter(None, (kernel_log.parse_line(gpu, line) for gpu in gpus)):
                report(incident)
        if ending and not active:
            return


class GpuMonitor:
    """Monitors GPUs during a job. Call `read` whenever this is readable, until it has `ended`, and `finish` last."""

    def __init__(
        self,
        gpus: Sequence[Gpu],
        settings: HealthConfig,
        checkups: Sequence[HealthResult] = (),
        watch: JobWatch | None = None,
    ) -> None:
        """Start monitoring. Counters are compared with the `checkups`, to catch a rise in the job's first instant."""
        self._finish_timeout = max((reading_timeout(gpu, settings) for gpu in gpus), default=0) + 5
        log = kernel_log.open_log()
        # The child inherits the mask, so the request to finish cannot come too early for it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        try:
            self._child: ProbeProcess[Observation] = ProbeProcess(
                Observation, lambda send: _monitor(gpus, settings, checkups, log, _Reporter(send), watch), keep=log
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if log >= 0:
                os.close(log)

    def fileno(self) -> int:
        return self._child.fileno()

    @property
    def ended(self) -> bool:
        return self._child.ended

    def read(self) -> list[Observation]:
        return self._child.read()

    def finish(self) -> list[Observation]:
        """Take a last reading, close, and return what is unread. That takes milliseconds, unless a GPU hangs."""
        self._child.signal(signal.SIGCONT)  # in case it was stopped
        self._child.signal(signal.SIGUSR1)
        observations = self._child.read(self._finish_timeout)
        self.close()
        return observations

    def close(self) -> None:
        self._child.close()
