"""The sockets on which a job's cache and artifact services listen."""

import base64
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.unix_sockets import listen_in
from stoker.worker.connection import EngineConnection, JobApiClient
from stoker.worker.workspace import JobFolders

if TYPE_CHECKING:
    from stoker.worker.actions_toolkit.server import ToolkitServer

LOOPBACK = "127.0.0.1"


def _new_token(run_id: str) -> str:
    """Return a token in the form of a JWT, since clients read their scope from it. Its last part is the secret."""
    claims = {
        "scp": f"Actions.Results:{run_id}:{os.urandom(8).hex()}",
        "ac": json.dumps([{"Scope": "", "Permission": 3}]),
        "nbf": 0,
        "exp": 2**32,
    }
    parts = (b'{"typ":"JWT","alg":"HS256"}', json.dumps(claims).encode(), os.urandom(32))
    return ".".join(base64.urlsafe_b64encode(part).rstrip(b"=").decode() for part in parts)


class ToolkitListener:
    """Accepts connections for a job until the worker ends. The server is imported only when an action connects."""

    def __init__(self, connection: EngineConnection, folders: JobFolders, run_id: str) -> None:
        self.token = _new_token(run_id)
        self._client = JobApiClient(connection, lambda: None)  # no step waits on it, so none can interrupt it
        self._folders = folders
        self._server: ToolkitServer | None = None
        self._addresses: dict[str, str] = {}
        self._lock = threading.Lock()

    def listen(self, host: str = LOOPBACK) -> str | None:
        """Listen on an IPv4 address and return `host:port`. Return None if the address is not this machine's."""
        with self._lock:
            if host not in self._addresses:
                try:
                    listener = socket.create_server((host, 0))
                except OSError:
                    return None
                self._addresses[host] = f"{host}:{listener.getsockname()[1]}"
                self._start(self._accept, listener)
            return self._addresses[host]

    def listen_for_relay(self, folder: Path) -> Path:
        """Listen on a Unix socket in `folder`. Return a Node script there that relays a TCP port to the socket."""
        folder.mkdir(parents=True, exist_ok=True)
        relay, path = folder / "relay.cjs", folder / "socket"
        relay.write_bytes(Path(__file__).with_name("relay.cjs").read_bytes())
        path.unlink(missing_ok=True)
        listener = listen_in(folder, path.name)
        path.chmod(0o666)  # for a container's user; the job's folder keeps the host's other users out
        self._start(self._accept, listener)
        return relay

    def variables(self, address: str, env: dict[str, str]) -> dict[str, str]:
        """Return the variables that point an action at `address`. `env` is the rest of the action's environment."""
        found = dict.fromkeys(("ACTIONS_RUNTIME_URL", "ACTIONS_CACHE_URL", "ACTIONS_RESULTS_URL"), f"http://{address}/")
        found |= {"ACTIONS_RUNTIME_TOKEN": self.token, "ACTIONS_CACHE_SERVICE_V2": "True"}
        if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in env):
            for name in ("no_proxy", "NO_PROXY"):  # the Azure client would send even loopback traffic to a proxy
                direct = env.get(name) or env.get(name.swapcase())
                found[name] = "*" if direct == "*" else ",".join(filter(None, (direct, address.partition(":")[0])))
        return found

    @staticmethod
    def _start(work: Callable[[socket.socket], None], connection: socket.socket) -> None:
        threading.Thread(target=work, args=(connection,), daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                self._start(self._serve, listener.accept()[0])
            except (OSError, RuntimeError):  # out of descriptors or threads, until a connection ends
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        from stoker.worker.actions_toolkit.server import ToolkitServer

        with self._lock:
            server = self._server = self._server or ToolkitServer(self._client, self.token, self._folders)
        with connection, suppress(OSError):
            server.serve(connection)
