"""The events by which the supervisor says something about the job as a whole."""

from stoker.protocol.events import Annotation, Level, Log


def annotation_events(level: Level, message: str) -> tuple[Log, Annotation]:
    """Return the events that put a message in the job's log, and among its annotations."""
    line = f"##[{level}]{' '.join(message.split())}\n"
    return Log(0, line.encode(errors="replace")), Annotation(0, level, message)
