"""Runs queries in the query worker, and caches their results.

In a thread, statistics would hold the interpreter's lock against the loop that acknowledges webhooks.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stoker.errors import MachineError, StokerError
from stoker.server.web.queries.messages import Query, QueryFailure, QueryResult

T = TypeVar("T")
_MAX_ENTRIES = 64
_WORKER_TIMEOUT = 300

log = logging.getLogger(__name__)


def run_query(home: Path, query: Query, kind: type[T]) -> T:
    """Run a query in a new worker process, and return its result as a `kind`. The worker's errors are raised here."""
    environment = os.environ | {"STOKER_HOME": str(home), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", "stoker.server.web.queries.worker", msgspec.json.encode(query).decode()]
    try:
        worker = subprocess.run(
            command, env=environment, cwd=home, input=b"", capture_output=True, timeout=_WORKER_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise MachineError(f"there was no answer within {_WORKER_TIMEOUT} s") from None
    if worker.returncode:
        log.error("the query worker failed on %r:\n%s", query, worker.stderr.decode(errors="replace").strip())
        raise MachineError(f"the query worker ended with status {worker.returncode}", "see the service's log")
    reply = msgspec.json.decode(worker.stdout, type=QueryResult | QueryFailure)
    if isinstance(reply, QueryFailure):
        error_class = MachineError if reply.is_machine_error else StokerError
        raise error_class(reply.message, reply.hint)
    return msgspec.json.decode(reply.value, type=kind)


@dataclass
class _CacheEntry:
    """The last result of one query. Times are monotonic."""

    version: object = None
    result: Any = None
    error: MachineError | None = None
    started_at: float = -inf
    finished_at: float = -inf
    duration: float = 0
    refresh: Future[None] | None = None
    """Set while a worker computes a newer result."""


class QueryPendingError(Exception):
    """The result is still being computed. Ask again when `future` is done."""

    def __init__(self, future: Future[None]) -> None:
        self.future = future


class QueryCache:
    """Keeps the results of the most recently used queries, and refreshes them in the background. It is thread-safe."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._entries: dict[Query, _CacheEntry] = {}
        self._lock = threading.Lock()
        self._worker_lock = threading.Lock()

    def get(self, query: Query, kind: type[T], version: object, *, as_of: float | None) -> tuple[T | None, bool]:
        """Return the last result, or None if there is none yet, and whether it is current. A stale one is refreshed.

        A result is current if it has this `version`, or was started after `as_of`. With `as_of`, a stale result is
        never returned, and QueryPendingError is raised in its place.
        """
        with self._lock:
            entry = self._use_entry(query)
            age = time.monotonic() - entry.finished_at
            is_current = entry.version == version or (as_of is not None and entry.started_at >= as_of)
            is_due = as_of is not None or age > 4 * entry.duration
            if not is_current and is_due and not entry.refresh:
                if sum(other.refresh is not None for other in self._entries.values()) >= _MAX_ENTRIES:
                    raise MachineError("too many queries are waiting for their results", "try again in a minute")
                entry.refresh = Future()
                entry.refresh.set_running_or_notify_cancel()  # so that a waiter who leaves cannot cancel it
                threading.Thread(target=self._refresh, args=(entry, query, kind, version), daemon=True).start()
            if as_of is not None and not is_current and entry.refresh:
                raise QueryPendingError(entry.refresh)
            if entry.error and is_current:
                raise MachineError(entry.error.message)
            result: T | None = entry.result
            return result, is_current

    def _use_entry(self, query: Query) -> _CacheEntry:
        """Return the query's entry, marked as the most recently used, and evict the least recently used idle ones."""
        entry = self._entries[query] = self._entries.pop(query, _CacheEntry())
        idle = [key for key, other in self._entries.items() if not other.refresh]
        for key in idle[:-_MAX_ENTRIES]:
            del self._entries[key]
        return entry

    def _refresh(self, entry: _CacheEntry, query: Query, kind: Any, version: object) -> None:
        result = error = None
        with self._worker_lock:
            started_at = time.monotonic()
            try:
                result = run_query(self._home, query, kind)
            except (StokerError, OSError, msgspec.DecodeError) as problem:
                error = MachineError(str(problem))
        with self._lock:
            entry.result, entry.error, entry.version = result, error, version
            entry.started_at, entry.finished_at = started_at, time.monotonic()
            entry.duration = entry.finished_at - started_at
            refresh, entry.refresh = entry.refresh, None
        assert refresh
        refresh.set_result(None)
