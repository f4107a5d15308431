"""Counts the tries of a sweep, from the events of its jobs."""

import re

from msgspec import Struct

from stoker.engine.sweep import Sweep, find_step
from stoker.protocol import events
from stoker.workflow.model import JobDefinition


class SweepTry(Struct, frozen=True):
    """The result of one repetition."""

    failed: bool
    matches: int
    """How many lines of its output matched the fail pattern."""


class TryCounter:
    """Counts the tries of one job of a sweep, from its events. A try that was cancelled or not reached is left out."""

    def __init__(self, sweep: Sweep, job: JobDefinition) -> None:
        """`job` is as the workflow has it, before `Sweep.rewrite`."""
        self.tries: list[SweepTry] = []
        self._repeats_whole_job = not sweep.step
        self._try_positions = range(0)
        if sweep.step:
            first = find_step(job, sweep.step)
            self._try_positions = range(first, first + sweep.repeats)
        self._pattern = re.compile(sweep.fail_pattern) if sweep.fail_pattern else None
        self._matches_by_step: dict[int, int] = {}

    def handle(self, event: events.JobEvent) -> None:
        match event:
            case events.Log() if self._pattern and event.step:
                lines = event.lines.decode(errors="replace").splitlines()
                found = sum(1 for line in lines if self._pattern.search(line))
                self._matches_by_step[event.step] = self._matches_by_step.get(event.step, 0) + found
            case events.StepFinished(outcome="success" | "failure") if event.position in self._try_positions:
                self._count(event.outcome == "failure", self._matches_by_step.get(event.step, 0))
            case events.Finished() if self._repeats_whole_job and (event.conclusion != "cancelled" or event.timed_out):
                self._count(event.conclusion != "success", sum(self._matches_by_step.values()))

    def _count(self, failed: bool, matches: int) -> None:
        self.tries.append(SweepTry(failed or matches > 0, matches))
