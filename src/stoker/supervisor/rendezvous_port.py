"""Reserves a TCP port on which a job's distributed processes can meet, in place of the 29500 that all would use."""

import socket

from stoker.worker.job_containers.ports import lock_port

VARIABLES = ("MASTER_PORT", "PET_MASTER_PORT")
"""torch.distributed and Lightning read the first. torchrun reads only the second."""

_PORTS = range(20_000, 29_400, 10)
"""Below the ports that the kernel hands out, and PyTorch's defaults. The gaps are for scripts that add to the port."""


def _is_unused(port: int) -> bool:
    """Return whether a server could listen on the port, at every address of IPv4 and IPv6."""
    try:
        probe = socket.socket(socket.AF_INET6)
        probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
    except OSError:  # a kernel need not have IPv6
        probe = socket.socket(socket.AF_INET)
    with probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


class RendezvousPort:
    """A port that nothing listens on, and that no other job is given until this is closed."""

    def __init__(self, token: str) -> None:
        """The search starts at a place that the job's random token decides, so the first try nearly always succeeds."""
        self.variables: dict[str, str] = {}
        """Empty if every port is taken."""
        self._lock: socket.socket | None = None
        first = int(token, 16)
        for offset in range(len(_PORTS)):
            port = _PORTS[(first + offset) % len(_PORTS)]
            self._lock = lock_port(f"rendezvous-{port}")  # a service of this very job may wait for the port's own lock
            if self._lock and _is_unused(port):
                self.variables = dict.fromkeys(VARIABLES, str(port))
                return
            self.close()

    def close(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None
