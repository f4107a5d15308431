"""What a hook can learn from the process of GitHub's runner that calls it, `Runner.Worker`.

The runner gives a hook neither the job's `env` nor a signal when the job is cancelled. It writes both to its log.
"""

import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from stoker.expressions import syntax
from stoker.expressions.evaluator import ExpressionScope, evaluate
from stoker.expressions.values import ExpressionError, Value, to_text
from stoker.processes.reaping import read_proc_file

_LOG_NAME = "_diag/Worker_*.log"
_CANCELLED = re.compile(rb"^\[[^\]\n]* Worker\] Cancellation/Shutdown message received", re.M)
_JOB_MESSAGE = re.compile(rb"^\[[^\]\n]* Worker\] Job message:(.*?^\})", re.M | re.S)
_ARRAY = 1
"""The runner's number for the type of a list in a context."""


def _context_value(data: Value) -> Value:
    """Convert a part of a context from the runner's notation to plain JSON."""
    if not isinstance(data, dict):
        return data
    if data["t"] == _ARRAY:
        return list(map(_context_value, data.get("a", ())))
    return {pair["k"]: _context_value(pair["v"]) for pair in data.get("d", ())}


def _token_value(token: Value, scope: ExpressionScope) -> Value:
    """Evaluate a part of the workflow, given in the runner's notation. A faulty expression gives None."""
    if not isinstance(token, dict):
        return token
    if "expr" in token:
        with suppress(ExpressionError):
            return evaluate(syntax.parse(token["expr"]), scope)
    if "map" in token:
        return {to_text(_token_value(pair["key"], scope)): _token_value(pair["value"], scope) for pair in token["map"]}
    return next((token[kind] for kind in ("lit", "num", "bool") if kind in token), None)


class RunnerWorker:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._start_time = self._status_field(22)

    def _status_field(self, number: int) -> bytes:
        """Return a field of /proc/PID/stat by its number in proc(5), or nothing if the process has ended."""
        state, *others = read_proc_file(self._pid, "stat").rpartition(b") ")[2].split() or [b"Z"]
        return b"" if state == b"Z" else others[number - 4]

    @property
    def is_gone(self) -> bool:
        return self._status_field(22) != self._start_time

    def service_variable(self, name: str) -> str:
        """Return a variable that the runner was started with, even if its `.env` file has replaced it since."""
        listener = self._status_field(4).decode()
        entries = map(os.fsdecode, read_proc_file(listener, "environ").split(b"\0"))
        return dict(entry.partition("=")[::2] for entry in entries).get(name, "")

    @cached_property
    def _log(self) -> Path:
        for descriptor in Path(f"/proc/{self._pid}/fd").glob("*"):
            with suppress(OSError):
                if (path := descriptor.readlink()).match(_LOG_NAME):
                    return path
        return Path(os.devnull)

    def _read_log(self) -> bytes:
        with suppress(OSError):
            return self._log.read_bytes()
        return b""

    def was_cancelled(self) -> bool:
        return bool(_CANCELLED.search(self._read_log()))

    def job_variables(self, names: Collection[str]) -> dict[str, str]:
        """Return those of these variables that the `env` of the workflow or of the job sets."""
        found = _JOB_MESSAGE.search(self._read_log())
        try:
            message = json.loads(found[1] if found else b"{}")
        except ValueError:  # the runner has masked a secret that is part of the notation, such as a brace
            return {}
        scope = ExpressionScope({name: _context_value(data) for name, data in message.get("contextData", {}).items()})
        levels = (_token_value(level, scope) for level in message.get("environmentVariables", ()))
        env = {name: value for level in levels if isinstance(level, dict) for name, value in level.items()}
        return {name: to_text(env[name]) for name in names if name in env}
