"""An agent that connects to its engine's agent listener over TLS, and reconnects whenever the connection is lost.

Batch scripts that were queued by an earlier release start this module by its name, so it must not be renamed.
"""

import asyncio
import os
import time
from contextlib import suppress

from stoker.agent.per_job_agent import Attach
from stoker.agent.process import run_agent
from stoker.config.home import private_home, work_folder
from stoker.remote_install.bootstrap import VARIABLE, fingerprint, pinned_tls
from stoker.transport import streams
from stoker.transport.agent_socket import agent_folder

_STALE_SECONDS = 30 * 86_400
"""An agent that was killed leaves an empty folder. No job is that old."""


def main() -> None:
    host, port, expected_fingerprint, seconds, key, secret = os.environ.pop(VARIABLE).split()
    patience = float(seconds)

    async def connect(attach: Attach) -> bool:
        """Make one connection, and use it until it is lost. Return whether the engine may still want the job."""
        async with asyncio.timeout(streams.silence_limit(patience)):
            reader, writer = await asyncio.open_connection(host, int(port), ssl=pinned_tls())
            try:
                if fingerprint(writer.get_extra_info("ssl_object").getpeercert(True)) != expected_fingerprint:
                    raise ConnectionError("another engine has the port")
                writer.write(f"{key} {secret}\n".encode())
                answer = await reader.readline()
            except BaseException:
                writer.transport.abort()
                raise
        if answer == b"yes\n":
            await attach(reader, writer)
        writer.transport.abort()
        return answer != b"no\n"

    async def keep_connecting(attach: Attach) -> None:
        while True:
            with suppress(OSError):
                if not await connect(attach):
                    return
            await asyncio.sleep(streams.beat_interval(patience) / 4)

    home = private_home()
    for other in home.glob("agents/*"):
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - _STALE_SECONDS:
                other.rmdir()
    folder = agent_folder(home, key)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    run_agent(folder, work_folder(home), keep_connecting, patience)


if __name__ == "__main__":
    main()
