"""What a run shows while it goes, and the form of it that suits a file or a pipe."""

import os
from typing import Protocol

from stoker.cli import output, summary
from stoker.cli.outlet import Outlet
from stoker.cli.output import one_line, readable
from stoker.protocol import events
from stoker.store.history.records import JobRecord, RunRecord
from stoker.transport.backlog import Backlog


class Display(Protocol):
    def run_changed(self, run: RunRecord) -> None: ...

    def job_changed(self, job: JobRecord) -> None: ...

    def job_event(self, job: JobRecord, event: events.JobEvent) -> None: ...

    def say(self, text: str) -> None: ...

    def pause(self) -> None:
        """Leaves the terminal to a shell until `resume`."""

    def resume(self) -> None: ...

    def close(self) -> None: ...


class Names:
    """Jobs by name, and with their workflow's where several run."""

    def __init__(self) -> None:
        self.runs: dict[int, RunRecord] = {}

    def of(self, job: JobRecord) -> str:
        workflow = os.path.basename(self.runs[job.run].file).rpartition(".")[0]
        return one_line(f"{workflow}: {job.name}" if len(self.runs) > 1 else job.name)


class PlainDisplay:
    """Every line of every job, behind the job's name."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._is_skipping = False
        self._names = Names()
        self._prefixes: dict[int, bytes] = {}
        self._held: Backlog | None = None

    def _write(self, data: bytes) -> None:
        if self._held is None:
            self._outlet.write_bytes(data)
        else:
            self._held.append(data)

    def _show_log(self, job: JobRecord, lines: bytes) -> None:
        was_skipping = self._is_skipping
        self._is_skipping = self._outlet.is_behind if was_skipping else self._outlet.is_full
        if not self._is_skipping:
            self._about(job, lines)
        elif not was_skipping:
            self.say("This output is not being read, so log lines are left out here. 'stoker logs' has them all.")

    def _about(self, job: JobRecord, lines: bytes) -> None:
        if job.id not in self._prefixes:
            self._prefixes[job.id] = f"[{self._names.of(job)}] ".encode()
        self._write(readable(lines, self._prefixes[job.id]))

    def _tell(self, job: JobRecord, text: str) -> None:
        self._about(job, f"{output.plain(text)}\n".encode())

    def say(self, text: str) -> None:
        self._write(f"{output.plain(text)}\n".encode())

    def run_changed(self, run: RunRecord) -> None:
        if run.id not in self._names.runs:
            self._names.runs[run.id] = run
            self.say(summary.opening(run))
        if run.status == "queued" and run.reason:
            self.say(f"Run {run.id} waits for {run.reason}")

    def job_changed(self, job: JobRecord) -> None:
        if job.status == "completed":
            self._tell(job, summary.ending(job))
        elif job.status == "in_progress":
            self._tell(job, "Started" + f" on {', '.join(job.gpus)}" * bool(job.gpus))
        elif job.reason:
            self._tell(job, f"Waiting for {job.reason}")

    def job_event(self, job: JobRecord, event: events.JobEvent) -> None:
        match event:
            case events.Log():
                self._show_log(job, event.lines)
            case events.StepStarted():
                self._tell(job, f"> {event.name}")
            case events.StepFinished(outcome="skipped"):
                self._tell(job, f"- {event.name} (skipped)")

    def pause(self) -> None:
        self._held = Backlog()

    def resume(self) -> None:
        held, self._held = self._held, None
        while held:
            self._write(held.pop_first())

    def close(self) -> None:
        self.resume()
