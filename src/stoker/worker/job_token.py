"""Renews the job's GITHUB_TOKEN. A GitHub App's token expires after an hour, and a job may run for much longer."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from stoker.errors import StokerError
from stoker.protocol import job_api
from stoker.worker.connection import EngineConnection
from stoker.worker.contexts import ExpressionContexts

_LONGEST_RETRY_PAUSE = 30


class TokenRenewal:
    """Replaces the token in the job's contexts whenever half of its lifetime has passed."""

    def __init__(self, connection: EngineConnection, contexts: ExpressionContexts) -> None:
        self._connection = connection
        self._contexts = contexts
        self._lock = threading.Lock()
        self._listeners: dict[object, Callable[[str], None]] = {}
        self.tokens: list[str] = [contexts.github["token"]]
        """Every token that the job has had, the current one last."""

    def start(self, lifetime: float) -> None:
        threading.Thread(target=self._run, args=(lifetime,), daemon=True).start()

    def subscribe(self, key: object, listener: Callable[[str], None]) -> None:
        """Call `listener` with the current token, and with each later one."""
        with self._lock:
            self._listeners[key] = listener
            listener(self.tokens[-1])

    def unsubscribe(self, key: object) -> None:
        with self._lock:
            self._listeners.pop(key, None)

    def _run(self, lifetime: float) -> None:
        pause = lifetime / 2
        while True:
            time.sleep(pause)
            try:
                token = self._connection.call(job_api.RenewToken(), job_api.JobToken, lambda: None)
            except StokerError:  # GitHub is down, which the engine logs
                pause = min(_LONGEST_RETRY_PAUSE, lifetime / 10)
                continue
            if not token.lifetime:  # the service was restarted without its App
                return
            self._replace(token.text)
            pause = token.lifetime / 2

    def _replace(self, token: str) -> None:
        self._connection.masker.add(token)
        with self._lock:
            secrets = self._contexts.values["secrets"]
            for name, value in secrets.items():
                if value == self.tokens[-1]:  # a caller may have passed it on under another name
                    secrets[name] = token
            self.tokens.append(token)
            self._contexts.github["token"] = token
            for listener in self._listeners.values():
                with suppress(OSError):  # a step may have emptied the folder that the listener writes to
                    listener(token)
