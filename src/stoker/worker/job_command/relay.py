"""Carries the calls of the `stoker` command out of a fork's container, which shares no folder with the host."""

import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from stoker.transport.job_calls import MAX_REQUEST
from stoker.transport.pipe_calls import WAITING
from stoker.worker.job_command.in_container import CALLS

MAKE_FOLDER = f"mkdir -p -m 777 {CALLS} && mkfifo -m 666 {CALLS}/{WAITING}"
"""Shell code that does in the container what `pipe_calls.serve` does on the host."""

_PAUSE = 1.0
"""The seconds before the relay starts, which keeps it out of the way of the job's start. A caller waits meanwhile."""
# An answer is written in the background, since that blocks if its caller has been killed.
_RELAY = f"""
cd {CALLS} && exec 3<> {WAITING} || exit
while read -r caller <&3; do
    cat "./$caller"; echo
    IFS= read -r answer || exit
    printf %s "$answer" > "./$caller.answer" &
done
"""


class CallRelay:
    """Keeps a shell running in the container, which prints each request as a line, and reads a line as its answer."""

    def __init__(
        self, exec_prefix: Sequence[str], client_env: Mapping[str, str], answer: Callable[[bytes], bytes]
    ) -> None:
        self._command = [*exec_prefix, "sh", "-c", _RELAY]
        self._client_env = client_env
        self._answer = answer
        self._client: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        threading.Thread(target=self._keep_running, daemon=True).start()

    def _keep_running(self) -> None:
        """A step may kill the shell, as with `pkill sh`."""
        while not self._is_closed.wait(_PAUSE):
            with suppress(OSError):
                self._run_once()

    def _run_once(self) -> None:
        with self._lock:
            if self._is_closed.is_set():
                return
            client = self._client = subprocess.Popen(
                self._command,
                env=self._client_env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        assert client.stdin and client.stdout
        with client:
            try:
                while (line := client.stdout.readline(MAX_REQUEST + 1)).endswith(b"\n"):
                    client.stdin.write(self._answer(line[:-1]) + b"\n")
                    client.stdin.flush()
            finally:
                client.kill()

    def close(self) -> None:
        with self._lock:
            self._is_closed.set()
        if self._client:
            self._client.kill()
            self._client.wait()
