"""Watches a job's GPUs from a child process, with a thread for each GPU."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from stoker.config.health import Health
from stoker.gpu import kernel_log
from stoker.gpu.child import Child
from stoker.gpu.findings import Checkup, Incident, Sample
from stoker.gpu.model import Gpu
from stoker.gpu.sensor import UNCORRECTABLE, patience
from stoker.gpu.sensor_factory import open_sensor

Seen = Sample | Incident
_TICK = 0.25
_AFTERGLOW = 1.0
"""Utilisation is a mean over up to this long, so at first it shows the canary's work and not the job's."""
_REPEAT = 10.0
"""One fault can print hundreds of lines, so its like goes untold for this long, and twice as long each time."""


class _Reporter:
    def __init__(self, send: Callable[[Seen], None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._told: dict[tuple[str, str, str, bool], tuple[float, float]] = {}

    def __call__(self, seen: Seen) -> None:
        with self._lock:
            if isinstance(seen, Incident):
                key = (seen.gpu, seen.code, seen.cause, seen.quarantines)
                until, quiet = self._told.get(key, (0, _REPEAT))
                if time.monotonic() < until:
                    return
                self._told[key] = time.monotonic() + quiet, 2 * quiet
            self._send(seen)


class _Lookout(threading.Thread):
    def __init__(self, gpu: Gpu, settings: Health, checkup: Checkup | None, report: _Reporter) -> None:
        super().__init__(daemon=True)
        self.gpu, self.settings, self.report = gpu, settings, report
        self.counters = checkup.counters if checkup else None
        self.canary_shows = time.monotonic() + _AFTERGLOW if checkup and checkup.units else 0
        self.stop = threading.Event()
        self.stuck: float | None = None
        """For how long the present reading has taken. Counted in ticks, so that a paused machine adds nothing."""
        self.given_up = False

    def incident(self, code: str, message: str, broken: bool) -> None:
        self.report(Incident(self.gpu.id, time.time(), "hardware" if broken else "notice", code, message, broken))

    def run(self) -> None:
        try:
            self.keep_watch()
        except Exception as error:  # a thread's traceback would reach nobody
            self.incident("unwatched", f"the GPU cannot be watched any further: {error}", broken=False)

    def keep_watch(self) -> None:
        self.stuck = 0
        sensor = open_sensor(self.gpu)
        if incidents := getattr(sensor, "incidents", None):
            threading.Thread(target=self.relay, args=(incidents(),), daemon=True).start()
        slowed: set[str] = set()
        while True:
            last, self.stuck = self.stop.is_set(), 0
            if absence := sensor.find_absence():
                self.stuck = None
                message = f"the GPU has vanished: {absence.reason}"
                quarantines = not absence.driver_is_gone
                self.report(Incident(self.gpu.id, time.time(), "hardware", "vanished", message, quarantines))
                return
            counters, sample = sensor.counters(), sensor.sample()
            self.stuck = None
            self.compare(counters)
            self.report(replace(sample, utilisation=None) if time.monotonic() < self.canary_shows else sample)
            for name in {name for name in sample.throttled if name.startswith("hardware")} - slowed:
                slowed.add(name)
                self.incident("throttled", f"the GPU was slowed: {name}", broken=False)
            if last:
                return
            self.stop.wait(self.settings.sample_interval)

    def relay(self, incidents: Iterator[Incident]) -> None:
        for incident in incidents:
            self.report(incident)

    def compare(self, counters: dict[str, int]) -> None:
        before = counters if self.counters is None else self.counters
        for name, count in counters.items():
            if count > (was := before.get(name, 0)):
                self.incident(name, f"{name} errors rose from {was} to {count}", name.endswith(UNCORRECTABLE))
        self.counters = {**before, **counters}

    def tick(self) -> None:
        if (stuck := self.stuck) is not None and self.is_alive() and not self.given_up:
            self.stuck = stuck = stuck + _TICK
            if stuck >= (limit := patience(self.gpu, self.settings)):
                self.given_up = True
                self.incident("hung", f"reading the GPU's state hung: no answer in {limit:g} s", broken=True)


def _watch(gpus: Sequence[Gpu], settings: Health, checkups: Sequence[Checkup], log: int, report: _Reporter) -> None:
    checked = {checkup.gpu: checkup for checkup in checkups}
    lookouts = [_Lookout(gpu, settings, checked.get(gpu.id), report) for gpu in gpus]
    for lookout in lookouts:
        lookout.start()
    ending = False
    while True:
        waited = [lookout for lookout in lookouts if lookout.is_alive() and not lookout.given_up]
        if not ending and signal.sigtimedwait([signal.SIGUSR1], _TICK):
            ending = True
            for lookout in lookouts:
                lookout.stop.set()
            continue
        if ending and waited:
            waited[0].join(_TICK)
        if not ending or (waited and waited[0].is_alive()):
            for lookout in lookouts:
                lookout.tick()
        for line in kernel_log.new_lines(log):
            for incident in filter(None, (kernel_log.from_line(gpu, line) for gpu in gpus)):
                report(incident)
        if ending and not waited:
            return


class Watch:
    """Call `read` whenever this is readable, until it has `ended`; and `finish` when the job is over."""

    def __init__(self, gpus: Sequence[Gpu], settings: Health, checkups: Sequence[Checkup] = ()) -> None:
        """Counters are compared with those of the `checkups`, so that a rise in the job's first instant is seen."""
        self._patience = max((patience(gpu, settings) for gpu in gpus), default=0) + 5
        log = kernel_log.open_log()
        # The child inherits the mask, so the request to finish cannot come too early for it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        try:
            self._child: Child[Seen] = Child(
                Seen, lambda send: _watch(gpus, settings, checkups, log, _Reporter(send)), keep=log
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

    def read(self) -> list[Seen]:
        return self._child.read()

    def finish(self) -> list[Seen]:
        """Takes a last look and closes. That needs milliseconds, unless a GPU hangs."""
        self._child.signal(signal.SIGCONT)  # in case it was stopped
        self._child.signal(signal.SIGUSR1)
        seen = self._child.read(self._patience)
        self.close()
        return seen

    def close(self) -> None:
        self._child.close()
