"""The `/webhooks/github` endpoint, which checks the signature and replies once the event is on disk."""

import asyncio
import hashlib
import hmac
import logging
import os
import re
import sqlite3
from collections.abc import Container, Mapping
from pathlib import Path
from urllib.parse import unquote_to_bytes

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.files import read_text
from stoker.server.events.inbox import Delivery, WebhookInbox
from stoker.server.events.payloads import parse_payload, repository_name
from stoker.workflow.grammar import EVENTS

MAX_BODY = 25 * 1024 * 1024
"""GitHub's own limit on a webhook's size."""
_MAX_UNVERIFIED_BYTES = 8 * MAX_BODY
"""The limit on all bodies that are still arriving, whose signatures cannot be checked yet."""
_BODY_TIMEOUT = 30
_SIGNATURE = re.compile(r"sha256=([0-9a-fA-F]{64})")

log = logging.getLogger(__name__)


class _RejectedWebhookError(Exception):
    def __init__(self, status: int, message: str, hint: str = "") -> None:
        self.response = JSONResponse({"error": {"message": message, "hint": hint}}, status)


def _app_secrets(settings: Settings) -> dict[str, bytes]:
    """Return the secret of the App's webhook for each repository that uses it."""
    if not settings.github.webhook_secret_file:
        return {}
    path = Path(settings.github.webhook_secret_file).expanduser()
    if not (secret := read_text(path).strip().encode()):
        raise StokerError(
            f"{path}, the 'webhook_secret_file' of [github], is empty", "put the App's webhook secret there"
        )
    return {name.lower(): secret for name, entry in settings.repos.items() if settings.uses_app_webhook(entry)}


def read_webhook_secrets(settings: Settings, environment: Mapping[str, str]) -> dict[str, bytes]:
    """Return each repository's webhook secret."""
    variables = {name: entry.webhook_secret_env for name, entry in settings.repos.items() if entry.webhook_secret_env}
    for name, variable in variables.items():
        if not environment.get(variable):
            message = f'[repos."{name}"] takes its webhook secret from ${variable}, which is unset or empty'
            raise StokerError(message, "set it to the secret of the webhook, or drop 'webhook_secret_env' to poll")
    return _app_secrets(settings) | {
        name.lower(): os.fsencode(environment[variable]) for name, variable in variables.items()
    }


class WebhookEndpoint:
    """Verifies GitHub's webhooks, and hands them to the inbox."""

    def __init__(self, inbox: WebhookInbox, repository_names: Container[str], secrets: dict[str, bytes]) -> None:
        self._inbox = inbox
        self._repository_names = repository_names
        self._secrets = secrets
        self._unverified_bytes = 0

    async def post(self, request: Request) -> JSONResponse:
        try:
            return await self._accept(request)
        except _RejectedWebhookError as refused:
            return refused.response

    async def _read_body(self, request: Request) -> bytes:
        too_large = _RejectedWebhookError(413, f"the body is larger than {MAX_BODY >> 20} MiB")
        if int(request.headers.get("content-length") or 0) > MAX_BODY:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_TIMEOUT):
                async for chunk in request.stream():
                    body += chunk
                    self._unverified_bytes += len(chunk)
                    if len(body) > MAX_BODY:
                        raise too_large
                    if self._unverified_bytes > _MAX_UNVERIFIED_BYTES:
                        raise _RejectedWebhookError(503, "too many large bodies are arriving at once", "send it again")
        except (TimeoutError, ClientDisconnect):
            raise _RejectedWebhookError(408, f"the body did not arrive within {_BODY_TIMEOUT} seconds") from None
        finally:
            self._unverified_bytes -= len(body)
        return bytes(body)

    async def _read_signed_body(self, request: Request) -> tuple[bytes, bytes]:
        """Return the body and the secret that signed it. Nothing is parsed before this check."""
        hint = "give the webhook the secret that 'webhook_secret_file' or 'webhook_secret_env' names"
        if not (signature := _SIGNATURE.fullmatch(request.headers.get("x-hub-signature-256", ""))):
            raise _RejectedWebhookError(401, "there is no signature in X-Hub-Signature-256", hint)
        body = await self._read_body(request)
        for secret in set(self._secrets.values()):
            if hmac.compare_digest(hmac.digest(secret, body, "sha256"), bytes.fromhex(signature[1])):
                return body, secret
        raise _RejectedWebhookError(401, "the signature matches no repository's webhook secret", hint)

    async def _accept(self, request: Request) -> JSONResponse:
        body, secret = await self._read_signed_body(request)
        name = request.headers.get("x-github-event", "")
        delivery = request.headers.get("x-github-delivery") or hashlib.sha256(name.encode() + body).hexdigest()
        if not re.fullmatch(r"[a-z_0-9]{1,64}", name):
            raise _RejectedWebhookError(400, "X-GitHub-Event does not name an event")
        if len(delivery) > 200 or delivery.startswith("stoker:"):
            raise _RejectedWebhookError(400, "X-GitHub-Delivery is not a delivery's id")
        if body.startswith(b"payload="):
            body = unquote_to_bytes(body.removeprefix(b"payload=").partition(b"&")[0].replace(b"+", b" "))
        try:
            repository = repository_name(parse_payload(body))
        except StokerError as error:
            raise _RejectedWebhookError(400, error.message, error.hint) from None
        if not repository and (name == "ping" or name not in EVENTS):
            return JSONResponse({"status": "ignored"})
        if repository not in self._repository_names:
            hint = f'add [repos."{repository or "OWNER/NAME"}"] to the configuration'
            raise _RejectedWebhookError(404, f"the repository '{repository}' is not served here", hint)
        if self._secrets.get(repository) != secret:
            raise _RejectedWebhookError(401, f"the signature was not made with the secret of {repository}")
        try:
            is_new = await self._inbox.accept(Delivery(delivery, name, body))
        except (sqlite3.DatabaseError, OSError) as error:
            log.error("cannot store the delivery %s: %s", delivery, error)
            raise _RejectedWebhookError(503, f"the event cannot be stored: {error}", "send it again") from None
        status = 202 if is_new and name != "ping" else 200
        return JSONResponse({"status": "accepted" if is_new else "duplicate", "delivery": delivery}, status)
