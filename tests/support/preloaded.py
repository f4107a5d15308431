"""Starts `stoker` commands by forking an interpreter that has already imported them.

Importing is most of what a short command costs, and the tests run thousands. The fork runs the real entry point, in a
session of its own, with the test's arguments, folder and variables. Only /proc/PID/cmdline and /proc/PID/environ still
show those of the interpreter, which is this file run as a program.
"""

import copy
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress

_STOKER = [sys.executable, "-m", "stoker"]
_STARTS_JOBS = ("run", "rerun", "sweep", "bisect")
_ENGINE_PACKAGES = ("stoker.engine", "stoker.fleet", "stoker.pools", "stoker.store", "stoker.verdicts")
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "OMP_", "OPENBLAS_", "OPENSSL_", "STOKER_LOG")
"""Prefixes of the variables that Python, its libraries or Stoker read on import, and that a fork would ignore."""
_OWN_NAMESPACES = "/proc/thread-self/ns"
_MAX_REQUEST = 200_000
_COPIES = 2
"""Interpreters of each kind. They take turns, so that a command hashes strings differently from the one before it."""


def _start_variables(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


class Fork:
    """A forked command, with the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, args, reports):
        self.args, self.returncode, self._reports = args, None, reports
        self.pid = self._read_number()

    def _read_number(self):
        number = self._reports.recv(32)
        assert number, "the preloaded interpreter has failed"
        return int(number)

    def _has_ended(self, timeout):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._reports, select.POLLIN)
            if waiting.poll(timeout and 1000 * timeout):
                self.returncode = self._read_number()
        return self.returncode is not None

    def poll(self):
        self._has_ended(0)
        return self.returncode

    def wait(self, timeout=None):
        if not self._has_ended(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._reports.close()


class Preloaded:
    """The interpreters. Each starts when it is first needed, and ends with the tests' process."""

    def __init__(self):
        self._launcher = []
        self._namespaces = _OWN_NAMESPACES
        self._env = dict(os.environ)
        self._interpreters = {}

    def inside(self, launcher, pid):
        """Return the same interpreters, for a launcher that only enters a process's network and mount namespaces."""
        other = copy.copy(self)
        other._launcher, other._namespaces = list(launcher), f"/proc/{pid}/ns"
        return other

    def can_start(self, program, env):
        """Return whether a fork would be the same as starting this program with these variables."""
        return program == [*self._launcher, *_STOKER] and _start_variables(env) == _start_variables(self._env)

    def _start_interpreter(self, kind):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", __file__, kind, str(theirs.fileno())],
                cwd="/",
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return process, ours

    def start(self, args, cwd, env, stdout, stderr):
        """Start a command that has no input, and whose output goes to two open files.

        Like any child, it is in the calling thread's namespaces, unless the launcher has chosen others.
        """
        kind = "jobs" if args and args[0] in _STARTS_JOBS else "others"
        interpreters = self._interpreters.setdefault(kind, [])
        interpreters.append(interpreters.pop(0) if len(interpreters) == _COPIES else self._start_interpreter(kind))
        _, requests = interpreters[-1]
        request = json.dumps([args, cwd, env], default=os.fsdecode).encode()
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs, open(f"{self._namespaces}/net") as network, open(f"{self._namespaces}/mnt") as mounts:
            files = [theirs, stdout, stderr, network, mounts]
            socket.send_fds(requests, [request], [file.fileno() for file in files])
        return Fork(args, ours)

    def close(self):
        while self._interpreters:
            for process, requests in self._interpreters.popitem()[1]:
                requests.close()
                process.wait()


def _preload(kind):
    """A job's processes inherit the modules of `jobs`, so that kind leaves out what they import only on demand."""
    from stoker.cli.command_table import COMMANDS
    from stoker.verdicts.logs.rules import RuleSet

    modules = ["stoker.cli.main", "stoker.cli.app", "stoker.supervisor.fork_server"]
    for name, (location, *_) in COMMANDS.items():
        if kind == "others" or name in _STARTS_JOBS:
            modules.append(f"stoker.cli.{location.partition(':')[0]}")
    for package in map(importlib.import_module, _ENGINE_PACKAGES):
        modules += (module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."))
    for name in [*modules, *(["stoker.server.startup"] if kind == "others" else [])]:
        importlib.import_module(name)
    RuleSet().match("a line that no rule matches")  # compiles them all


def _fork_for_each_request(requests):
    """Return a request and its files in each child. The interpreter itself exits when the tests have gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, files, _, _ = socket.recv_fds(requests, _MAX_REQUEST, 5)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            requests.close()
            return json.loads(request), files
        for file in files:
            os.close(file)


def _fork_and_report(reports):
    """Return in a child that has reported its id. The parent reports its exit status, since the tests cannot wait."""
    if pid := os.fork():
        with suppress(BrokenPipeError):
            os.write(reports, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    os.write(reports, b"%d" % os.getpid())
    os.close(reports)


def _enter(kind, namespace):
    if not os.path.samestat(os.fstat(namespace), os.stat(f"{_OWN_NAMESPACES}/{kind}")):
        assert ctypes.CDLL(None).setns(namespace, 0) == 0, f"cannot enter the test's {kind} namespace"
    os.close(namespace)


def main(kind, requests):
    gc.disable()  # as Stoker does while it imports
    _preload(kind)
    (args, cwd, env), files = _fork_for_each_request(socket.socket(fileno=int(requests)))
    reports, stdout, stderr, network, mounts = files
    _fork_and_report(reports)
    for number, file in enumerate((stdout, stderr), 1):
        os.dup2(file, number)
        os.close(file)
    _enter("net", network)
    _enter("mnt", mounts)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, sys.orig_argv = ["stoker", *args], [*_STOKER, *args]
    runpy.run_module("stoker", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
