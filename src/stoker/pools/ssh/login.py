"""Runs `ssh`, for a shell script or for one of Stoker's modules. Stoker is installed on the host if necessary."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from stoker.config.pools import SshPoolConfig
from stoker.config.settings import Settings
from stoker.errors import MachineError
from stoker.pools.base.remote_shell import RemoteShell, UnreachableError
from stoker.remote_install import bundle
from stoker.wording import one_line

# A job gets none of the user's keys, ports or display, and nothing may wait for an answer at a terminal.
_FIXED_OPTIONS = (
    "BatchMode=yes ClearAllForwardings=yes ControlMaster=no ForwardAgent=no ForwardX11=no RemoteCommand=none"
)
_DEFAULT_OPTIONS = "ConnectTimeout=15 ServerAliveInterval=10 ServerAliveCountMax=3"
_CHUNK_SIZE = 64 * 1024
_SSH_FAILED = 255
_REFUSALS = {
    "REMOTE HOST IDENTIFICATION HAS CHANGED": (
        "its host key is not the known one",
        "if the machine was reinstalled, 'ssh {}' says how to replace the key",
    ),
    "Host key verification failed": ("its host key is not known", "run 'ssh {}' once, and check the fingerprint"),
    "Permission denied (": ("it refused the login", "'ssh {}' must work without a prompt: use a key, or ssh-agent"),
}


class LoginRefusedError(UnreachableError):
    """The host's key or the user's key was rejected, which waiting seldom fixes."""


class SshAddress(Struct, frozen=True):
    destination: str
    """Anything that `ssh` takes, or HOST:PORT."""
    options: tuple[str, ...] = ()
    """Arguments for `ssh`."""
    python: str = ""
    folder: str = ""
    """STOKER_HOME on the host."""
    prelude: str = ""
    """Shell commands that run before Stoker starts."""

    @classmethod
    def for_host(cls, host: str, entry: SshPoolConfig) -> "SshAddress":
        return cls(host, entry.options, entry.python, entry.folder)

    @property
    def target(self) -> str:
        has_port = re.fullmatch(r"([^:/]+|(.*@)?\[.+\]):\d+", self.destination)
        return f"ssh://{self.destination}" if has_port else self.destination

    def command(self, *more: str) -> list[str]:
        """Return the command that runs `sh` on the host, which any login shell can do.

        The order matters: if an option is given twice, `ssh` uses the first.
        """
        fixed = [f"-o{option}" for option in _FIXED_OPTIONS.split()]
        defaults = [f"-o{option}" for option in _DEFAULT_OPTIONS.split()]
        return ["ssh", "-T", *fixed, *more, *self.options, *defaults, "--", self.target, "sh"]


def ssh_addresses(settings: Settings) -> dict[str, SshAddress]:
    """Return the hosts of all SSH pools, by the names that they have in history."""
    pools = (entry for entry in settings.pools.values() if isinstance(entry, SshPoolConfig))
    return {host: SshAddress.for_host(host, entry) for entry in pools for host in entry.hosts}


class SshLogin(RemoteShell):
    """One `ssh` process."""

    def __init__(self, address: SshAddress, *options: str) -> None:
        super().__init__(address.command(*options), "install OpenSSH's client")
        self._address = address

    def _start_script(self, program: str) -> str:
        address = self._address
        folder = f"export STOKER_HOME={bundle.shell_path(address.folder)}; " if address.folder else ""
        return address.prelude + folder + bundle.python_command(program, address.python)

    def explain_failure(self, status: int, errors: str) -> MachineError:
        last_line = one_line(errors.strip().rpartition("\n")[2])[:300].removeprefix("ssh: ")
        if status < 0:
            return UnreachableError("it does not answer")
        if status != _SSH_FAILED:
            hint = "install one, or name it with 'python' in the pool's table" if status == bundle.NO_PYTHON else ""
            return MachineError(last_line or f"its shell ended with status {status}", hint)
        for words, (message, hint) in _REFUSALS.items():
            if words in errors:
                return LoginRefusedError(message, hint.format(self._address.target))
        return UnreachableError(last_line or "the connection was closed")


async def run_module(
    address: SshAddress, home: Path, command: Sequence[str], on_output: Callable[[bytes], None]
) -> tuple[int, str]:
    """Run a module of Stoker's on a host. Return its exit status and the end of its standard error.

    Raise MachineError if it could not be run to its end.
    """
    login = SshLogin(address)
    await login.start_module(home, command)
    try:
        while data := await login.reader.read(_CHUNK_SIZE):
            on_output(data)
    finally:
        status, errors = await login.close(5 if login.reader.at_eof() else 0)
    if status < 0 or status == _SSH_FAILED:
        raise login.explain_failure(status, errors)
    return status, errors


async def run_script(address: SshAddress, script: str, timeout: float = 60) -> str:
    """Run a POSIX shell script, which no command line shows, and return its output. Raise MachineError if it fails."""
    login, output = SshLogin(address), b""
    await login.open(f"{{\n{script}\n}} </dev/null\nexit\n")
    try:
        with suppress(OSError):
            async with asyncio.timeout(timeout):
                output = await login.reader.read()
    finally:
        status, errors = await login.close(5 if login.reader.at_eof() else 0)
    if status:
        raise login.explain_failure(status, errors)
    return output.decode(errors="replace")
