"""Starts the process from which the supervisors of local jobs are forked.

A command does this first, so that the fork server holds none of the engine's threads, locks or secrets. The modules
that both need are loaded before the fork. Then the fork server loads the worker's code while the engine loads its own.
"""

import importlib
import os
import socket
import sys

from stoker import fast_imports

_SHARED_MODULES = ("platformdirs", "stoker.git.command", "stoker.protocol.wire", "stoker.workflow.evaluation")


class ForkServer:
    """The engine's handle on the fork server."""

    def __init__(self) -> None:
        for name in _SHARED_MODULES:
            importlib.import_module(name)
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._pid = os.fork()
        if self._pid == 0:
            self._control.close()
            _serve(theirs)
        theirs.close()

    def connect(self, work: os.PathLike[str]) -> socket.socket:
        """Return a connection to a new supervisor, whose job gets a folder under `work`."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [os.fsencode(work)], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours

    def stop(self) -> None:
        """Let the fork server end, as soon as its supervisors have."""
        self._control.close()

    def close(self) -> None:
        """Stop the fork server, and wait until every process that a job started is gone."""
        self.stop()
        os.waitpid(self._pid, 0)


def _serve(control: socket.socket) -> None:
    try:
        os.setsid()  # out of reach of Ctrl-C, which the engine handles
        devnull = os.open(os.devnull, os.O_RDWR)
        os.dup2(devnull, 0)
        os.dup2(devnull, 1)
        os.close(devnull)
        from stoker.supervisor.fork_server import serve

        fast_imports.compile_patterns()
        serve(control)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)
