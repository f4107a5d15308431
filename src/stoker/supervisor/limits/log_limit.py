"""Keeps a job's log within its limit."""

from stoker.protocol.events import Annotation, JobEvent, Log

_MIB = 1024 * 1024
_TAIL = 64 * 1024
_RUNAWAY = 16
"""A job that prints this many times its limit is taken to be in an endless loop."""


class LogLimit:
    """Past the limit only the last lines of each step are kept, since that is where a failure is explained."""

    def __init__(self, limit_mib: float) -> None:
        self.kept_bytes = 0
        self._limit_mib = limit_mib
        self._limit = int(limit_mib * _MIB)
        self._printed = 0
        self._tails: dict[int, bytes] = {}

    @property
    def is_runaway(self) -> bool:
        return self._printed > _RUNAWAY * self._limit

    @property
    def runaway_reason(self) -> str:
        return f"it printed more than {_RUNAWAY * self._limit_mib:g} MiB, {_RUNAWAY} times its runner's 'max_log_mib'"

    def filter(self, log: Log) -> list[JobEvent] | None:
        """Return the events to send in place of `log`, or None if it is within the limit."""
        was_within = self._printed <= self._limit
        self._printed += len(log.lines)
        if self._printed <= self._limit:
            self.kept_bytes += len(log.lines)
            return None
        tail = self._tails.get(log.step, b"") + log.lines
        if len(tail) > _TAIL:  # from the start of a line, unless the last line alone is longer
            tail = tail[(tail.find(b"\n", -_TAIL, -1) + 1) or -_TAIL :]
        self._tails[log.step] = tail
        if not was_within:
            return []
        message = (
            f"The job's log has reached its limit of {self._limit_mib:g} MiB, so from here on only the last lines of "
            "each step are kept. 'max_log_mib' in the runner's entry changes the limit."
        )
        return [Log(log.step, f"##[warning]{message}\n".encode()), Annotation(log.step, "warning", message)]

    def take_tails(self, step: int | None = None) -> list[Log]:
        """Return what was held back of a step that has ended, or of all steps."""
        ended = [number for number in self._tails if step in (None, number)]
        return [Log(number, self._tails.pop(number)) for number in ended]
