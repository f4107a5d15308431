"""Starts the first process of a sandbox. It makes the mounts, reaps orphans, and runs the payload in a thread.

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
_READY = _START = b"!"


class _Refusal(Struct):
    """What the first process sends in place of _READY."""

    message: str
    hint: str = ""


def _write(path: str, data: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)


def _keep_ids(user: int, group: int) -> None:
    """Give the user the same ids in the new user namespace. As its root, `tar` and `pip` would behave differently."""
    _write("/proc/self/setgroups", b"deny")
    _write("/proc/self/uid_map", b"%d %d 1" % (user, user))
    _write("/proc/self/gid_map", b"%d %d 1" % (group, group))


def _furnish(layout: SandboxLayout) -> None:
    """Make all that the sandbox needs privileges for, and then give them up."""
    root = layout.view.root
    try:
        make_mounts(layout)
    except PermissionError as error:
        if error.filename in layout.needed:  # a user namespace takes away capabilities that the user may have had
            raise NoSandboxError(f"{error.filename} cannot be reached inside it", "give this user access") from None
        raise
    os.chdir(root)
    if is_within(temporary := os.environ.get("TMPDIR", ""), TMP):
        os.makedirs(temporary, exist_ok=True)
    if layout.view.has_private_network:
        network.set_up_inside(root)
    if os.geteuid():
        ssh_settings.cover_with_copies(ssh_settings.included_files(), root)
        linux.drop_capabilities()
    _write(f"{root}/{FILE_NAME}", msgspec.json.encode(layout.view))


def _has_other_processes() -> bool:
    return sum(map(str.isdecimal, os.listdir("/proc"))) > 1


def _run_payload(payload: Callable[[], int], reports: socket.socket) -> None:
    """Run it once told to. If it leaves processes, stay, so that the supervisor can count and kill them."""
    if not reports.recv(1):
        os._exit(0)
    status = exit_status_of(payload)
    with suppress(OSError):
        has_left_some = _has_other_processes()
        reports.send(bytes([status, has_left_some]))
        if has_left_some:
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
    """The supervisor's handle on PID 1 of a sandbox, which is its child."""

    def __init__(
        self, layout: SandboxLayout, name: str, prepare: Callable[[], None], payload: Callable[[], int]
    ) -> None:
        """The child calls `prepare` while it still sees the host's files. `payload` returns an exit status.

        Raise NoSandboxError if the sandbox cannot be made.
        """
        self.is_exiting_alone = False
        """PID 1 has said that it is exiting, and that no other process is in the sandbox."""
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        user, group = os.geteuid(), os.getegid()
        kinds = linux.NEW_MOUNTS | linux.NEW_PIDS
        kinds |= (linux.NEW_USERS if user else 0) | (linux.NEW_NETWORK if layout.view.has_private_network else 0)

        def start() -> None:
            self._reports.close()
            try:
                if user:
                    _keep_ids(user, group)
                prepare()
                _furnish(layout)
            except OSError as error:
                theirs.send(msgspec.msgpack.encode(_Refusal(linux.describe(error))))
            except NoSandboxError as error:
                theirs.send(msgspec.msgpack.encode(_Refusal(error.message, error.hint)))
            else:
                theirs.send(_READY)
                _be_first_process(name, payload, theirs)

        with theirs:
            try:
                self.pid = linux.fork_into(kinds)
            except OSError as error:
                self.close()
                raise explain_refusal(linux.describe(error)) from None
            if self.pid == 0:
                in_child(name, start)
        self._await_start()

    def _await_start(self) -> None:
        if not select.select([self._reports], [], [], _START_TIMEOUT)[0]:
            message = f"the job's sandbox was not ready after {_START_TIMEOUT:g} s"
            raise MachineError(message, "look for a file system that hangs")
        if (report := self._reports.recv(65536)) == _READY:
            return
        self.close()
        os.waitpid(self.pid, 0)
        if not report:
            raise MachineError("the job's sandbox ended while it was being made")
        refusal = msgspec.msgpack.decode(report, type=_Refusal)
        raise NoSandboxError(refusal.message, refusal.hint) if refusal.hint else explain_refusal(refusal.message)

    def run_payload(self) -> None:
        """Let the payload start."""
        self._reports.send(_START)

    def fileno(self) -> int:
        """Call `read_status` when this is readable."""
        return self._reports.fileno()

    def read_status(self) -> int | None:
        """Return the payload's exit status, or None if PID 1 was killed."""
        with suppress(ConnectionError):
            if report := self._reports.recv(2):
                self.is_exiting_alone = not report[1]
                return report[0]
        return None

    def close(self) -> None:
        """If PID 1 is still waiting for its payload's start or for its own end, it exits."""
        self._reports.close()
        if self.is_exiting_alone:
            with suppress(ChildProcessError):
                os.waitpid(self.pid, 0)
