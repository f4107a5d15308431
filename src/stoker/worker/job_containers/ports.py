"""Locks for fixed host ports. On GitHub each job has its own machine; here jobs that want one port take turns."""

import re
import socket
import time
from contextlib import ExitStack

from stoker.sandbox.network import reach_host_port
from stoker.sandbox.view import current_view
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
        view = current_view()
        self._private_network = view if view and view.has_private_network else None

    def _try_lock(self, port: str) -> bool:
        if not (lock := lock_port(port)):
            return False
        self._held.enter_context(lock)
        self._taken.add(port)
        return True

    def reserve(self, log: StepLog, mappings: list[str], wait: bool) -> None:
        """Lock the fixed ports in `mappings`. All jobs use the same order, so that no two wait for each other."""
        if self._private_network:  # there any free port of the host will do, as `forward` makes it the fixed one
            return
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

    def forward(self, mappings: list[str], published: dict[str, str]) -> None:
        """In a private network, bring a service's ports to `localhost`. `published` has the host's for each."""
        if view := self._private_network:
            for fixed in filter(None, map(_FIXED.fullmatch, mappings)):
                if host_port := published.get(fixed["inner"].removesuffix("/tcp")):
                    reach_host_port(view, int(fixed["port"]), int(host_port))
            for host_port in published.values():
                reach_host_port(view, int(host_port), int(host_port))

    def granted(self, mapping: str) -> str:
        """Return a port mapping, without its host port if another job holds that."""
        if (fixed := _FIXED.fullmatch(mapping)) and _port_name(fixed) not in self._taken:
            return f"{fixed['address']}:{fixed['inner']}" if fixed["address"] else fixed["inner"]
        return mapping
