"""Trades the configured credentials for a token of the service behind scale sets, which is not the REST API."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from msgspec import Struct

from stoker.github.access import GitHubAccess
from stoker.github.client import GitHubReply, is_loopback
from stoker.github.errors import GitHubRefusedError
from stoker.github.rate_limits import github_time
from stoker.github.scale_sets.messages import Text, read_reply
from stoker.github.scale_sets.target import Target
from stoker.retry import RetryRule, retry

_RENEWAL_MARGIN = 60
_NEW_TOKEN_RETRIES = RetryRule((GitHubRefusedError,), tries=4)
"""The service can refuse a registration token that it has not yet heard of."""


class _RegistrationToken(Struct):
    token: Text


class _Connection(Struct):
    url: Text
    token: Text


def service_url(reply: GitHubReply, text: str) -> httpx.URL:
    """Return an address that a reply names, if a token may be sent there."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    is_private = url.scheme == "https" or (url.scheme == "http" and is_loopback(url.host))
    if not (is_private and url.host and (url.port or 0) < 65_536):
        raise reply.malformed("it names no https:// address")
    return url


def _lifetime(reply: GitHubReply, token: str) -> float:
    """Return the seconds that a token has left, by GitHub's clock."""
    import jwt  # slow to load

    try:
        expires_at = float(jwt.decode(token, options={"verify_signature": False})["exp"])
    except (jwt.InvalidTokenError, KeyError, TypeError, ValueError):
        raise reply.malformed("its token does not say when it expires") from None
    return expires_at - github_time(reply.headers)


def _permission_hint(access: GitHubAccess, target: Target) -> str:
    if target.repository:
        permission, scope = "the repository permission 'Administration: read and write'", "repo"
    else:
        permission, scope = "the organisation permission 'Self-hosted runners: read and write'", "admin:org"
    if access.app:
        return f"give the App {permission}, and accept that in its installation on {target.name}"
    return f"check that {target.url} exists, and that the token has {permission}, or if classic the scope '{scope}'"


@contextmanager
def explaining_refusals(access: GitHubAccess, target: Target) -> Iterator[None]:
    """Say what the credentials lack, if the REST API refuses them in the block.

    GitHub answers 404 for what they may not see. That gets the code 403, so that nobody takes a runner to be gone.
    """
    try:
        yield
    except GitHubRefusedError as error:
        if error.code == 401:
            error.hint = error.hint or "check the credentials in [github]"
        error.hint = error.hint or _permission_hint(access, target)
        if error.code == 404:
            error.code = 403
        raise


class ServiceLogin:
    """The service's address for one target, and a token that is renewed before it expires."""

    def __init__(self, access: GitHubAccess, target: Target) -> None:
        self._access = access
        self._target = target
        self._lock = asyncio.Lock()
        self._url = httpx.URL()
        self._token = ""
        self._renew_at = 0.0

    async def current(self, rejected: str = "") -> tuple[httpx.URL, str]:
        """Return the address and a token, which is a new one if the last is `rejected`."""
        async with self._lock:
            if self._token == rejected or time.monotonic() >= self._renew_at:
                with explaining_refusals(self._access, self._target):
                    await self._log_in()
            return self._url, self._token

    async def _log_in(self) -> None:
        client, target = self._access.client, self._target
        path = "actions/runners/registration-token"
        reply = await self._access.send(target.name, "POST", path, permissions=target.permissions)
        token = reply.decode(_RegistrationToken).token

        async def register() -> GitHubReply:
            url, body = client.url("actions/runner-registration"), {"url": target.url, "runner_event": "register"}
            account = f"registration for {target.name}"
            return await client.send("POST", url, token, account, body=body, scheme="RemoteAuth", headers={})

        reply = await retry(register, _NEW_TOKEN_RETRIES)
        connection = read_reply(reply, _Connection)
        service, lifetime = service_url(reply, connection.url), _lifetime(reply, connection.token)
        self._url, self._token = service, connection.token
        self._renew_at = time.monotonic() + lifetime - _RENEWAL_MARGIN
