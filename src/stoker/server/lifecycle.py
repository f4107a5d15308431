"""The life cycle of the server's process: it listens, starts the service, and drains jobs when it is told to stop."""

import asyncio
import logging
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.config.settings import Settings
from stoker.engine.threads import abandon_all
from stoker.errors import MachineError, StokerError
from stoker.fleet.operator import act_and_look
from stoker.server import control
from stoker.server.configuration import ServiceSecrets
from stoker.server.events.webhooks import WebhookEndpoint
from stoker.server.service import Service
from stoker.server.store_monitor import StoreMonitor
from stoker.server.web.app import make_app
from stoker.server.web.http_thread import HttpThread
from stoker.store.database import WriteObstacle
from stoker.store.scheduling.owners import RunOwner
from stoker.store.service.events import EventLog
from stoker.store.store import Store
from stoker.wording import plural

_FIRST_FETCH_TIMEOUT = 5
"""Seconds that readiness waits for the first fetches. Polling cannot detect a push made before them."""
_OPEN_FILE_LIMIT = 65_536
_LAUNCH_GRACE_SECONDS = 0.2
"""How long a job that has just been launched gets to report that it has started."""

log = logging.getLogger(__name__)


def listen(address: str) -> socket.socket:
    """Open the HTTP listening socket on `HOST:PORT`."""
    host, colon, port = address.rpartition(":")
    if not colon or not port.isdecimal() or len(port) > 5 or int(port) > 65535:
        raise StokerError(f"cannot listen on '{address}'", "write HOST:PORT, such as 127.0.0.1:8470")
    try:
        family, *_, socket_address = socket.getaddrinfo(
            host.strip("[]") or "127.0.0.1", int(port), type=socket.SOCK_STREAM
        )[0]
        listener = socket.create_server(socket_address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise MachineError(
            f"cannot listen on {address}: {cause}", "choose another with --listen or [server] listen"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # or a peer that vanishes holds a file forever
    return listener


def raise_open_file_limit() -> None:
    """Raise the soft limit, which is often 1024, because each connection and each job takes a file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILE_LIMIT)), hard))


def _store_blocked_response(obstacle: WriteObstacle) -> JSONResponse:
    return JSONResponse({"status": f"store_{obstacle.name.lower()}", "message": obstacle.value}, 503)


def _base_url(settings: Settings, listener: socket.socket) -> str:
    """Return the URL of the pages: the configured one, or else one made from the listening address."""
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = os.uname().nodename
    if ":" in host:
        host = f"[{host}]"
    return settings.server.url.rstrip("/") or f"http://{host}:{port}"


async def _execute_control_request(service: Service, request: control.ControlRequest) -> control.ControlReply:
    actions, repositories, fleet = service.run_actions, service.repositories, service.fleet
    match request:
        case control.FleetRequest():
            if not fleet.settings.pools.keys() >= set(request.pools):
                return control.ControlReply()
            return control.ControlReply(fleet=await act_and_look(fleet, request.change, request.actor, request.looks))
        case control.ApproveRequest():
            return control.ControlReply(actions.approve(request.run, request.sha, request.actor, request.jobs))
        case control.RerunRequest():
            run = await actions.rerun(request.run, request.actor, request.failed_only)
        case control.DispatchRequest():
            names = [request.repository] if request.repository else repositories.full_names
            if len(names) != 1:
                hint = f"give --repo: {', '.join(names)}" if names else "add one under [repos] in its configuration"
                raise StokerError(f"the server has {len(names) or 'no'} repositories", hint)
            run = await actions.dispatch(names[0], request.file, request.ref, request.inputs, request.actor)
    return control.ControlReply([run.id])


class ServerProcess:
    """Runs the service and its HTTP thread, and handles signals and health checks."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        owner: RunOwner,
        listener: socket.socket,
        secrets: ServiceSecrets,
        may_reload: Callable[[], bool],
        follows_reload: bool,
    ) -> None:
        """`may_reload` returns whether the configuration on disk is fit to be loaded."""
        self._may_reload = may_reload
        self._follows_reload = follows_reload
        self._is_reloading = False
        self._store = store
        self._settings = settings
        self._url = _base_url(settings, listener)
        self._state = "starting"
        self._stop_requested = asyncio.Event()
        self._stop_signals: list[float] = []
        """The monotonic time of each SIGTERM or SIGINT."""
        self._had_terminal = os.isatty(sys.stderr.fileno())
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._on_sighup)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # before any child can inherit the mask
        self._store_monitor = StoreMonitor(store, self._while_waiting_for_store)
        self._app: ASGIApp | None = None
        self._http = HttpThread(self._handle_http, listener)
        self._service = service = Service(store, settings, owner, self._url, self._store_monitor, secrets.alert_urls)
        routes = [
            Route(
                "/webhooks/github",
                WebhookEndpoint(service.inbox, service.repositories, secrets.webhooks).post,
                methods=["POST"],
            ),
            Route("/healthz", self._health),
        ]
        self._app = make_app(
            store,
            settings,
            owner.name,
            self._store_monitor,
            service.repositories,
            service.run_actions,
            service.fleet,
            routes,
        )
        self._http.start()  # only now, since a reload that fails would drop the connections that it has accepted

    async def _handle_http(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a request. During start-up it waits for the service, unless a blocked store is holding that up."""
        while not self._app:
            if obstacle := self._store_monitor.obstacle:
                await _store_blocked_response(obstacle)(scope, receive, send)
                return
            await asyncio.sleep(0.02)
        await self._app(scope, receive, send)

    async def _health(self, _: Request) -> JSONResponse:
        """Answer `/healthz`. It is public, so it names no repository.

        A repository that cannot be fetched is no reason to turn webhooks away, so the status code stays 200.
        """
        while self._follows_reload and self._state == "starting" and not self._store_monitor.obstacle:
            await asyncio.sleep(0.02)  # or a load balancer would stop sending webhooks
        unfetchable = sum(bool(repository.problem) for repository in self._service.repositories.values())
        if obstacle := self._store_monitor.obstacle:
            return _store_blocked_response(obstacle)
        if self._state != "ready":
            return JSONResponse({"status": self._state}, 503)
        counts = {
            "unfetchable_repositories": unfetchable,
            "disconnected_scale_sets": self._service.scale_sets.disconnected,
        }
        if problems := {name: count for name, count in counts.items() if count}:
            return JSONResponse({"status": "degraded", **problems})
        return JSONResponse({"status": "ready"})

    @property
    def _must_stop_now(self) -> bool:
        return len(self._stop_signals) > 1

    @property
    def _will_reload(self) -> bool:
        return self._is_reloading and not self._stop_signals

    def _while_waiting_for_store(self) -> None:
        """While the loop is blocked in a write, answer requests, and exit if asked to, as if by `kill -9`."""
        self._http.start()
        if not self._stop_signals:
            return
        has_drained = time.monotonic() - self._stop_signals[0] > self._settings.server.drain
        if self._must_stop_now or has_drained or not self._service.jobs_running:
            log.info("stopping without the store; the next start picks up what is unfinished")
            os._exit(0)

    def _on_stop_signal(self, number: signal.Signals) -> None:
        log.info("received %s: stopping%s", number.name, " at once" if self._must_stop_now else "")
        self._stop_requested.set()

    def _on_sighup(self) -> None:
        """Reload, unless the signal means that the terminal is gone."""
        if self._had_terminal and not os.isatty(sys.stderr.fileno()):
            self._stop_requested.set()
        elif not self._stop_requested.is_set() and self._may_reload():
            log.info("received SIGHUP: reloading the configuration")
            self._is_reloading = True
            self._stop_requested.set()

    async def _become_ready(self) -> None:
        repositories = self._service.repositories
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_FETCH_TIMEOUT):
                await repositories.wait_for_first_fetches()
        self._state = "ready"
        served = ", ".join([*repositories.full_names, *self._settings.scale_sets]) or f"the runs in {self._store.home}"
        log.info("serving %s at %s", served, self._url)
        log.info("to act from the pages: stoker token create NAME --write")
        for name, count in EventLog(self._store.database).waiting().items():
            if name not in repositories:
                log.warning(
                    "%s of %s cannot be handled until that repository is in the configuration again",
                    plural(count, "event"),
                    name,
                )

    async def _drain(self) -> None:
        """Start no more jobs, and wait for the running ones until the timeout or a second signal."""
        service, timeout = self._service, self._settings.server.drain
        self._state = "draining"
        service.pause()
        await asyncio.sleep(_LAUNCH_GRACE_SECONDS)
        if service.jobs_running:
            log.info(
                "waiting up to %g s for %s; a second signal stops at once",
                timeout,
                plural(service.jobs_running, "job"),
            )
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while service.jobs_running and not self._must_stop_now:
                    await asyncio.sleep(0.1)
        if service.jobs_running:
            log.info("leaving %s running, for the next start to pick up", plural(service.jobs_running, "job"))

    async def run(self, control_socket: socket.socket) -> bool:
        """Serve until told to stop or to reload. Return True for a reload, which leaves the running jobs as they are.

        A part that fails ends the process, since a restart repairs what a half-working service would hide.
        """
        service = self._service
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_stop_signal, number)
            # Unlike the loop's handler, which is still called, this one also runs while the loop is blocked.
            signal.signal(number, lambda *_: self._stop_signals.append(time.monotonic()))
        service.resume()
        execute = partial(_execute_control_request, service)
        control_server = await control.listen(control_socket, self._url, execute)
        try:
            async with asyncio.TaskGroup() as tasks:
                http = tasks.create_task(self._http.wait())
                reports = tasks.create_task(service.github.run())
                background = [tasks.create_task(coroutine) for coroutine in service.background_tasks()]
                await self._become_ready()
                await self._stop_requested.wait()
                if not self._will_reload:
                    await self._drain()
                await service.finish_alerts()
                control_server.close()
                if self._will_reload:
                    await self._http.hand_over()
                self._http.stop()
                await http
                for task in (*background, reports):
                    task.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            control_server.close()
            await service.close()
            abandon_all()
        return self._will_reload
