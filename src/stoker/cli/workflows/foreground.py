"""Runs workflows in the foreground: sets up the engine, the display and signal handling, and prints the summary."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from stoker.cli.runs import failure_causes
from stoker.cli.terminal import output, summary
from stoker.cli.terminal.background_writer import BackgroundWriter
from stoker.cli.terminal.display import Display, MessageDisplay, PlainDisplay
from stoker.cli.terminal.shell_relay import ShellRelay
from stoker.cli.workflows.flags import SessionFlags
from stoker.config.pools import SshPoolConfig
from stoker.config.settings import Settings
from stoker.engine.engine import Engine
from stoker.engine.interfaces import EngineConfig
from stoker.engine.journal import NullJournal
from stoker.engine.policy import CommandLinePolicy
from stoker.engine.request import RunRequest
from stoker.engine.sources import SourceProvider
from stoker.engine.sweep_tries import SweepTry
from stoker.errors import StokerError
from stoker.fleet.fleet import Fleet
from stoker.pools.local.direct import DirectLocalPool
from stoker.pools.local.fork_server import ForkServer
from stoker.protocol import wire
from stoker.protocol.events import JobEvent
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.scheduling.owners import CommandOwner
from stoker.store.store import Store

StartRuns: TypeAlias = Callable[[Engine], list[RunRecord]]
Result = TypeVar("Result")

_DRAIN_SECONDS = 2.0


def _open_fleet(store: Store, settings: Settings, fork_server: ForkServer | None, slots: int | None) -> Fleet:
    local = None
    if fork_server:
        if os.pathsep in str(store.home):
            raise StokerError(f"the store's path, {store.home}, holds a colon, which PATH forbids", "set STOKER_HOME")
        local = DirectLocalPool(fork_server, store.work_folder)
        if os.geteuid() == 0:
            output.note("running as root, so every step can change this whole machine", "warning")
    if slots:
        ssh_pools = {
            name: replace(pool, jobs=slots) for name, pool in settings.pools.items() if isinstance(pool, SshPoolConfig)
        }
        settings = replace(settings, pools=settings.pools | ssh_pools)
    return Fleet(store, settings, local, slots)


class ForegroundSession:
    """Connects an engine to the terminal and to this process's signals."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        fork_server: ForkServer | None,
        flags: SessionFlags,
        secrets: dict[str, str],
        shows_jobs: bool = True,
    ) -> None:
        self.interrupts = 0
        self._store = store
        self._settings = settings
        self._secrets = secrets
        self._fleet = _open_fleet(store, settings, fork_server, flags.slots)
        self._engine: Engine | None = None
        stream = sys.stderr if flags.as_json else sys.stdout
        self._writer = writer = BackgroundWriter(stream)
        self._display: Display
        if not shows_jobs:
            self._display = MessageDisplay(writer)
        elif stream.isatty() and not flags.plain and os.environ.get("TERM") != "dumb":
            from stoker.cli.terminal.live_display import LiveDisplay

            self._display = LiveDisplay(writer)
        else:
            self._display = PlainDisplay(writer)
        self._shells = ShellRelay(self._display, writer)
        self.run_changed = self._display.run_changed
        self.job_changed = self._display.job_changed
        self.show_message = self._display.show_message

    def job_annotated(self, job: JobRecord) -> None:
        """Do nothing, because the run's summary reads the annotations from the store."""

    def job_event(self, job: JobRecord, event: JobEvent, reply: Callable[[wire.ToWorker], None]) -> None:
        self._shells.job_event(job, event, reply)
        self._display.job_event(job, event)

    def _cancel_once(self, reason: str) -> None:
        """Cancel the runs unless that has begun. This never forces, since a closing terminal sends several signals."""
        if not self.interrupts:
            self._interrupt(reason)

    def _output_closed(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # the runs have ended, and the loop is closed
            loop.call_soon_threadsafe(self._cancel_once, "its output was closed")

    def _finish_output(self) -> None:
        """Wait for the reader to take the remaining output, now that no job can be held up by it.

        After an interrupt the wait is short, and a stalled stream is then redirected to /dev/null.
        """
        if not self._writer.drain(_DRAIN_SECONDS if self.interrupts else None):
            with open(os.devnull, "w") as nothing:
                stalled = os.fstat(self._writer.fileno())
                for stream in (sys.stdout, sys.stderr):
                    if os.path.samestat(os.fstat(stream.fileno()), stalled):
                        os.dup2(nothing.fileno(), stream.fileno())

    def _suspend(self) -> None:
        """Handle Ctrl-Z: give up the terminal, and stop until the process is continued."""
        self._display.pause()
        if self._writer.drain(_DRAIN_SECONDS):
            output.note("the running jobs keep their GPUs until they end or time out; 'fg' or 'bg' resumes")
        os.kill(os.getpid(), signal.SIGSTOP)
        self._display.resume()

    def _interrupt(self, reason: str, force: bool = False) -> None:
        """Cancel the runs. A second interrupt also skips their clean-up steps."""
        assert self._engine
        self.interrupts += 1
        force |= self.interrupts > 1
        self._display.show_message(
            "Stopping at once." if force else "Cancelling. Clean-up steps still run; Ctrl-C again skips them."
        )
        self._engine.cancel_all(reason, force)

    def run(self, submit: Callable[[Engine], Coroutine[Any, Any, Result]]) -> Result:
        """Give `submit` an engine. Return its result once it has ended, and all the runs that it started."""
        gc.freeze()
        gc.enable()
        try:
            return asyncio.run(self._run(submit))
        finally:
            self._finish_output()

    async def _run(self, submit: Callable[[Engine], Coroutine[Any, Any, Result]]) -> Result:
        store, settings, fleet = self._store, self._settings, self._fleet

        def open_sources(request: RunRequest) -> SourceProvider:
            return SourceProvider(store.home, settings, Path(request.folder), request.sha, request.event)

        owner, policy = CommandOwner(store.home), CommandLinePolicy(self._secrets)
        engine = self._engine = Engine(
            EngineConfig(store, settings, fleet, self, owner, NullJournal(), policy, open_sources)
        )
        loop = asyncio.get_running_loop()
        self._writer.on_closed = partial(self._output_closed, loop)
        loop.add_signal_handler(signal.SIGINT, self._interrupt, "it was interrupted")
        loop.add_signal_handler(signal.SIGTERM, self._interrupt, "Stoker was told to stop")
        loop.add_signal_handler(signal.SIGQUIT, self._interrupt, "it was interrupted", True)
        loop.add_signal_handler(signal.SIGTSTP, self._suspend)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            loop.add_signal_handler(signal.SIGHUP, self._cancel_once, "its terminal was closed")
        submitter = asyncio.create_task(submit(engine))
        try:
            await engine.drain(submitter)
        finally:
            submitter.cancel()
            await fleet.close()
            self._shells.close()
            self._display.close()
            engine.owner.close()
        return submitter.result()


class FinishedRuns(Struct, frozen=True):
    """The runs that a foreground command has finished, with their jobs."""

    runs: list[RunRecord]
    jobs: dict[int, list[JobRecord]]
    """The jobs of each run, by run id."""
    interrupted: bool
    tries: dict[int, list[SweepTry]]
    """In a sweep, the tries of each job, by job id."""

    @property
    def all_jobs(self) -> list[JobRecord]:
        return [job for jobs in self.jobs.values() for job in jobs]

    @property
    def status(self) -> int:
        """The command's exit status."""
        if self.interrupted:
            return 130
        if any(job.machine_fault for job in self.all_jobs):
            return 3
        return int(any(run.conclusion in ("failure", "cancelled") for run in self.runs))

    def report(self, store: Store, settings: Settings, as_json: bool) -> None:
        """Print each run's summary, and quarantine the GPUs that failures were attributed to, if that is configured."""
        causes = {
            job: cause
            for run in self.runs
            for job, cause in failure_causes.causes(store, run, self.jobs[run.id]).items()
        }
        for run in self.runs:
            output.echo("\n" + summary.closing_summary(store, run, self.jobs[run.id], causes), to_stderr=as_json)
        for cause in causes.values():
            if cause.boards:
                failure_causes.quarantine(settings, cause.machine, cause.boards, cause.sentence)
        if as_json:
            from stoker.store.history import documents

            output.print_json({"runs": [documents.run_document(store, run, causes) for run in self.runs]})


def run_in_foreground(
    store: Store,
    settings: Settings,
    fork_server: ForkServer | None,
    flags: SessionFlags,
    secrets: dict[str, str],
    start: StartRuns,
) -> FinishedRuns:
    """Start runs with `start`, show their progress, and return once they have finished."""

    async def submit(engine: Engine) -> tuple[list[RunRecord], dict[int, list[SweepTry]]]:
        return start(engine), engine.sweep_tries

    session = ForegroundSession(store, settings, fork_server, flags, secrets)
    runs, tries = session.run(submit)
    return FinishedRuns(runs, {run.id: store.runs.jobs(run.id) for run in runs}, session.interrupts > 0, tries)
