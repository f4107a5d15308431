"""Starts the first process of a sandbox.

    supervisor
    └─ a child that makes the namespaces, forks, and exits
       └─ PID 1: makes the mounts, reaps orphans, and runs the payload in a thread

Nothing inside a PID namespace can kill its first process, so no `pkill` of a step reaches Stoker's worker.
"""

import os
import select
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import msgspec
from msgspec import Struct

from stoker.errors import MachineError
from stoker.processes.forking import exit_status_of, in_child, wake_on
from stoker.sandbox import linux, network, ssh_settings
from stoker.sandbox.layout import TMP, SandboxLayout
from stoker.sandbox.mounts import make_mounts
from stoker.sandbox.obstacles import NoSandboxError, explain_refusal
from stoker.sandbox.view import FILE_NAME, is_within

_START_TIMEOUT = 30.0
_OF_THIS_THREAD = 0x20000000
"""`__WNOTHREAD`. Orphans become children of the main thread, and the payload's thread waits for its own."""


class _Forked(Struct, tag=True):
    pid: int


class _Ready(Struct, tag=True):
    pass


class _Refused(Struct, tag=True):
    message: str
    hint: str = ""


class _Ended(Struct, tag=True):
    """The payload has ended. If it left processes, PID 1 stays, so that the supervisor can count and kill them."""

    status: int


_Report = _Forked | _Ready | _Refused | _Ended
_decoder: msgspec.msgpack.Decoder[_Report] = msgspec.msgpack.Decoder(_Report)


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def _make_namespaces(layout: SandboxLayout) -> None:
    """Root needs no user namespace. Any other user keeps the same ids in it."""
    user, group = os.geteuid(), os.getegid()
    kinds = linux.NEW_MOUNTS | linux.NEW_PIDS | (linux.NEW_NETWORK if layout.view.has_private_network else 0)
    linux.unshare(kinds | (linux.NEW_USERS if user else 0))
    if user:
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/uid_map", f"{user} {user} 1")
        _write("/proc/self/gid_map", f"{group} {group} 1")


def _furnish(layout: SandboxLayout) -> None:
    """Make all that the sandbox needs privileges for, and then give them up."""
    root = layout.view.root
    for path in layout.needed:  # a user namespace takes away capabilities that the user may have had
        if not os.access(path, os.X_OK if os.path.isdir(path) else os.F_OK):
            raise NoSandboxError(f"{path} cannot be reached inside it", "give this user access to it")
    make_mounts(layout)
    os.chdir(root)
    if is_within(temporary := os.environ.get("TMPDIR", ""), TMP):
        os.makedirs(temporary, exist_ok=True)
    if layout.view.has_private_network:
        network.set_up_inside(root)
    if os.geteuid():
        ssh_settings.cover_with_copies(ssh_settings.included_files(), root)
        linux.drop_capabilities()
    with open(f"{root}/{FILE_NAME}", "wb") as file:
        file.write(msgspec.json.encode(layout.view))


def _enter(layout: SandboxLayout, reports: socket.socket) -> bool:
    """Fork into a new sandbox, and report how that went. Return True only in its first process, once it is ready."""
    report: _Report = _Ready()
    try:
        _make_namespaces(layout)
        if pid := os.fork():
            report = _Forked(pid)
        else:
            _furnish(layout)
    except OSError as error:
        report = _Refused(linux.describe(error))
    except NoSandboxError as error:
        report = _Refused(error.message, error.hint)
    reports.send(msgspec.msgpack.encode(report))
    return isinstance(report, _Ready)


def _has_other_processes() -> bool:
    return any(name.isdecimal() and name != "1" for name in os.listdir("/proc"))


def _run_payload(payload: Callable[[], int], reports: socket.socket) -> None:
    status = exit_status_of(payload)
    with suppress(OSError):
        if _has_other_processes():
            reports.send(msgspec.msgpack.encode(_Ended(status)))
            reports.recv(1)  # until the supervisor kills this process, or dies itself
    os._exit(status)


def _be_first_process(name: str, payload: Callable[[], int], reports: socket.socket) -> NoReturn:
    linux.replace_command_line(name)  # so that `pgrep -f python` finds only what the job has started
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)  # PID 1 gets no signal that it does not handle
    wake_up = wake_on(signal.SIGCHLD)
    threading.Thread(target=_run_payload, args=(payload, reports), daemon=True).start()
    while True:
        select.select([wake_up], [], [])
        os.read(wake_up, 4096)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG | _OF_THIS_THREAD)[0]:
                pass


class FirstProcess:
    """The supervisor's handle on PID 1 of a sandbox. The supervisor must adopt orphans."""

    def __init__(
        self, layout: SandboxLayout, name: str, prepare: Callable[[], None], payload: Callable[[], int]
    ) -> None:
        """Call `prepare` in a child on the host, and then `payload` in the sandbox, which returns an exit status.

        Raise NoSandboxError if the sandbox cannot be made. `payload` is then never called.
        """
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

        def start() -> None:
            self._reports.close()
            prepare()
            if _enter(layout, theirs) and theirs.recv(1):
                _be_first_process(name, payload, theirs)

        self._parent = os.fork()
        if self._parent == 0:
            in_child(name, start)
        theirs.close()
        self._await_start()

    def _await_start(self) -> None:
        self._reports.settimeout(_START_TIMEOUT)
        received: dict[type[_Report], _Report] = {}
        try:
            while not {_Forked, _Ready} <= received.keys() and (data := self._reports.recv(65536)):
                report = _decoder.decode(data)
                received[type(report)] = report
                if isinstance(report, _Forked):
                    self.pid = report.pid
        except TimeoutError:
            message = f"the job's sandbox was not ready after {_START_TIMEOUT:g} s"
            raise MachineError(message, "look for a file system that hangs") from None
        self._reports.settimeout(None)
        if _Ready not in received:
            self._reports.close()
            os.waitpid(self._parent, 0)
            if _Forked in received:
                os.waitpid(self.pid, 0)
            refusal = received.get(_Refused)
            if isinstance(refusal, _Refused):
                raise (
                    NoSandboxError(refusal.message, refusal.hint) if refusal.hint else explain_refusal(refusal.message)
                )
            raise MachineError("the job's sandbox ended while it was being made")

    def run_payload(self) -> None:
        """Let the payload start."""
        self._reports.send(b"!")

    def wait(self) -> None:
        """Reap the sandbox's processes, for a caller that does not reap all of its children."""
        for pid in (self._parent, self.pid):
            os.waitpid(pid, 0)

    def fileno(self) -> int:
        """Call `read_status` when this is readable."""
        return self._reports.fileno()

    def read_status(self) -> int | None:
        """Return the payload's exit status, or None if PID 1 is exiting, and so has that status itself."""
        with suppress(ConnectionError):
            if data := self._reports.recv(65536):
                report = _decoder.decode(data)
                assert isinstance(report, _Ended)
                return report.status
        return None
