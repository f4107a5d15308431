"""A shell on another machine, behind a program such as `ssh`. Stoker is installed through it if necessary."""

import asyncio
import socket
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stoker.errors import MachineError
from stoker.remote_install import bundle

_STARTS = b"stoker-starts\n"
_SILENCE_TIMEOUT = 90
_CHUNK_SIZE = 64 * 1024


class UnreachableError(MachineError):
    """The other machine could not be reached, or the connection was lost. Another try may succeed."""


class RemoteShell(ABC):
    """One process that runs `sh` elsewhere. It has its own session, so it survives Ctrl-C to pass the cancel on."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def __init__(self, command: Sequence[str], install_hint: str) -> None:
        self._command = command
        self._install_hint = install_hint

    @abstractmethod
    def _start_script(self, program: str) -> str:
        """Return a shell script that runs Python code as `bundle.python_command` does."""

    @abstractmethod
    def explain_failure(self, status: int, errors: str) -> MachineError:
        """Turn the program's exit status and standard error into an error, which does not name the machine."""

    async def open(self, script: str) -> None:
        """Start the program, with `script` as the shell's input. Unless this raises, the caller must call `close`."""
        ours, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - until `close`
        with theirs:
            try:
                self._process = subprocess.Popen(
                    self._command,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=self._errors,
                    start_new_session=True,
                )
            except OSError as error:
                ours.close()
                self._errors.close()
                raise MachineError(f"cannot run {self._command[0]}: {error.strerror}", self._install_hint) from None
        self.reader, self.writer = await asyncio.open_connection(sock=ours)
        self.writer.write(script.encode())

    async def start_module(self, home: Path, command: Sequence[str]) -> None:
        """Start a module of Stoker's with its arguments. On failure, close the shell and raise MachineError."""
        await self.open(self._start_script(f"install_and_start(*{[bundle.version(), *command]!a})"))
        try:
            with suppress(OSError, ValueError):  # a timeout, or a line that is too long
                while line := await self._read_line():
                    if line == _STARTS:
                        return
                    await self._answer(line.decode(errors="replace").split(), home)
            status, errors = await self.close(5)
        except BaseException:
            await self.close(0)
            raise
        raise self.explain_failure(status, errors)

    async def _read_line(self) -> bytes:
        async with asyncio.timeout(_SILENCE_TIMEOUT):
            return await self.reader.readline()

    async def _answer(self, words: list[str], home: Path) -> None:
        """Answer a line that was printed before the module started."""
        if words[:1] == ["stoker-needs"]:
            archive = await asyncio.to_thread(bundle.archive, " ".join(words[1:]), home)
            await self._send(b"%d\n" % len(archive) + archive)

    async def _send(self, data: bytes) -> None:
        for offset in range(0, len(data), _CHUNK_SIZE):
            self.writer.write(data[offset : offset + _CHUNK_SIZE])
            async with asyncio.timeout(_SILENCE_TIMEOUT):
                await self.writer.drain()

    async def close(self, grace: float) -> tuple[int, str]:
        """End the program, by force after `grace` seconds. Return its exit status and the end of its standard error."""
        if self._errors.closed:
            return self._process.returncode, ""
        try:
            with suppress(OSError):
                async with asyncio.timeout(grace):
                    self.writer.write_eof()
                    while self._process.poll() is None:
                        await asyncio.sleep(0.01)
        finally:
            self._process.kill()
            self._process.wait()
            self.writer.transport.abort()
            with self._errors as file:
                file.seek(max(0, file.seek(0, 2) - 4096))
                errors = file.read().decode(errors="replace")
        return self._process.returncode, errors
