"""Locks for fixed host ports. On GitHub each job has its own machine; here jobs that want one port take turns."""

import re
import socket
import time
from contextlib import ExitStack

from stoker.worker.cancellation import Interrupted, JobCancellation
from stoker.worker.output.step_log import StepLog

_FIXED = re.compile(r"(?P<address>.*:)?(?P<port>[1-9]\d{0,4}):(?P<inner>\d+(?P<protocol>/\w+)?)")
_POLL = 0.1


def _port_name(fixed: re.Match[str]) -> str:
    return fixed["port"] + (fixed["protocol"] or "").removesuffix("/tcp")


def lock_port(port: str) -> socket.socket | None:
    """Try to lock a port. The lock is an abstract socket, which all users share and which ends with its process."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0stoker-port-{port}")
    except OSError:
        lock.close()
        return None
    return lock


class HostPorts:
    """The fixed host ports that one job holds. They are released when `held` is closed."""

    def __init__(self, held: ExitStack, cancellation: JobCancellation) -> None:
        self._cancellation = cancellation
        self._held = held
        self._taken: set[str] = set()

    def _try_lock(self, port: str) -> bool:
        if not (lock := lock_port(port)):
            return False
        self._held.enter_context(lock)
        self._taken.add(port)
        return True

    def reserve(self, log: StepLog, mappings: list[str], wait: bool) -> None:
        """Lock the fixed ports in `mappings`. All jobs use the same order, so that no two wait for each other."""
        for port in sorted({_port_name(fixed) for mapping in mappings if (fixed := _FIXED.fullmatch(mapping))}):
            if self._try_lock(port):
                continue
            if not wait:
                log.say(f"Another job has port {port} of this machine, so a free one is used in its place")
                continue
            log.say(f"Waiting for port {port}, which another job has")
            while not self._try_lock(port):
                if self._cancellation.requested():
                    raise Interrupted
                time.sleep(_POLL)

    def granted(self, mapping: str) -> str:
        """Return a port mapping, without its host port if another job holds that."""
        if (fixed := _FIXED.fullmatch(mapping)) and _port_name(fixed) not in self._taken:
            return f"{fixed['address']}:{fixed['inner']}" if fixed["address"] else fixed["inner"]
        return mapping
