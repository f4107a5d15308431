"""`/webhooks/github`: checks the signature, and answers once the event is on the disk."""

import asyncio
import hashlib
import hmac
import logging
import os
import re
import sqlite3
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.server.inbox import Delivery
from stoker.server.payloads import read_payload, repository_of
from stoker.workflow.grammar import EVENTS

if TYPE_CHECKING:
    from stoker.server.service import Service

MAX_BODY = 25 * 1024 * 1024
"""GitHub sends no more."""
_MAX_UNCHECKED = 8 * MAX_BODY
"""For all bodies that are still arriving, whose senders are not known yet."""
_PATIENCE = 30
_SIGNATURE = re.compile(r"sha256=([0-9a-fA-F]{64})")

log = logging.getLogger(__name__)


class _RefusedError(Exception):
    def __init__(self, status: int, message: str, hint: str = "") -> None:
        self.response = JSONResponse({"error": {"message": message, "hint": hint}}, status)


def take_secrets(settings: Settings) -> dict[str, bytes]:
    """By repository. They leave the environment, so that nothing that the service starts has them."""
    variables = {name: entry.webhook_secret_env for name, entry in settings.repos.items() if entry.webhook_secret_env}
    for name, variable in variables.items():
        if not os.environ.get(variable):
            message = f'[repos."{name}"] takes its webhook secret from ${variable}, which is unset or empty'
            raise StokerError(message, "set it to the secret of the webhook, or drop 'webhook_secret_env' to poll")
    values = {variable: os.fsencode(os.environ.pop(variable)) for variable in set(variables.values())}
    return {name.lower(): values[variable] for name, variable in variables.items()}


class Webhooks:
    def __init__(self, service: "Service", secrets: dict[str, bytes]) -> None:
        self._service = service
        self._secrets = secrets
        self._unchecked = 0

    async def post(self, request: Request) -> JSONResponse:
        try:
            return await self._take(request)
        except _RefusedError as refused:
            return refused.response

    async def _body(self, request: Request) -> bytes:
        too_large = _RefusedError(413, f"the body is larger than {MAX_BODY >> 20} MiB")
        if int(request.headers.get("content-length") or 0) > MAX_BODY:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(_PATIENCE):
                async for chunk in request.stream():
                    body += chunk
                    self._unchecked += len(chunk)
                    if len(body) > MAX_BODY:
                        raise too_large
                    if self._unchecked > _MAX_UNCHECKED:
                        raise _RefusedError(503, "too many large bodies are arriving at once", "send it again")
        except (TimeoutError, ClientDisconnect):
            raise _RefusedError(408, f"the body did not arrive within {_PATIENCE} seconds") from None
        finally:
            self._unchecked -= len(body)
        return bytes(body)

    async def _signed(self, request: Request) -> tuple[bytes, bytes]:
        """The body and the secret that signed it. Nothing is parsed before that."""
        hint = "give the webhook the secret that 'webhook_secret_env' names"
        if not (claim := _SIGNATURE.fullmatch(request.headers.get("x-hub-signature-256", ""))):
            raise _RefusedError(401, "there is no signature in X-Hub-Signature-256", hint)
        body = await self._body(request)
        for secret in set(self._secrets.values()):
            if hmac.compare_digest(hmac.digest(secret, body, "sha256"), bytes.fromhex(claim[1])):
                return body, secret
        raise _RefusedError(401, "the signature fits the secret of no repository", hint)

    async def _take(self, request: Request) -> JSONResponse:
        body, secret = await self._signed(request)
        name = request.headers.get("x-github-event", "")
        delivery = request.headers.get("x-github-delivery") or hashlib.sha256(name.encode() + body).hexdigest()
        if not re.fullmatch(r"[a-z_0-9]{1,64}", name):
            raise _RefusedError(400, "X-GitHub-Event does not name an event")
        if len(delivery) > 200 or delivery.startswith("stoker:"):
            raise _RefusedError(400, "X-GitHub-Delivery is not a delivery's id")
        if body.startswith(b"payload="):
            body = unquote_to_bytes(body.removeprefix(b"payload=").partition(b"&")[0].replace(b"+", b" "))
        try:
            repository = repository_of(read_payload(body))
        except StokerError as error:
            raise _RefusedError(400, error.message, error.hint) from None
        if not repository and (name == "ping" or name not in EVENTS):
            return JSONResponse({"status": "ignored"})
        if repository not in self._service.repositories:
            hint = f'add [repos."{repository or "OWNER/NAME"}"] to the configuration'
            raise _RefusedError(404, f"the repository '{repository}' is not served here", hint)
        if self._secrets.get(repository) != secret:
            raise _RefusedError(401, f"the signature was not made with the secret of {repository}")
        try:
            is_new = await self._service.inbox.accept(Delivery(delivery, name, body))
        except (sqlite3.DatabaseError, OSError) as error:
            log.error("cannot store the delivery %s: %s", delivery, error)
            raise _RefusedError(503, f"the event cannot be stored: {error}", "send it again") from None
        status = 202 if is_new and name != "ping" else 200
        return JSONResponse({"status": "accepted" if is_new else "duplicate", "delivery": delivery}, status)
