"""Starts the process from which local workers are forked.

This comes first in a command's life, so the helper holds none of the engine's threads, locks or secrets. What both need
is loaded once, before the fork; then the helper loads the worker's code while the engine loads its own.
"""

import importlib
import os
import socket
import sys

_SHARED = ("platformdirs", "stoker.git.command", "stoker.protocol.wire", "stoker.workflow.evaluation")


class ForkServer:
    def __init__(self) -> None:
        for name in _SHARED:
            importlib.import_module(name)
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._pid = os.fork()
        if self._pid == 0:
            self._control.close()
            _serve(theirs)
        theirs.close()

    def connect(self, work: os.PathLike[str]) -> socket.socket:
        """A line to a new guardian, whose job gets a folder under `work`."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [os.fsencode(work)], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours

    def close(self) -> None:
        """Returns once all that any job started is gone."""
        self._control.close()
        os.waitpid(self._pid, 0)


def _serve(control: socket.socket) -> None:
    try:
        os.setsid()  # out of reach of Ctrl-C, which is the engine's to answer
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)
        os.close(nothing)
        from stoker.supervisor.fork_server import serve

        serve(control)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)
