"""Runs all the items: starts each try, takes its outcome, and sees that every item gets a result."""

import math
import os
import shlex
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from stoker.items.parallel.faults import faults_seen_by_supervisor, take_baselines, take_charge_of_faults
from stoker.items.parallel.held_gpus import HeldGpu
from stoker.items.parallel.keeper import KILLED, Keeper, Launch, TryOutcome, readable
from stoker.items.parallel.out_of_memory import last_lines
from stoker.items.parallel.reports import ItemReports
from stoker.items.parallel.results import ItemResult, Summary
from stoker.items.parallel.schedule import Item, Schedule, Trouble, longest_first
from stoker.items.times import read_times, record_times
from stoker.processes import reaping
from stoker.processes.forking import wake_on
from stoker.supervisor import rendezvous_port
from stoker.wording import one_line

_NO_GPU = HeldGpu("", {})
_TICK = 0.2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_GRACE = 5.0
"""How long interrupted items have to end. A cancelled step gets longer, so their output can still be shown."""
_SAME_INTERRUPTION = 0.5
"""A second signal kills the items at once, unless it comes this soon, as when it was sent to a whole process group."""
_RECORD_INTERVAL = 10.0
_SEARCHED_BYTES = 512 << 10
_MAX_REASON = 200


class Display(Protocol):
    @property
    def streams(self) -> int:
        """1 if an item's standard output and standard error are shown together, and otherwise 2."""

    def show_item(self, result: ItemResult, outputs: Sequence[Path]) -> None: ...

    def show_progress(self, running: Sequence[str]) -> None: ...

    def note(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...


class _Try(NamedTuple):
    item: Item
    gpu: int
    keeper: Keeper
    port: rendezvous_port.RendezvousPort


def _describe_failure(outputs: Sequence[Path], status: int | None) -> str:
    """Name the tests that failed, or else quote the line that matters."""
    from stoker.verdicts.logs.matcher import find_failure

    found = find_failure([line for path in outputs if path.exists() for line in last_lines(path, _SEARCHED_BYTES)])
    detail = one_line(", ".join(found.tests) or found.line) if found else ""
    if len(detail) > _MAX_REASON:
        detail = f"{detail[:_MAX_REASON]}..."
    return f"exit status {status}: {detail}" if detail else f"exit status {status}"


class _Runner:
    def __init__(
        self,
        template: Sequence[str],
        items: Sequence[Item],
        gpus: Sequence[HeldGpu],
        per_gpu: int,
        times: Mapping[str, float],
        display: Display,
        scratch: Path,
    ) -> None:
        self._template = template
        self._gpus = gpus or [_NO_GPU]
        self._display = display
        self._scratch = scratch
        self._baselines = take_baselines([gpu.device for gpu in gpus if gpu.device])
        self._schedule = Schedule(longest_first(items, times), len(self._gpus), per_gpu)
        self._reports = ItemReports(template, os.environ, scratch, display.warn)
        self._results = {item: ItemResult(item.text) for item in items}
        self._running: dict[int, _Try] = {}
        """By the descriptor of each one's keeper."""
        self._faults: dict[int, str] = {}
        self._known_times = times
        self._new_times: dict[str, float] = {}
        self._interrupted_at = math.inf

    @property
    def _is_interrupted(self) -> bool:
        return self._interrupted_at < math.inf

    def _outputs(self, item: Item) -> tuple[Path, ...]:
        return tuple(self._scratch / f"{item.number}.{stream}" for stream in ("out", "err")[: self._display.streams])

    def _start(self, item: Item, gpu: int) -> None:
        held, port = self._gpus[gpu], rendezvous_port.RendezvousPort(os.urandom(4).hex())
        env = dict(os.environ) | held.variables | self._reports.variables(item.number)
        if len(set(map(env.get, rendezvous_port.VARIABLES))) == 1:  # they differ if the user has chosen a port
            env |= port.variables
        self._reports.discard(item.number)
        command = self._reports.command(item.text, item.number)
        keeper = Keeper(Launch(command, env, self._outputs(item), self._baselines.get(held.id), self._scratch))
        self._running[keeper.fileno()] = _Try(item, gpu, keeper, port)

    def _signal_all(self, number: int) -> None:
        for running in self._running.values():
            running.keeper.signal(number)

    def _interrupt(self, number: int) -> None:
        if not self._is_interrupted:
            self._interrupted_at = time.monotonic()
            self._signal_all(number)
        elif time.monotonic() > self._interrupted_at + _SAME_INTERRUPTION:
            self._signal_all(signal.SIGKILL)

    def _withdraw(self, gpu: int, fault: str) -> None:
        """Take a GPU out of service, and stop the items on it, which might otherwise hang."""
        self._faults[gpu] = fault
        self._schedule.withdraw(gpu)
        self._display.warn(f"{self._gpus[gpu].id} gets no further item: {fault}")
        for running in self._running.values():
            if running.gpu == gpu:
                running.keeper.signal(signal.SIGKILL)

    def _heed_supervisor(self) -> None:
        faults = {} if self._is_interrupted or self._gpus == [_NO_GPU] else faults_seen_by_supervisor()
        for gpu, held in enumerate(self._gpus):
            if held.id in faults and gpu not in self._faults:
                self._withdraw(gpu, faults[held.id])

    def _outcome_of(self, ended: _Try) -> TryOutcome:
        ended.port.close()
        if outcome := ended.keeper.outcome():
            return outcome
        reaping.end_descendants(spare=[running.keeper.pid for running in self._running.values()])
        return TryOutcome(KILLED, time.monotonic() - ended.keeper.started)

    def _result_of(self, ended: _Try, outcome: TryOutcome, trouble: Trouble) -> ItemResult:
        item, gpu = ended.item, self._gpus[ended.gpu].id
        tries = self._results[item].tries + 1
        result = ItemResult(item.text, outcome.status, (gpu,) if gpu else (), round(outcome.seconds, 3), tries=tries)
        if self._is_interrupted and outcome.status:
            return replace(result, conclusion="cancelled", reason="it was interrupted")
        if trouble == "fault":
            return replace(result, machine_fault=True, reason=f"{gpu} had a fault: {self._faults[ended.gpu]}")
        if outcome.status:
            return replace(result, reason=_describe_failure(self._outputs(item), outcome.status))
        return replace(result, conclusion="success")

    def _end(self, ended: _Try) -> bool:
        """Take the outcome of a try. Return True if it was the item's last."""
        item, outcome = ended.item, self._outcome_of(ended)
        if outcome.fault and self._gpus[ended.gpu].id and ended.gpu not in self._faults:
            self._withdraw(ended.gpu, outcome.fault)
        if outcome.status is None:
            return not self._schedule.end(item, ended.gpu, "not started")
        trouble: Trouble = ""
        if outcome.status and not self._is_interrupted:
            if ended.gpu in self._faults:
                trouble = "fault"
            elif outcome.lacked_memory:
                trouble = "out of memory"
        self._reports.collect(item.number)
        self._results[item] = self._result_of(ended, outcome, trouble)
        if self._schedule.end(item, ended.gpu, trouble):
            if trouble == "fault":
                self._display.note(f"{item.text} was on that GPU, and waits for another")
            else:
                self._display.note(f"{item.text} ran out of memory while sharing, and will be repeated alone")
            return False
        # A failure may have come early, so its time is only better than none.
        is_informative = not outcome.status or (not trouble and item.text not in self._known_times)
        if is_informative and not self._is_interrupted:
            self._new_times[item.text] = outcome.seconds
        return True

    def _show(self, item: Item) -> None:
        outputs = self._outputs(item)
        self._display.show_item(self._results[item], outputs if self._results[item].tries else ())
        for path in outputs:
            path.unlink(missing_ok=True)

    def _record_times(self) -> None:
        if self._new_times:
            record_times(self._new_times, shlex.join(self._template))
            self._new_times = {}

    def _run_all(self, signals: int) -> None:
        finished: list[Item] = []
        record_at = time.monotonic() + _RECORD_INTERVAL
        self._heed_supervisor()
        while True:
            if not self._is_interrupted:
                for item, gpu in self._schedule.starts():
                    self._start(item, gpu)
            elif time.monotonic() > self._interrupted_at + _GRACE:
                self._signal_all(signal.SIGKILL)
            for item in finished:  # only now, so that a GPU does not wait while output is copied
                self._show(item)
            if not self._running:
                return
            if time.monotonic() > record_at:
                self._record_times()
                record_at = time.monotonic() + _RECORD_INTERVAL
            self._display.show_progress([running.item.text for running in self._running.values()])
            ready = readable([signals, *self._running], _TICK)
            if signals in ready:
                self._interrupt(os.read(signals, 1)[0])
            self._heed_supervisor()
            finished = []
            for descriptor in sorted(ready - {signals}):
                if self._end(ended := self._running.pop(descriptor)):
                    finished.append(ended.item)
            reaping.collect()

    def _give_up(self, item: Item) -> None:
        """Settle an item that still waits. If it has had a try, that one's output and reports stand."""
        result = self._results[item]
        if self._is_interrupted:
            reason = f"it was interrupted before {'its repeat' if result.tries else 'it started'}"
            self._results[item] = replace(result, conclusion="cancelled", machine_fault=False, reason=reason)
        else:
            reason = f"no GPU was left to {'repeat' if result.tries else 'run'} it"
            self._results[item] = replace(result, machine_fault=True, reason=reason)
        if result.tries:
            self._show(item)

    def run(self) -> Summary:
        take_charge_of_faults(self._baselines)
        signals = wake_on(*(number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN))
        reaping.adopt_orphans()
        try:
            self._run_all(signals)
        finally:
            if self._running:  # after an error
                reaping.end_descendants()
            reports = self._reports.merge()
        for item in self._schedule.waiting:
            self._give_up(item)
        take_charge_of_faults(self._gpus[gpu].id for gpu in self._faults)
        self._record_times()
        found_no_tests = len(self._reports.without_tests) == len(self._results)
        return Summary(list(self._results.values()), reports, self._is_interrupted, found_no_tests)


def run_items(
    template: Sequence[str],
    texts: Sequence[str],
    gpus: Sequence[HeldGpu],
    per_gpu: int,
    times_file: Path | None,
    display: Display,
) -> Summary:
    """Run the command for each item. With no GPU, `per_gpu` items run at a time."""
    times = read_times(texts, times_file, shlex.join(template))
    items = [Item(text, number) for number, text in enumerate(texts, 1)]
    with tempfile.TemporaryDirectory(prefix="stoker-parallel-", ignore_cleanup_errors=True) as scratch:
        return _Runner(template, items, gpus, per_gpu, times, display, Path(scratch)).run()
