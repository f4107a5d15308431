"""Progress on a terminal: each running job with its step and its last lines, under the jobs that have ended."""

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

from stoker.cli import output, summary
from stoker.cli.display import Names
from stoker.cli.outlet import Outlet
from stoker.protocol import events
from stoker.store.history.records import JobRecord, RunRecord
from stoker.wording import plural

_REFRESH = 0.1
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_TAIL = 8
_TAIL_BYTES = 8192


def _line(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


class _Active:
    def __init__(self, job: JobRecord) -> None:
        self.job = job
        self.steps: dict[int, tuple[str, float]] = {}
        """Those that run, each with its start."""
        self.tail: deque[bytes] = deque(maxlen=_TAIL)


class LiveDisplay:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._console = Console(file=cast(TextIO, outlet), highlight=False, markup=False, emoji=False)
        self._names = Names()
        self._active: dict[int, _Active] = {}
        self._ended: list[Text] = []
        self._live: Live | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._paused = False
        self._undo = ExitStack()

    def _silence_keys(self) -> None:
        """An echoed key moves the cursor, and the next redraw would leave a stale line."""
        terminal = self._console.file.fileno()
        if os.tcgetpgrp(terminal) == os.getpgrp():
            before = termios.tcgetattr(terminal)
            termios.tcsetattr(terminal, termios.TCSANOW, [*before[:3], before[3] & ~termios.ECHO, *before[4:]])
            self._undo.callback(termios.tcsetattr, terminal, termios.TCSANOW, before)

    def say(self, text: str) -> None:
        self._ended.append(Text(output.plain(text)))

    def run_changed(self, run: RunRecord) -> None:
        if run.id not in self._names.runs:
            self._names.runs[run.id] = run
            self._ended.append(Text(output.plain(summary.opening(run)), "bold"))
        if not self._timer and not self._paused:
            self._timer = asyncio.get_running_loop().call_later(0, self._tick)

    def job_changed(self, job: JobRecord) -> None:
        if job.conclusion is None:
            self._active.setdefault(job.id, _Active(job))
            return
        self._active.pop(job.id, None)
        if job.started_at:
            sign, color = output.MARKS[job.conclusion]
            ending = output.one_line(summary.ending(job))
            self._ended.append(_line((sign, color), f" {self._names.of(job)}  ", (ending, "dim")))

    def job_event(self, job: JobRecord, event: events.JobEvent) -> None:
        if (active := self._active.get(job.id)) is None:
            return
        match event:
            case events.Log():
                active.tail += output.readable(event.lines[-_TAIL_BYTES:]).splitlines()[-_TAIL:]
            case events.StepStarted():
                active.steps[event.step] = output.one_line(event.name), time.time()
                active.tail.clear()
            case events.StepFinished():
                active.steps.pop(event.step, None)

    def _running(self, active: _Active, tail: int) -> Iterator[Text]:
        job, now = active.job, time.time()
        steps = ", ".join(f"{name} {output.duration(now - start)}" for name, start in active.steps.values())
        facts = [output.duration(now - (job.started_at or now)), plural(len(job.gpus), "GPU") * bool(job.gpus)]
        spinner = _SPINNER[int(now / _REFRESH) % len(_SPINNER)]
        yield _line(
            (spinner, "cyan"), f" {self._names.of(job)} ", (" ".join(facts).strip(), "dim"), "  ", (steps, "cyan")
        )
        for line in list(active.tail)[-tail:] if tail else ():
            yield _line(("    " + output.plain(line.decode(errors="replace")).expandtabs(), "dim"))

    def _view(self) -> Group:
        room = max(3, self._console.height - 2)
        running = [one for one in self._active.values() if one.job.status == "in_progress"]
        queued = [one.job for one in self._active.values() if one.job.status == "queued"]
        waits = [(f"Run {run.id}", run.reason) for run in self._names.runs.values() if run.status == "queued"]
        waits += [(self._names.of(job), job.reason) for job in queued if job.reason][:4]
        below = [
            _line(("○", "dim"), f" {name} ", (f"waits for {output.one_line(why)}", "yellow"))
            for name, why in waits
            if why
        ]
        if more := len(queued) - min(4, sum(bool(job.reason) for job in queued)):
            below.append(_line((f"○ {more} more queued", "dim")))
        tail = max(0, min(_TAIL, (room - len(below)) // max(1, len(running)) - 1))
        lines = [*(line for one in running for line in self._running(one, tail)), *below]
        return Group(*(lines if len(lines) <= room else [*lines[: room - 1], _line(("...", "dim"))]))

    def _flush(self) -> None:
        ended, self._ended = self._ended, []
        if ended:
            self._console.print(Group(*ended))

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
                self._silence_keys()
            if not self._outlet.is_behind:  # as after Ctrl-S
                self._live.update(self._view())
                self._flush()
                self._live.refresh()
        self._timer = asyncio.get_running_loop().call_later(_REFRESH, self._tick)

    def pause(self) -> None:
        self._paused = True
        if self._timer:
            self._timer.cancel()
        live, self._live, self._timer = self._live, None, None
        with suppress(OSError, termios.error), self._undo:
            if live:
                live.stop()
            self._flush()

    def resume(self) -> None:
        self._paused = False
        self._tick()

    def close(self) -> None:
        self.pause()
