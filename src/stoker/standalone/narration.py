"""Job events as sentences, where there is no store to keep them."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from stoker.gpu.findings import Incident, Sample
from stoker.gpu.usage import Usage
from stoker.protocol import events

Tone: TypeAlias = events.Level | Literal["plain"]


class Narrator:
    def __init__(self, say: Callable[[Tone, str], None]) -> None:
        self.say = say
        self.usage = Usage()
        self.hardware_fault: Incident | None = None

    def __call__(self, event: events.JobEvent) -> None:
        match event:
            case events.Waiting():
                self.say("plain", f"Waiting for {event.reason}")
            case events.Identified(identity):
                for gpu in identity.gpus:
                    versions = [f"VBIOS {gpu.vbios}" * bool(gpu.vbios), f"driver {gpu.driver}" * bool(gpu.driver)]
                    facts = [gpu.model, gpu.arch, f"board {gpu.board}" * (gpu.board != gpu.id), *versions]
                    self.say("plain", f"{gpu.id} on {identity.host}: {', '.join(filter(None, facts))}")
            case events.Checked(checkups):
                unknown = (one.message for checkup in checkups for one in checkup.findings if one.level == "unknown")
                for message in dict.fromkeys(unknown):
                    self.say("plain", f"Could not check: {message}")
            case events.Watched():
                for seen in event.seen:
                    if isinstance(seen, Sample):
                        self.usage.add(seen)
                    elif seen.cause == "hardware":
                        self.hardware_fault = self.hardware_fault or seen
            case events.Annotation():
                self.say(event.level, event.message)
            case events.Log() if not event.lines.startswith(b"##["):  # those come as annotations too
                self.say("plain", event.lines.decode(errors="replace").rstrip())

    def conclude(self) -> None:
        if used := self.usage.describe():
            self.say("plain", f"GPU use: {used}")
