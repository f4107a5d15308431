"""The interface for showing a run's progress, and its implementation for files and pipes."""

import os
from typing import Protocol

from stoker.cli.terminal import summary
from stoker.cli.terminal.background_writer import BackgroundWriter
from stoker.cli.terminal.output import format_log_lines
from stoker.protocol import events
from stoker.store.history.records import JobRecord, RunRecord
from stoker.transport.backlog import Backlog
from stoker.wording import format_time_until, one_line, strip_escapes


class Display(Protocol):
    """Shows the progress of runs in the foreground."""

    def run_changed(self, run: RunRecord) -> None: ...

    def job_changed(self, job: JobRecord) -> None: ...

    def job_event(self, job: JobRecord, event: events.JobEvent) -> None: ...

    def show_message(self, text: str) -> None: ...

    def pause(self) -> None:
        """Stop writing until `resume`, so that a shell can use the terminal."""

    def resume(self) -> None: ...

    def close(self) -> None: ...


class JobNames:
    """Gives each job its display name, which includes the workflow's when several runs are shown."""

    def __init__(self) -> None:
        self.runs: dict[int, RunRecord] = {}

    def display_name(self, job: JobRecord) -> str:
        workflow = os.path.basename(self.runs[job.run].file).rpartition(".")[0]
        return one_line(f"{workflow}: {job.name}" if len(self.runs) > 1 else job.name)


class PlainDisplay:
    """Prints every log line of every job, prefixed with the job's name."""

    def __init__(self, writer: BackgroundWriter) -> None:
        self._writer = writer
        self._is_skipping = False
        self._names = JobNames()
        self._prefixes: dict[int, bytes] = {}
        self._paused_output: Backlog | None = None
        self._waits: dict[int, tuple[str, bool]] = {}
        """For each waiting job, the last reason that was printed, and whether an expected start was."""

    def _write(self, data: bytes) -> None:
        if self._paused_output is None:
            self._writer.write_bytes(data)
        else:
            self._paused_output.append(data)

    def _show_log(self, job: JobRecord, lines: bytes) -> None:
        """Print log lines. Once the output's buffer is full, drop them until the reader has caught up."""
        was_skipping = self._is_skipping
        self._is_skipping = self._writer.is_behind if was_skipping else self._writer.is_full
        if not self._is_skipping:
            self._write_prefixed(job, lines)
        elif not was_skipping:
            self.show_message(
                "This output is not being read, so log lines are left out here. 'stoker logs' has them all."
            )

    def _write_prefixed(self, job: JobRecord, lines: bytes) -> None:
        if job.id not in self._prefixes:
            self._prefixes[job.id] = f"[{self._names.display_name(job)}] ".encode()
        self._write(format_log_lines(lines, self._prefixes[job.id]))

    def _write_status(self, job: JobRecord, text: str) -> None:
        self._write_prefixed(job, f"{strip_escapes(text)}\n".encode())

    def show_message(self, text: str) -> None:
        self._write(f"{strip_escapes(text)}\n".encode())

    def run_changed(self, run: RunRecord) -> None:
        if run.id not in self._names.runs:
            self._names.runs[run.id] = run
            self.show_message(summary.opening_line(run))
        if run.status == "queued" and run.reason:
            self.show_message(f"Run {run.id} waits for {run.reason}")

    def job_changed(self, job: JobRecord) -> None:
        if job.status != "queued":
            self._waits.pop(job.id, None)
        if job.status == "completed":
            self._write_status(job, summary.ending_line(job))
        elif job.status == "in_progress":
            self._write_status(job, f"Started on {', '.join(job.gpus)}" if job.gpus else "Started")
        elif job.reason:
            self._show_wait(job)

    def _show_wait(self, job: JobRecord) -> None:
        """Print each new reason, and the first expected start. A start that only moves is not worth a line."""
        reason, has_shown_start = self._waits.get(job.id, ("", False))
        if job.reason != reason or (job.expected_start and not has_shown_start):
            self._waits[job.id] = job.reason, has_shown_start or bool(job.expected_start)
            start = f"; expected to start {format_time_until(job.expected_start)}" if job.expected_start else ""
            self._write_status(job, f"Waiting for {job.reason}{start}")

    def job_event(self, job: JobRecord, event: events.JobEvent) -> None:
        match event:
            case events.Log():
                self._show_log(job, event.lines)
            case events.StepStarted():
                self._write_status(job, f"> {event.name}")
            case events.StepFinished(outcome="skipped"):
                self._write_status(job, f"- {event.name} (skipped)")

    def pause(self) -> None:
        self._paused_output = Backlog()

    def resume(self) -> None:
        held, self._paused_output = self._paused_output, None
        while held:
            self._write(held.pop_first())

    def close(self) -> None:
        self.resume()


class MessageDisplay(PlainDisplay):
    """Prints only messages and what jobs wait for, for a command that reports on many runs in its own words."""

    def __init__(self, writer: BackgroundWriter) -> None:
        super().__init__(writer)
        self._shown_waits: set[str] = set()

    def run_changed(self, run: RunRecord) -> None:
        pass

    def job_changed(self, job: JobRecord) -> None:
        if job.status == "queued" and job.reason and job.public_reason not in self._shown_waits:
            self._shown_waits.add(job.public_reason)
            self.show_message(f"Run {job.run} waits for {job.reason}")

    def job_event(self, job: JobRecord, event: events.JobEvent) -> None:
        pass
