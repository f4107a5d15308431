"""A GitHub App, and the tokens that it has made for single repositories."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

import httpx
import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from msgspec import Struct

from stoker.errors import StokerError
from stoker.files import read_text
from stoker.github import limits
from stoker.github.calls import Calls, read
from stoker.github.client import RefusedError

_LEVELS = ("none", "read", "write", "admin")
_REMEMBERED = 300
"""Seconds for which an installation's permissions are taken as known."""
_MARGIN = 600
"""A token with fewer seconds left is renewed: a long fetch must not outlast it."""

Permissions = Mapping[str, str]


class Installation(Struct, frozen=True):
    id: int
    app_slug: str
    permissions: dict[str, str]


class _Minted(Struct):
    token: str
    expires_at: datetime


class Token(Struct, frozen=True):
    text: str
    installation: int
    renew_at: float
    renew_at_monotonic: float

    @property
    def is_nearly_spent(self) -> bool:
        """By either clock: the wall clock can be set back, and the monotonic one stops while the machine sleeps."""
        return self.renew_at < time.time() or self.renew_at_monotonic < time.monotonic()


def narrowed(wanted: Permissions, granted: Permissions) -> dict[str, str]:
    """From a workflow's spelling to an App's. Never empty, since GitHub would take that for all that is granted."""
    named = ((name.replace("-", "_"), level) for name, level in wanted.items())
    levels = {name: min(level, granted.get(name, "none"), key=_LEVELS.index) for name, level in named}
    return {name: level for name, level in levels.items() if level != "none"} | {"metadata": "read"}


def lacking(wanted: Permissions, granted: Permissions) -> list[str]:
    """As a workflow would write them."""
    given = narrowed(wanted, granted)
    return [f"{name}: {level}" for name, level in wanted.items() if given.get(name.replace("-", "_"), "none") != level]


def read_key(path: Path) -> RSAPrivateKey:
    try:
        key = load_pem_private_key(read_text(path).encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, RSAPrivateKey):
        raise StokerError(f"{path} is not the private key of a GitHub App", "name the .pem file that GitHub gave you")
    return key


class App:
    def __init__(self, calls: Calls, app_id: int, key: RSAPrivateKey) -> None:
        self.id = app_id
        self.slug = ""
        """Known once GitHub has described an installation."""
        self._calls = calls
        self._key = key
        self._installations: dict[str, tuple[float, Installation]] = {}
        self._tokens: dict[tuple[str, str], Token] = {}
        self._renewing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def _signed(self) -> str:
        """GitHub allows ten minutes. These leave room for a clock that is off either way."""
        now = int(time.time())
        return jwt.encode({"iat": now - 240, "exp": now + 300, "iss": str(self.id)}, self._key, "RS256")

    async def send(
        self, method: str, path: str, body: object = None, query: Mapping[str, str | int] | None = None
    ) -> httpx.Response:
        return await self._calls.send(method, path, self._signed(), "app", body, query)

    async def installation(self, repository: str) -> Installation:
        if repository not in self._installations or self._installations[repository][0] < time.monotonic():
            try:
                reply = await self.send("GET", f"repos/{repository}/installation")
            except RefusedError as error:
                error.hint = {
                    401: "check app_id and private_key_file in [github], and this machine's clock",
                    404: f"install the App on {repository}",
                }.get(error.code, "")
                raise
            found = read(reply, Installation)
            self._installations[repository], self.slug = (time.monotonic() + _REMEMBERED, found), found.app_slug
        return self._installations[repository][1]

    async def mint(self, repository: str, wanted: Permissions) -> Token:
        """For that repository alone, with as much of `wanted` as the installation has."""
        try:
            return await self._mint(repository, wanted)
        except RefusedError:  # the App may have been installed anew, or have lost a permission
            if not self._installations.pop(repository, None):
                raise
            return await self._mint(repository, wanted)

    async def _mint(self, repository: str, wanted: Permissions) -> Token:
        installation = await self.installation(repository)
        path = f"app/installations/{installation.id}/access_tokens"
        scope = {
            "repositories": [repository.partition("/")[2]],
            "permissions": narrowed(wanted, installation.permissions),
        }
        reply = await self.send("POST", path, scope)
        minted, now = read(reply, _Minted), time.time()
        lifetime = minted.expires_at.timestamp() - limits.clock(reply.headers, now)
        return Token(minted.token, installation.id, now + lifetime - _MARGIN, time.monotonic() + lifetime - _MARGIN)

    async def shared(self, repository: str, wanted: Permissions) -> Token:
        """The same for all callers, until it is nearly spent."""
        key = repository, repr(wanted)
        async with self._renewing[repository]:
            if key not in self._tokens or self._tokens[key].is_nearly_spent:
                self._tokens[key] = await self.mint(repository, wanted)
        return self._tokens[key]

    def forget(self, repository: str) -> None:
        """Its tokens no longer work, or lack a permission that may have been granted since."""
        self._installations.pop(repository, None)
        self._tokens = {key: token for key, token in self._tokens.items() if key[0] != repository}
