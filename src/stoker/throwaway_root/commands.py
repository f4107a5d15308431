"""Runs the commands that a job's `sudo` sends, as root, inside the job's sandbox."""

import errno
import grp
import os
import pwd
import signal
import socket
import subprocess
import threading
from contextlib import suppress

import msgspec
from msgspec import Struct

from stoker.processes.programs import shell_status

_NOT_STARTED = 1


class SudoCommand(Struct, frozen=True):
    """What `sudo` sends on one line, after its three standard streams. Each later byte is a signal to pass on.

    The answer is one byte, the exit status. Texts are bytes, since a file's name need not be UTF-8.
    """

    argv: list[bytes]
    env: dict[bytes, bytes]
    folder: bytes
    umask: int
    user: str
    group: str


def _find_user(name: str) -> pwd.struct_passwd:
    """A name such as `#1234` is a number, which need not be any user's."""
    if not name.startswith("#"):
        return pwd.getpwnam(name)
    with suppress(KeyError):
        return pwd.getpwuid(int(name[1:]))
    return pwd.struct_passwd((name, "", int(name[1:]), int(name[1:]), "", "/", "/bin/sh"))


def _find_group(name: str) -> int:
    return int(name[1:]) if name.startswith("#") else grp.getgrnam(name).gr_gid


def _start(command: SudoCommand, streams: list[int]) -> "subprocess.Popen[bytes]":
    """Raise KeyError for an unknown user or group."""
    try:
        return _spawn(command.argv, command, streams)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        return _spawn([b"/bin/sh", b"-c", b'"$@"', b"sh", *command.argv], command, streams)  # a script with no `#!`


def _spawn(argv: list[bytes], command: SudoCommand, streams: list[int]) -> "subprocess.Popen[bytes]":
    user = _find_user(command.user)
    identity = {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name, "SHELL": user.pw_shell}
    return subprocess.Popen(
        argv,
        env={os.fsencode(name): os.fsencode(value) for name, value in identity.items()} | command.env,
        cwd=command.folder or user.pw_dir,
        stdin=streams[0],
        stdout=streams[1],
        stderr=streams[2],
        user=user.pw_uid,
        group=_find_group(command.group) if command.group else user.pw_gid,
        extra_groups=os.getgrouplist(user.pw_name, user.pw_gid),
        umask=command.umask,
        start_new_session=True,
    )


def _describe(error: Exception, command: SudoCommand) -> str:
    if not isinstance(error, OSError):
        return f"unknown user or group {':'.join(filter(None, [command.user, command.group]))}"
    name = os.fsdecode(error.filename or command.argv[0])
    is_missing = error.errno == errno.ENOENT and error.filename == command.argv[0]
    return f"{name}: {'command not found' if is_missing else error.strerror}"


def _pass_signals_on(connection: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    """If `sudo` is killed, so is its command. So is what the command leaves in its group after being told to stop."""
    received = set()
    with suppress(OSError):
        while number := connection.recv(1):
            received.add(number[0])
            os.killpg(process.pid, number[0])
    if process.returncode is None or received & {signal.SIGINT, signal.SIGTERM}:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def _report_status(connection: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    status = shell_status(process.wait())
    with suppress(OSError):
        connection.sendall(bytes([status]))


def run_command(connection: socket.socket) -> None:
    """Serve one call of `sudo`."""
    with suppress(msgspec.DecodeError):
        streams = socket.recv_fds(connection, 1, 3, socket.MSG_CMSG_CLOEXEC)[1]
        try:
            with connection.makefile("rb", buffering=0) as lines:
                command = msgspec.json.decode(lines.readline(), type=SudoCommand)
            try:
                process = _start(command, streams)
            except (OSError, KeyError, ValueError) as error:
                os.write(streams[2], os.fsencode(f"sudo: {_describe(error, command)}\n"))
                connection.sendall(bytes([_NOT_STARTED]))
                return
        finally:
            for stream in streams:
                os.close(stream)
        threading.Thread(target=_report_status, args=(connection, process), daemon=True).start()
        _pass_signals_on(connection, process)
