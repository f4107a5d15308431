"""The `stoker` command of a job's container, whose image may have no Python.

It is a shell script that asks the worker how to start. Only then does the worker put its own Python and Stoker's code
in the tool cache, so a job that never uses the command pays nothing for them.
"""

import shlex
import threading
from pathlib import Path

from stoker.containers.engine import SHIM_MARK
from stoker.errors import StokerError
from stoker.protocol.job_api import CONTAINER_ROOT
from stoker.transport import job_calls, pipe_calls
from stoker.worker.connection import EngineConnection
from stoker.worker.environment import JOB_COMMAND_MODULE
from stoker.worker.executors.job_files import JobFiles
from stoker.worker.job_command.calls import answer_call
from stoker.worker.workspace import JobFolders

_FOLDER = f"{CONTAINER_ROOT}/_actions/.stoker"
CALLS = f"{_FOLDER}/calls"
SCRIPT = f"{_FOLDER}/bin/stoker"
PROGRAM = "/usr/bin/stoker"
"""Where the script appears, so that PATH can stay as the image has it, and a login shell finds the command too."""
ON_PATH = f"command -v stoker > /dev/null || PATH=$PATH:{_FOLDER}/bin"
"""Shell code for a container in which PROGRAM is not on PATH, or could not be placed."""

_START = "start"
_SCRIPT_TEXT = f"""#!/bin/sh
# {SHIM_MARK}
stoker_call={CALLS}/$$
(umask 0; rm -f $stoker_call.answer; mkfifo $stoker_call.answer && printf {_START} > $stoker_call) || exit 3
echo $$ > {CALLS}/{pipe_calls.WAITING}
eval "$(cat $stoker_call.answer; rm -f $stoker_call $stoker_call.answer)"
echo "error: the job's worker did not start 'stoker'" >&2
exit 3
"""


def calls_on_host(folders: JobFolders) -> Path:
    return folders.work / Path(CALLS).relative_to(CONTAINER_ROOT)


def write_script(folders: JobFolders) -> Path:
    """Write the script, and return its path on the host."""
    script = folders.work / Path(SCRIPT).relative_to(CONTAINER_ROOT)
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(_SCRIPT_TEXT)
    script.chmod(0o755)
    return script


class ContainerCalls:
    """Answers the script with the shell code that starts Stoker, and passes the calls of that Stoker on."""

    def __init__(self, connection: EngineConnection, folders: JobFolders, files: JobFiles) -> None:
        self._connection = connection
        self._folders = folders
        self._files = files
        self._lock = threading.Lock()
        self._start_code = ""

    def _provide_stoker(self) -> str:
        from stoker.worker.job_command.portable_copy import portable_copy

        copy = portable_copy(self._folders)
        self._files.provide(copy.folder)
        python, code = map(self._files.inside, (copy.python, copy.code))
        return f'{job_calls.VARIABLE}={CALLS} exec {shlex.join([python, "-ISB", code, JOB_COMMAND_MODULE])} "$@"'

    def answer(self, request: bytes) -> bytes:
        """Return one line, without its end."""
        if request != _START.encode():
            return answer_call(self._connection, request)
        try:
            with self._lock:
                self._start_code = self._start_code or self._provide_stoker()
            return self._start_code.encode()
        except (StokerError, OSError) as error:
            message = " ".join(f"error: cannot provide 'stoker' in the job's container: {error}".split())
            return f"printf '%s\\n' {shlex.quote(message)} >&2; exit 3".encode(errors="replace")
