"""The scripts that GitHub's runner calls before a job's first step and after its last, and the worker's end of them.

A job-started hook that fails or dies does not keep `if: always()` steps from running. So the first thing that it does
is to stop its caller, the runner's process for the job. Only the worker continues that process, once it has admitted
the job. The runner gives a hook none of the workflow's variables, and not its default shell.
"""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from stoker.errors import MachineError
from stoker.processes.reaping import read_proc_file

VARIABLES = {"started": "ACTIONS_RUNNER_HOOK_JOB_STARTED", "completed": "ACTIONS_RUNNER_HOOK_JOB_COMPLETED"}
_STOP_CALLER = 'kill -s STOP "$PPID"\n'
_CALL_WORKER = """folder=${{0%/*}}
echo "{stage} $$ $PPID" >"$folder/calls"
read -r answer <"$folder/{stage}.done" || exit 1
while IFS= read -r line; do printf '%s\\n' "$line"; done <"$folder/{stage}.txt"
"""
_CALL = re.compile(rb"^(started|completed) (\d+) (\d+)$", re.M)


class HookCall(Struct, frozen=True):
    """A hook that waits for its answer."""

    stage: str
    caller: int
    variables: dict[str, str]


def _variables_of(pid: int) -> dict[str, str]:
    entries = read_proc_file(pid, "environ").decode(errors="replace").split("\0")
    return dict(entry.partition("=")[::2] for entry in entries)


class Hooks:
    """Call `take_calls` whenever this is readable."""

    def __init__(self, folder: Path) -> None:
        if re.search(r"[\s\"\\]", str(folder)):  # the runner does not quote the path of a hook
            message = f"GitHub's runner cannot start a hook in {folder}, since the path has a space or a quote"
            raise MachineError(message, "set STOKER_HOME to a folder with a plain name")
        folder.mkdir()
        self._folder = folder
        self._calls = self._open_pipe("calls")
        self._answers = {stage: self._open_pipe(f"{stage}.done") for stage in VARIABLES}
        self._called: set[str] = set()
        self.variables = {name: f"{folder}/{stage}.sh" for stage, name in VARIABLES.items()}
        for stage, name in VARIABLES.items():
            script = Path(self.variables[name])
            first = _STOP_CALLER if stage == "started" else ""
            script.write_text(f"#!/bin/sh\n{first}{_CALL_WORKER.format(stage=stage)}")
            script.chmod(0o755)

    def _open_pipe(self, name: str) -> int:
        os.mkfifo(self._folder / name, 0o600)
        return os.open(self._folder / name, os.O_RDWR | os.O_NONBLOCK)

    def fileno(self) -> int:
        return self._calls

    def take_calls(self) -> list[HookCall]:
        """Return the hooks that have been called. Only the first call of each counts."""
        calls = []
        with suppress(BlockingIOError):
            for name, pid, caller in _CALL.findall(os.read(self._calls, 4096)):
                call = HookCall(name.decode(), int(caller), _variables_of(int(pid)))
                if call.stage in self._called:
                    self.answer(call, "")
                else:
                    self._called.add(call.stage)
                    calls.append(call)
        return calls

    def answer(self, call: HookCall, output: str) -> None:
        """Let the hook print its output and end, and let the job go on."""
        (self._folder / f"{call.stage}.txt").write_text(output, "utf-8", "replace")
        with suppress(ProcessLookupError):
            os.kill(call.caller, signal.SIGCONT)
        os.write(self._answers[call.stage], b"\n")
