"""Drives runs in the foreground: the engine, the display, the signals, and the closing summary."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from stoker.cli import output, summary, verdicts
from stoker.cli.display import Display, PlainDisplay
from stoker.cli.flags import SessionFlags
from stoker.cli.outlet import Outlet
from stoker.cli.shell import ShellRelay
from stoker.config.settings import Settings
from stoker.config.ssh import SshEntry
from stoker.engine.engine import Engine
from stoker.engine.interfaces import EngineConfig
from stoker.engine.journal import NullJournal
from stoker.engine.policy import CommandLinePolicy
from stoker.engine.request import RunRequest
from stoker.engine.sources import Sources
from stoker.engine.sweep import SweepTry
from stoker.errors import StokerError
from stoker.pools.fork_server import ForkServer
from stoker.pools.local.direct import LocalPool
from stoker.pools.local.queue import Queue, default_slots
from stoker.pools.registry import PoolRegistry
from stoker.protocol import wire
from stoker.protocol.events import JobEvent
from stoker.store.history import documents
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.scheduling.owners import CommandOwner
from stoker.store.store import Store

Start: TypeAlias = Callable[[Engine], list[RunRecord]]

_LAST_WRITE = 2.0


class _Session:
    def __init__(self, flags: SessionFlags) -> None:
        self.interrupts = 0
        self.tries: dict[int, list[SweepTry]] = {}
        self._engine: Engine | None = None
        stream = sys.stderr if flags.as_json else sys.stdout
        self._outlet = outlet = Outlet(stream)
        self._display: Display
        if stream.isatty() and not flags.plain and os.environ.get("TERM") != "dumb":
            from stoker.cli.live import LiveDisplay

            self._display = LiveDisplay(outlet)
        else:
            self._display = PlainDisplay(outlet)
        self._shells = ShellRelay(self._display, outlet)
        self.run_changed = self._display.run_changed
        self.job_changed = self._display.job_changed

    def job_event(self, job: JobRecord, event: JobEvent, reply: Callable[[wire.ToWorker], None]) -> None:
        self._shells.job_event(job, event, reply)
        self._display.job_event(job, event)

    def _stop(self, reason: str) -> None:
        """Never by force, since a closing terminal sends several signals."""
        if not self.interrupts:
            self._interrupt(reason)

    def _output_closed(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # the runs have ended, and the loop is closed
            loop.call_soon_threadsafe(self._stop, "its output was closed")

    def finish_output(self) -> None:
        """Waits for the reader, now that no job does. Whoever has interrupted the command does not want that wait."""
        if not self._outlet.drain(_LAST_WRITE if self.interrupts else None):
            with open(os.devnull, "w") as nothing:
                stalled = os.fstat(self._outlet.fileno())
                for stream in (sys.stdout, sys.stderr):
                    if os.path.samestat(os.fstat(stream.fileno()), stalled):
                        os.dup2(nothing.fileno(), stream.fileno())

    def _suspend(self) -> None:
        self._display.pause()
        if self._outlet.drain(_LAST_WRITE):
            output.note("the running jobs keep their GPUs until they end or time out; 'fg' or 'bg' goes on")
        os.kill(os.getpid(), signal.SIGSTOP)
        self._display.resume()

    def _interrupt(self, reason: str, force: bool = False) -> None:
        assert self._engine
        self.interrupts += 1
        force |= self.interrupts > 1
        self._display.say(
            "Stopping at once." if force else "Cancelling. Clean-up steps still run; Ctrl-C again skips them."
        )
        self._engine.cancel_all(reason, force)

    async def drive(
        self, store: Store, settings: Settings, pools: PoolRegistry, secrets: dict[str, str], start: Start
    ) -> list[RunRecord]:
        def open_sources(request: RunRequest) -> Sources:
            return Sources(store.home, settings, Path(request.folder), request.sha, request.event)

        owner, policy = CommandOwner(store.home), CommandLinePolicy(secrets)
        engine = self._engine = Engine(
            EngineConfig(store, settings, pools, self, owner, NullJournal(), policy, open_sources)
        )
        self.tries = engine.sweep_tries
        loop = asyncio.get_running_loop()
        self._outlet.on_closed = partial(self._output_closed, loop)
        loop.add_signal_handler(signal.SIGINT, self._interrupt, "it was interrupted")
        loop.add_signal_handler(signal.SIGTERM, self._interrupt, "Stoker was told to stop")
        loop.add_signal_handler(signal.SIGQUIT, self._interrupt, "it was interrupted", True)
        loop.add_signal_handler(signal.SIGTSTP, self._suspend)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            loop.add_signal_handler(signal.SIGHUP, self._stop, "its terminal was closed")
        try:
            runs = start(engine)
            await engine.drain()
        finally:
            await pools.close()
            self._shells.close()
            self._display.close()
            engine.owner.close()
        return runs


class Ended(Struct, frozen=True):
    runs: list[RunRecord]
    jobs: dict[int, list[JobRecord]]
    """By run."""
    interrupted: bool
    tries: dict[int, list[SweepTry]]
    """Of a sweep, by job."""

    @property
    def all_jobs(self) -> list[JobRecord]:
        return [job for jobs in self.jobs.values() for job in jobs]

    @property
    def status(self) -> int:
        if self.interrupted:
            return 130
        if any(job.machine_fault for job in self.all_jobs):
            return 3
        return int(any(run.conclusion in ("failure", "cancelled") for run in self.runs))

    def report(self, store: Store, settings: Settings, as_json: bool) -> None:
        causes = {
            job: cause for run in self.runs for job, cause in verdicts.causes(store, run, self.jobs[run.id]).items()
        }
        sentences = {job: cause.sentence for job, cause in causes.items()}
        for run in self.runs:
            output.say("\n" + summary.closing(store, run, self.jobs[run.id], sentences), aside=as_json)
        for cause in causes.values():
            if cause.boards:
                verdicts.quarantine(settings, cause.machine, cause.boards, cause.sentence)
        if as_json:
            output.document({"runs": [documents.of_run(store, run, causes) for run in self.runs]})


def drive(
    store: Store,
    settings: Settings,
    helper: ForkServer | None,
    flags: SessionFlags,
    secrets: dict[str, str],
    start: Start,
) -> Ended:
    local = None
    if helper:
        if os.pathsep in str(store.home):
            raise StokerError(f"the store's path, {store.home}, holds a colon, which PATH cannot", "set STOKER_HOME")
        local = Queue(LocalPool(helper, store.work_folder), flags.slots or default_slots())
        if os.geteuid() == 0:
            output.note("running as root, so every step can change this whole machine", "warning")
    if flags.slots:
        hosted = {
            name: replace(one, jobs=flags.slots) for name, one in settings.pools.items() if isinstance(one, SshEntry)
        }
        settings = replace(settings, pools=settings.pools | hosted)
    gc.freeze()
    gc.enable()
    session = _Session(flags)
    try:
        runs = asyncio.run(session.drive(store, settings, PoolRegistry(store.home, settings, local), secrets, start))
    finally:
        session.finish_output()
    return Ended(runs, {run.id: store.runs.jobs(run.id) for run in runs}, session.interrupts > 0, session.tries)
