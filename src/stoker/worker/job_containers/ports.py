"""Fixed host ports. On GitHub each job has a machine to itself; here the jobs that want one port take turns."""

import re
import socket
import time
from contextlib import ExitStack

from stoker.worker.cancellation import Interrupted, JobCancellation
from stoker.worker.output.step_log import StepLog

_FIXED = re.compile(r"(?P<address>.*:)?(?P<port>[1-9]\d{0,4}):(?P<inner>\d+(?P<protocol>/\w+)?)")
_POLL = 0.1


def _name(fixed: re.Match[str]) -> str:
    return fixed["port"] + (fixed["protocol"] or "").removesuffix("/tcp")


class HostPorts:
    def __init__(self, held: ExitStack, cancellation: JobCancellation) -> None:
        self._cancellation = cancellation
        self._held = held
        self._taken: set[str] = set()

    def _take(self, port: str) -> bool:
        """The lock is an abstract socket, which all users of the machine share and which ends with its process."""
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0stoker-port-{port}")
        except OSError:
            lock.close()
            return False
        self._held.enter_context(lock)
        self._taken.add(port)
        return True

    def reserve(self, log: StepLog, mappings: list[str], wait: bool) -> None:
        """In one order for all jobs, so that no two wait for each other."""
        for port in sorted({_name(fixed) for mapping in mappings if (fixed := _FIXED.fullmatch(mapping))}):
            if self._take(port):
                continue
            if not wait:
                log.say(f"Another job has port {port} of this machine, so a free one is used in its place")
                continue
            log.say(f"Waiting for port {port}, which another job has")
            while not self._take(port):
                if self._cancellation.requested():
                    raise Interrupted
                time.sleep(_POLL)

    def granted(self, mapping: str) -> str:
        """Without its host port, if another job has that."""
        if (fixed := _FIXED.fullmatch(mapping)) and _name(fixed) not in self._taken:
            return f"{fixed['address']}:{fixed['inner']}" if fixed["address"] else fixed["inner"]
        return mapping
