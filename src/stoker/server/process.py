"""The life of the process: it listens, serves, and drains when it is told to stop."""

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
import time
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.config.settings import Settings
from stoker.engine.threads import abandon_all
from stoker.errors import MachineError, StokerError
from stoker.server import control
from stoker.server.http_thread import HttpThread
from stoker.server.service import Service
from stoker.server.store_watch import StoreWatch
from stoker.server.web.app import make_app
from stoker.server.webhooks import Webhooks
from stoker.store.database import Obstacle
from stoker.store.scheduling.owners import Owner
from stoker.store.store import Store
from stoker.wording import plural

_FIRST_LOOK = 5
"""Seconds that readiness waits for the first fetches. A poll knows of no push before its first."""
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


def _waiting_for(obstacle: Obstacle) -> JSONResponse:
    return JSONResponse({"status": f"store_{obstacle.name.lower()}", "message": obstacle.value}, 503)


class Process:
    def __init__(
        self, store: Store, settings: Settings, owner: Owner, listener: socket.socket, secrets: dict[str, bytes]
    ) -> None:
        self._state = "starting"
        self._told_to_stop = asyncio.Event()
        self._stop_signals: list[float] = []
        """When each came, by the monotonic clock."""
        self._had_terminal = os.isatty(sys.stderr.fileno())
        self._watch = StoreWatch(store, self._while_waiting_for_store)
        self._app: ASGIApp | None = None
        self._http = HttpThread(self._answer, listener)
        self._service = service = Service(store, settings, owner, listener.getsockname()[:2], self._watch)
        routes = [
            Route("/webhooks/github", Webhooks(service, secrets).post, methods=["POST"]),
            Route("/healthz", self._health),
        ]
        self._app = make_app(service, routes)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A request that comes while the service is being set up waits for that, unless the store holds it up."""
        while not self._app:
            if obstacle := self._watch.obstacle:
                await _waiting_for(obstacle)(scope, receive, send)
                return
            await asyncio.sleep(0.02)
        await self._app(scope, receive, send)

    async def _health(self, _: Request) -> JSONResponse:
        """Anyone may ask, so no repository is named. One that cannot be fetched is no reason to turn webhooks away."""
        unfetchable = sum(bool(one.problem) for one in self._service.repositories.values())
        if obstacle := self._watch.obstacle:
            return _waiting_for(obstacle)
        if self._state != "ready":
            return JSONResponse({"status": self._state}, 503)
        if unfetchable:
            return JSONResponse({"status": "degraded", "unfetchable_repositories": unfetchable})
        return JSONResponse({"status": "ready"})

    @property
    def _told_twice(self) -> bool:
        return len(self._stop_signals) > 1

    def _while_waiting_for_store(self) -> None:
        """The loop stands still in the middle of a write, so stopping now means leaving as after `kill -9`."""
        if not self._stop_signals:
            return
        has_drained = time.monotonic() - self._stop_signals[0] > self._service.settings.server.drain
        if self._told_twice or has_drained or not self._service.engine.jobs_running:
            log.info("stopping without the store; the next start picks up what is unfinished")
            os._exit(0)

    def _signalled(self, number: signal.Signals) -> None:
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
                log.warning("%s of %s wait until it is in the configuration again", plural(count, "event"), name)

    async def _drain(self) -> None:
        engine, patience = self._service.engine, self._service.settings.server.drain
        self._state = "draining"
        engine.pause()
        await asyncio.sleep(_IN_FLIGHT)
        if engine.jobs_running:
            log.info(
                "waiting up to %g s for %s; a second signal stops at once",
                patience,
                plural(engine.jobs_running, "job"),
            )
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while engine.jobs_running and not self._told_twice:
                    await asyncio.sleep(0.1)
        if engine.jobs_running:
            log.info("leaving %s running, for the next start to pick up", plural(engine.jobs_running, "job"))

    async def run(self) -> None:
        """A part that fails takes the process with it, since a restart mends what a half-dead service would hide."""
        service = self._service
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._signalled, number)
            # Unlike the loop's handler, which is still called, this one also runs while the loop stands still.
            signal.signal(number, lambda *_: self._stop_signals.append(time.monotonic()))
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            loop.add_signal_handler(signal.SIGHUP, self._hung_up)
        service.engine.resume()
        orders = await control.listen(service)
        try:
            async with asyncio.TaskGroup() as tasks:
                http = tasks.create_task(self._http.wait())
                reports = tasks.create_task(service.github.run())
                chores = [tasks.create_task(chore) for chore in service.chores()]
                await self._become_ready()
                await self._told_to_stop.wait()
                await self._drain()
                self._http.stop()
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
