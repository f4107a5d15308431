"""An agent that dials its engine, over TLS, as often as the line is cut."""

import asyncio
import os
import time
from contextlib import suppress

from stoker.agent.process import run_agent
from stoker.agent.relay import Talk
from stoker.config.home import private_home
from stoker.protocol import line
from stoker.protocol.bootstrap import VARIABLE, fingerprint, pinned_tls

_STALE = 30 * 86_400
"""An agent that was killed leaves an empty folder. No job is that old."""


def main() -> None:
    host, port, wanted, seconds, key, secret = os.environ.pop(VARIABLE).split()
    patience = float(seconds)

    async def call(talk: Talk) -> bool:
        """Says whether the engine may still want the job."""
        async with asyncio.timeout(line.silence_limit(patience)):
            reader, writer = await asyncio.open_connection(host, int(port), ssl=pinned_tls())
            try:
                if fingerprint(writer.get_extra_info("ssl_object").getpeercert(True)) != wanted:
                    raise ConnectionError("another engine has the port")
                writer.write(f"{key} {secret}\n".encode())
                answer = await reader.readline()
            except BaseException:
                writer.transport.abort()
                raise
        if answer == b"yes\n":
            await talk(reader, writer)
        writer.transport.abort()
        return answer != b"no\n"

    async def door(talk: Talk) -> None:
        while True:
            with suppress(OSError):
                if not await call(talk):
                    return
            await asyncio.sleep(line.beat_interval(patience) / 4)

    home = private_home()
    for other in home.glob("agents/*"):
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - _STALE:
                other.rmdir()
    (folder := home / "agents" / key).mkdir(0o700, parents=True, exist_ok=True)
    run_agent(folder, home / "work", door, patience)


if __name__ == "__main__":
    main()
