"""Starts the service with its configuration and its sockets, at first and after each reload."""

import asyncio
import gc
import logging
import os
import socket
from pathlib import Path

from msgspec.structs import replace

from stoker.config import files
from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.server import control
from stoker.server.configuration import load_settings, read_secrets, take_secrets
from stoker.server.lifecycle import ServerProcess, listen, raise_open_file_limit
from stoker.server.reloading import Handover, start_again, take_handover
from stoker.server.trust.environment import credential_variables
from stoker.store.store import Store

log = logging.getLogger(__name__)


class ServiceStart:
    """One start of the program. `address` overrides `[server] listen`."""

    def __init__(self, file: Path | None, address: str | None) -> None:
        self._file = file
        self._address = address
        self._handover = take_handover()
        self._environment = dict(os.environ)
        """As it was given, before the secrets are taken out of it."""
        self._is_up = False

    def _may_reload(self) -> bool:
        """Find most mistakes in a new configuration without interrupting the service."""
        try:
            read_secrets(load_settings(self._file, self._address), self._environment)
        except StokerError as error:
            log.error("the configuration is not reloaded, and the previous one stays: %s", error)
            return False
        return True

    def _choose_settings(self) -> Settings:
        if self._handover and self._handover.has_failed:
            return self._handover.last_good
        settings = load_settings(self._file, self._address)
        if self._handover and settings.server.listen != (address := self._handover.last_good.server.listen):
            log.warning("the service goes on listening on %s, since only a restart changes that", address)
            return replace(settings, server=replace(settings.server, listen=address))
        return settings

    def _withhold_former_credentials(self, settings: Settings) -> frozenset[str]:
        """Keep jobs from inheriting a credential whose table was removed. Return all that have ever been named."""
        current = credential_variables(settings)
        former = self._handover.credential_variables - current if self._handover else frozenset()
        for name in former:
            os.environ.pop(name, None)
        return former | current

    def _serve(self) -> Handover | None:
        """Serve until told to stop. Return what to start again with, if that is for a reload."""
        settings = self._choose_settings()
        secrets = take_secrets(settings)
        credentials = self._withhold_former_credentials(settings)
        if os.geteuid() == 0 and (settings.repos or settings.scale_sets):
            log.warning("running as root, so every step on this host can change the whole machine")
        raise_open_file_limit()
        with Store(files.home()) as store:
            owner = store.lock_for_service()
            if self._handover:
                sockets = self._handover.http_fd, self._handover.control_fd
            else:
                sockets = listen(settings.server.listen).detach(), control.bind(store.home).detach()
            http, commands = (socket.socket(fileno=os.dup(number)) for number in sockets)

            async def run_server() -> bool:
                process = ServerProcess(store, settings, owner, http, secrets, self._may_reload, bool(self._handover))
                self._is_up = True
                if self._handover and not self._handover.has_failed:
                    log.info("the configuration is reloaded")
                return await process.run(commands)

            gc.freeze()
            gc.enable()
            # `asyncio.run` would wait for the threads in which git may still be talking to a remote.
            is_reload = asyncio.new_event_loop().run_until_complete(run_server())
        return Handover(*sockets, settings, credential_variables=credentials) if is_reload else None

    def run(self) -> None:
        try:
            handover = self._serve()
        except StokerError as error:
            if self._is_up or not self._handover or self._handover.has_failed:
                raise
            log.error("the configuration is not reloaded, and the previous one stays: %s", error)
            handover = replace(self._handover, has_failed=True)
        if handover:
            start_again(handover, self._environment)
