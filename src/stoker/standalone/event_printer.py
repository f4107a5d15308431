"""Prints job events as sentences, where there is no store to keep them."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from stoker.gpu.health.records import GpuIdentity, GpuIncident, GpuSample, HealthResult, UsageSummary
from stoker.protocol import events

MessageLevel: TypeAlias = events.Level | Literal["plain"]


def _describe_gpu(gpu: GpuIdentity) -> str:
    facts = [fact for fact in (gpu.model, gpu.arch) if fact]
    if gpu.board != gpu.id:
        facts.append(f"board {gpu.board}")
    if gpu.vbios:
        facts.append(f"VBIOS {gpu.vbios}")
    if gpu.driver:
        facts.append(f"driver {gpu.driver}")
    return ", ".join(facts)


def _checks_not_made(checkups: tuple[HealthResult, ...]) -> list[str]:
    findings = [finding for checkup in checkups for finding in checkup.findings]
    return list(dict.fromkeys(finding.message for finding in findings if finding.level == "unknown"))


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
            case events.Identified(identity):
                for gpu in identity.gpus:
                    self.say("plain", f"{gpu.id} on {identity.host}: {_describe_gpu(gpu)}")
            case events.Checked(checkups):
                for message in _checks_not_made(checkups):
                    self.say("plain", f"Could not check: {message}")
            case events.Watched():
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
