"""Reloads the configuration, by starting the program again in the same process.

The service can already stop at any moment and take its jobs over again, so this applies every key, and no part has to
know that its settings can change. The listening sockets stay open meanwhile, so a client waits and is not refused.
"""

import os
import signal
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

import msgspec
from msgspec import Struct

from stoker.config.settings import Settings
from stoker.processes.reaping import descendants

_VARIABLE = "STOKER_HANDOVER_FD"


class Handover(Struct, frozen=True):
    """What the program passes on to its next start."""

    http_fd: int
    control_fd: int
    last_good: Settings
    """The configuration to go back to, if the service cannot start with the new one."""
    has_failed: bool = False
    """That has happened, so `last_good` is to be used."""
    credential_variables: frozenset[str] = frozenset()
    """The variables in which any configuration so far had a credential. A reload cannot unset them."""


def start_again(handover: Handover, environment: Mapping[str, str]) -> NoReturn:
    """Another SIGHUP is held back until the next start is ready for it, since it would end the process."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    with tempfile.TemporaryFile() as file:
        os.pwrite(file.fileno(), msgspec.json.encode(handover), 0)
        for number in (file.fileno(), handover.http_fd, handover.control_fd):
            os.set_inheritable(number, True)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**environment, _VARIABLE: str(file.fileno())})


def _collect_former_children() -> None:
    """Nothing else knows of the previous start's children. The agents' parent lasts as long as their jobs do."""
    for pid in descendants():
        with suppress(ChildProcessError):  # it is not a child
            has_ended = os.waitpid(pid, os.WNOHANG)[0]
            if not has_ended:
                threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()


def take_handover() -> Handover | None:
    """Return what the previous start has passed on, if this is a reload."""
    if not (number := os.environ.pop(_VARIABLE, "")):
        return None
    with open(int(number), "rb") as file:
        handover = msgspec.json.decode(file.read(), type=Handover)
    for descriptor in (handover.http_fd, handover.control_fd):
        os.set_inheritable(descriptor, False)
    _collect_former_children()
    return handover
