"""The life of the process: it listens, serves, and drains when it is told to stop."""

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from stoker.config.settings import Settings
from stoker.engine.threads import abandon_all
from stoker.errors import MachineError, StokerError
from stoker.server import control
from stoker.server.service import Service
from stoker.server.web.app import make_app
from stoker.server.webhooks import Webhooks
from stoker.store.owners import Owner
from stoker.store.store import Store
from stoker.wording import counted

_FIRST_LOOK = 5
"""Seconds that readiness waits for the first fetches. A poll knows of no push before its first."""
_LAST_REQUESTS = 2
_FILES = 65_536
_IN_FLIGHT = 0.2
"""Seconds for a job that has just been launched to say that it has started."""

log = logging.getLogger(__name__)


def listen(address: str) -> socket.socket:
    host, colon, port = address.rpartition(":")
    if not colon or not port.isdecimal() or len(port) > 5 or int(port) > 65535:
        raise StokerError(f"cannot listen on '{address}'", "write HOST:PORT, such as 127.0.0.1:8470")
    try:
        family, *_, place = socket.getaddrinfo(host.strip("[]") or "127.0.0.1", int(port), type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(place, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise MachineError(
            f"cannot listen on {address}: {cause}", "choose another with --listen or [server] listen"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # or a peer that vanishes holds a file for ever
    return listener


def allow_many_files() -> None:
    """Each connection and each job takes one, and a login's limit is often 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _FILES)), hard))


class _Http(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Webhooks and pages are answered while the jobs drain."""
        yield


class Process:
    def __init__(
        self, store: Store, settings: Settings, owner: Owner, listener: socket.socket, secrets: dict[str, bytes]
    ) -> None:
        self._listener = listener
        self._service = service = Service(store, settings, owner, listener.getsockname()[:2])
        self._state = "starting"
        self._told_to_stop = asyncio.Event()
        self._told_twice = False
        self._had_terminal = os.isatty(sys.stderr.fileno())
        routes = [
            Route("/webhooks/github", Webhooks(service, secrets).post, methods=["POST"]),
            Route("/healthz", self._health),
        ]
        config = uvicorn.Config(
            make_app(service, routes),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_graceful_shutdown=_LAST_REQUESTS,
        )
        self._http = _Http(config)

    async def _health(self, _: Request) -> JSONResponse:
        """Anyone may ask, so no repository is named. One that cannot be fetched is no reason to turn webhooks away."""
        unfetchable = sum(bool(one.problem) for one in self._service.repositories.values())
        if self._state != "ready":
            return JSONResponse({"status": self._state}, 503)
        if unfetchable:
            return JSONResponse({"status": "degraded", "unfetchable_repositories": unfetchable})
        return JSONResponse({"status": "ready"})

    def _signalled(self, number: signal.Signals) -> None:
        self._told_twice = self._told_to_stop.is_set()
        log.info("received %s: stopping%s", number.name, " at once" if self._told_twice else "")
        self._told_to_stop.set()

    def _hung_up(self) -> None:
        """SIGHUP is often sent to make a daemon reload. It ends the service only if its terminal is gone."""
        if self._had_terminal and not os.isatty(sys.stderr.fileno()):
            self._told_to_stop.set()
        else:
            log.info("received SIGHUP, and going on; restart the service to make it read its configuration again")

    async def _become_ready(self) -> None:
        service = self._service
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK):
                for repository in service.repositories.values():
                    await repository.looked.wait()
        self._state = "ready"
        log.info(
            "serving %s at %s", ", ".join(service.settings.repos) or f"the runs in {service.store.home}", service.url
        )
        log.info("to act from the pages: stoker token create NAME --write")
        for name, count in service.events.waiting().items():
            if name not in service.repositories:
                log.warning("%s of %s wait until it is in the configuration again", counted(count, "event"), name)

    async def _drain(self) -> None:
        engine, patience = self._service.engine, self._service.settings.server.drain
        self._state = "draining"
        engine.pause()
        await asyncio.sleep(_IN_FLIGHT)
        if engine.jobs_running:
            log.info(
                "waiting up to %g s for %s; a second signal stops at once",
                patience,
                counted(engine.jobs_running, "job"),
            )
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while engine.jobs_running and not self._told_twice:
                    await asyncio.sleep(0.1)
        if engine.jobs_running:
            log.info("leaving %s running, for the next start to pick up", counted(engine.jobs_running, "job"))

    async def run(self) -> None:
        """A part that fails takes the process with it, since a restart mends what a half-dead service would hide."""
        service = self._service
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._signalled, number)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            loop.add_signal_handler(signal.SIGHUP, self._hung_up)
        service.engine.resume()
        orders = await control.listen(service)
        try:
            async with asyncio.TaskGroup() as tasks:
                http = tasks.create_task(self._http.serve([self._listener]))
                reports = tasks.create_task(service.github.run())
                chores = [tasks.create_task(chore) for chore in service.chores()]
                await self._become_ready()
                await self._told_to_stop.wait()
                await self._drain()
                self._http.should_exit = True
                await http
                for task in (*chores, reports):
                    task.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            orders.close()
            await service.engine.pools.close()
            for repository in service.repositories.values():
                repository.close()
            abandon_all()
