"""Gets this machine's status from a process of its own, since an engine never calls a GPU driver itself."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Mapping

import msgspec

from stoker.errors import MachineError
from stoker.protocol.machine_status import MachineStatus

_TIMEOUT = 90
_MAX_STATUS_BYTES = 16 * 1024 * 1024


class StatusReader:
    """The process is started at the first question, and ends with the engine. It takes one question at a time."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None

    async def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_connection(sock=ours, limit=_MAX_STATUS_BYTES)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", "stoker.agent.status"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env=self._environment,
                start_new_session=True,
            )

    async def read(self) -> MachineStatus:
        try:
            if not self._process:
                await self._start()
            self._writer.write(b"\n")
            async with asyncio.timeout(_TIMEOUT):
                return msgspec.json.decode(await self._reader.readline(), type=MachineStatus)
        except (OSError, msgspec.DecodeError):
            self.close()
            raise MachineError("it did not say which GPUs it has", "run 'stoker doctor'") from None

    def close(self) -> None:
        if self._process:
            self._writer.close()
            self._process.kill()
            self._process.wait()
            self._process = None
