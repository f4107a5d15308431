"""Live progress on a terminal: finished jobs, then each running job with its current step and last log lines."""

import asyncio
import os
import termios
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TextIO, cast

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from stoker.cli.terminal import output, summary
from stoker.cli.terminal.background_writer import BackgroundWriter
from stoker.cli.terminal.display import JobNames
from stoker.protocol import events
from stoker.store.history.records import JobRecord, RunRecord
from stoker.wording import format_duration, format_time_until, one_line, plural, strip_escapes

_REFRESH_SECONDS = 0.1
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_TAIL_LINES = 8
_TAIL_BYTES = 8192


def _line(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def _waiting_line(name: str, reason: str, expected_start: float | None = None) -> Text:
    """The start comes first, since a long reason is cut off."""
    start = f"starts {format_time_until(expected_start)}  " if expected_start else ""
    return _line(("○", "dim"), f" {name} ", (start, "dim"), (f"waits for {one_line(reason)}", "yellow"))


class _ActiveJob:
    """A job that is queued or running, with what is shown for it."""

    def __init__(self, job: JobRecord) -> None:
        self.job = job
        self.steps: dict[int, tuple[str, float]] = {}
        """The name and start time of each running step, by step number."""
        self.tail: deque[bytes] = deque(maxlen=_TAIL_LINES)


class LiveDisplay:
    """A display that redraws the state of the unfinished jobs ten times a second."""

    def __init__(self, writer: BackgroundWriter) -> None:
        self._writer = writer
        self._console = Console(file=cast(TextIO, writer), highlight=False, markup=False, emoji=False)
        self._names = JobNames()
        self._active: dict[int, _ActiveJob] = {}
        self._pending_lines: list[Text] = []
        self._live: Live | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._paused = False
        self._cleanup = ExitStack()

    def _disable_echo(self) -> None:
        """Turn off the terminal's echo.

        An echoed key moves the cursor, and the next redraw would leave a stale line.
        """
        terminal = self._console.file.fileno()
        if os.tcgetpgrp(terminal) == os.getpgrp():
            before = termios.tcgetattr(terminal)
            termios.tcsetattr(terminal, termios.TCSANOW, [*before[:3], before[3] & ~termios.ECHO, *before[4:]])
            self._cleanup.callback(termios.tcsetattr, terminal, termios.TCSANOW, before)

    def show_message(self, text: str) -> None:
        self._pending_lines.append(Text(strip_escapes(text)))

    def run_changed(self, run: RunRecord) -> None:
        if run.id not in self._names.runs:
            self._names.runs[run.id] = run
            self._pending_lines.append(Text(strip_escapes(summary.opening_line(run)), "bold"))
        if not self._timer and not self._paused:
            self._timer = asyncio.get_running_loop().call_later(0, self._tick)

    def job_changed(self, job: JobRecord) -> None:
        if job.conclusion is None:
            self._active.setdefault(job.id, _ActiveJob(job))
            return
        self._active.pop(job.id, None)
        if job.started_at:
            sign, color = output.MARKS[job.state]
            ending = one_line(summary.ending_line(job))
            self._pending_lines.append(_line((sign, color), f" {self._names.display_name(job)}  ", (ending, "dim")))

    def job_event(self, job: JobRecord, event: events.JobEvent) -> None:
        if (active := self._active.get(job.id)) is None:
            return
        match event:
            case events.Log():
                active.tail += output.format_log_lines(event.lines[-_TAIL_BYTES:]).splitlines()[-_TAIL_LINES:]
            case events.StepStarted():
                active.steps[event.step] = one_line(event.name), time.time()
                active.tail.clear()
            case events.StepFinished():
                active.steps.pop(event.step, None)

    def _running_lines(self, active: _ActiveJob, tail: int) -> Iterator[Text]:
        job, now = active.job, time.time()
        steps = ", ".join(f"{name} {format_duration(now - start)}" for name, start in active.steps.values())
        facts = [format_duration(now - (job.started_at or now))]
        if job.gpus:
            facts.append(plural(len(job.gpus), "GPU"))
        spinner = _SPINNER[int(now / _REFRESH_SECONDS) % len(_SPINNER)]
        yield _line(
            (spinner, "cyan"), f" {self._names.display_name(job)} ", (" ".join(facts), "dim"), "  ", (steps, "cyan")
        )
        for line in list(active.tail)[-tail:] if tail else ():
            yield _line(("    " + strip_escapes(line.decode(errors="replace")).expandtabs(), "dim"))

    def _view(self) -> Group:
        room = max(3, self._console.height - 2)
        running = [active for active in self._active.values() if active.job.status == "in_progress"]
        queued = [active.job for active in self._active.values() if active.job.status == "queued"]
        held = [run for run in self._names.runs.values() if run.status == "queued" and run.reason]
        shown = [job for job in queued if job.reason][:4]
        below = [_waiting_line(f"Run {run.id}", run.reason) for run in held]
        below += [_waiting_line(self._names.display_name(job), job.reason, job.expected_start) for job in shown]
        if more := len(queued) - len(shown):
            starts = [job.expected_start or 0 for job in queued]
            last = f"; the last starts {format_time_until(max(starts))}" if all(starts) else ""
            below.append(_line((f"○ {more} more queued{last}", "dim")))
        tail = max(0, min(_TAIL_LINES, (room - len(below)) // max(1, len(running)) - 1))
        lines = [*(line for active in running for line in self._running_lines(active, tail)), *below]
        return Group(*(lines if len(lines) <= room else [*lines[: room - 1], _line(("...", "dim"))]))

    def _flush(self) -> None:
        lines, self._pending_lines = self._pending_lines, []
        if lines:
            self._console.print(Group(*lines))

    def _tick(self) -> None:
        with suppress(OSError, termios.error):  # the terminal has gone, and its signal is on the way
            if self._live is None:
                self._live = Live(
                    console=self._console,
                    auto_refresh=False,
                    transient=True,
                    redirect_stderr=False,
                    redirect_stdout=False,
                )
                self._live.start()
                self._disable_echo()
            if not self._writer.is_behind:  # it falls behind after Ctrl-S, for example
                self._live.update(self._view())
                self._flush()
                self._live.refresh()
        self._timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._tick)

    def pause(self) -> None:
        self._paused = True
        if self._timer:
            self._timer.cancel()
        live, self._live, self._timer = self._live, None, None
        with suppress(OSError, termios.error), self._cleanup:
            if live:
                live.stop()
            self._flush()

    def resume(self) -> None:
        self._paused = False
        self._tick()

    def close(self) -> None:
        self.pause()
