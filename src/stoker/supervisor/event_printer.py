"""Prints job events as sentences, where there is no store to keep them."""

from collections.abc import Callable

from stoker.gpu.health.records import GpuIncident, GpuSample, UsageSummary, checks_not_made
from stoker.protocol import events
from stoker.protocol.events import MessageLevel


class EventPrinter:
    """Call it with each event. It also sums up GPU usage, and remembers the first hardware fault."""

    def __init__(self, say: Callable[[MessageLevel, str], None]) -> None:
        self.say = say
        self.hardware_fault: GpuIncident | None = None
        self._usage = UsageSummary()

    def __call__(self, event: events.JobEvent) -> None:
        match event:
            case events.Waiting():
                self.say("plain", f"Waiting for {event.describe()}")
            case events.MachineIdentified(identity):
                for gpu in identity.gpus:
                    self.say("plain", f"{gpu.id} on {identity.host}: {gpu.describe()}")
            case events.HealthChecked(checkups):
                for message in checks_not_made(checkups):
                    self.say("plain", f"Could not check: {message}")
            case events.GpuTelemetry():
                for reading in event.seen:
                    if isinstance(reading, GpuSample):
                        self._usage.add(reading)
                    elif reading.cause == "hardware":
                        self.hardware_fault = self.hardware_fault or reading
            case events.Annotation():
                self.say(event.level, event.message)
            case events.Log() if not event.lines.startswith(b"##["):  # log markup, which repeats an annotation
                self.say("plain", event.lines.decode(errors="replace").rstrip())

    def print_usage(self) -> None:
        if usage := self._usage.describe():
            self.say("plain", f"GPU use: {usage}")

    def print_conclusion(self) -> None:
        """End the log of a job on GitHub's runner, whose result is not known here."""
        self.print_usage()
        if fault := self.hardware_fault:
            self.say("error", f"If this job failed, it is the machine's fault, not the code's. {fault.describe()}")
