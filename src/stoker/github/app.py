"""A GitHub App, and the installation tokens that it creates for single repositories.

Where a method takes a repository, an organisation's name stands for the organisation's own settings.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path

import httpx
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from msgspec import Struct

from stoker.errors import StokerError
from stoker.files import read_text
from stoker.github.client import GitHubClient, GitHubReply
from stoker.github.errors import GitHubRefusedError
from stoker.github.rate_limits import github_time

_LEVELS = ("none", "read", "write", "admin")
_INSTALLATION_TTL = 300
"""Seconds for which an installation and its permissions are cached."""
_RENEWAL_MARGIN = 600
"""A token with fewer seconds left is renewed, so that it does not expire during a long fetch."""

Permissions = Mapping[str, str]


class AppInstallation(Struct, frozen=True):
    """The App's installation on a repository, with the permissions that were granted there."""

    id: int
    app_slug: str
    permissions: dict[str, str]


class _CreatedToken(Struct):
    token: str
    expires_at: datetime


class InstallationToken(Struct, frozen=True):
    """A token for one repository, and when to replace it."""

    text: str
    installation: int
    renew_at: float
    renew_at_monotonic: float
    lifetime: float = 0
    """For how many seconds it was valid when it was created."""

    def __repr__(self) -> str:
        return f"InstallationToken(installation={self.installation})"

    @property
    def needs_renewal(self) -> bool:
        """Both clocks count: the wall clock can be set back, and the monotonic one stops while the machine sleeps."""
        return self.renew_at < time.time() or self.renew_at_monotonic < time.monotonic()


def api_path(repository: str) -> str:
    """Return where the REST API has a repository, or an organisation if the name has no slash."""
    return f"repos/{repository}" if "/" in repository else f"orgs/{repository}"


def _grantable_permissions(wanted: Permissions, granted: Permissions) -> dict[str, str]:
    """Limit a workflow's permissions to those granted, and spell them as an App does.

    The result is never empty, since GitHub would take that to mean all that is granted.
    """
    result = {}
    for workflow_name, wanted_level in wanted.items():
        name = workflow_name.replace("-", "_")
        level = min(wanted_level, granted.get(name, "none"), key=_LEVELS.index)
        if level != "none":
            result[name] = level
    return result | {"metadata": "read"}


def missing_permissions(wanted: Permissions, granted: Permissions) -> list[str]:
    """Return the wanted permissions that are not granted, as a workflow would write them."""
    given = _grantable_permissions(wanted, granted)
    return [f"{name}: {level}" for name, level in wanted.items() if given.get(name.replace("-", "_"), "none") != level]


def read_private_key(path: Path) -> RSAPrivateKey:
    try:
        key = load_pem_private_key(read_text(path).encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, RSAPrivateKey):
        raise StokerError(f"{path} is not the private key of a GitHub App", "name the .pem file that GitHub gave you")
    return key


class GitHubApp:
    """Sends requests that are signed with the App's key, and creates and caches installation tokens."""

    def __init__(self, client: GitHubClient, app_id: int, key: RSAPrivateKey) -> None:
        self.id = app_id
        self.slug = ""
        """Empty until GitHub has described an installation."""
        self._client = client
        self._key = key
        self._installations: dict[str, tuple[float, AppInstallation]] = {}
        self._tokens: dict[tuple[str, str], InstallationToken] = {}
        self._renewal_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def _create_jwt(self) -> str:
        """GitHub allows ten minutes of validity. These times leave room for a clock that is off either way."""
        import jwt  # slow to load, and a service without an App never needs it

        now = int(time.time())
        return jwt.encode({"iat": now - 240, "exp": now + 300, "iss": str(self.id)}, self._key, "RS256")

    async def _send(self, method: str, url: httpx.URL, body: object = None) -> GitHubReply:
        return await self._client.send(method, url, self._create_jwt(), "app", body=body)

    async def send(self, method: str, path: str, body: object = None) -> GitHubReply:
        return await self._send(method, self._client.url(path), body)

    def pages(self, path: str) -> AsyncIterator[GitHubReply]:
        return self._client.pages(self._client.url(path, {"per_page": 100}), partial(self._send, "GET"))

    async def installation(self, repository: str) -> AppInstallation:
        expires_at, cached = self._installations.get(repository, (0, None))
        if cached and expires_at >= time.monotonic():
            return cached
        try:
            reply = await self.send("GET", f"{api_path(repository)}/installation")
        except GitHubRefusedError as error:
            error.hint = {
                401: "check app_id and private_key_file in [github], and this machine's clock",
                404: f"install the App on {repository}",
            }.get(error.code, "")
            raise
        installation = reply.decode(AppInstallation)
        self._installations[repository] = time.monotonic() + _INSTALLATION_TTL, installation
        self.slug = installation.app_slug
        return installation

    async def create_token(self, repository: str, wanted: Permissions) -> InstallationToken:
        """Create a token for that repository alone, with as much of `wanted` as the installation has."""
        try:
            return await self._request_token(repository, wanted)
        except GitHubRefusedError:  # the App may have been installed again, or have lost a permission
            if not self._installations.pop(repository, None):
                raise
            return await self._request_token(repository, wanted)

    async def _request_token(self, repository: str, wanted: Permissions) -> InstallationToken:
        installation = await self.installation(repository)
        scope: dict[str, object] = {"permissions": wanted}
        if name := repository.partition("/")[2]:
            scope = {"repositories": [name], "permissions": _grantable_permissions(wanted, installation.permissions)}
        reply = await self.send("POST", f"app/installations/{installation.id}/access_tokens", scope)
        created = reply.decode(_CreatedToken)
        lifetime = max(1, created.expires_at.timestamp() - github_time(reply.headers))
        usable_for = lifetime - _RENEWAL_MARGIN
        return InstallationToken(
            created.token, installation.id, time.time() + usable_for, time.monotonic() + usable_for, lifetime
        )

    async def cached_token(self, repository: str, wanted: Permissions) -> InstallationToken:
        """Return a token that all callers share until it needs renewal."""
        key = repository, repr(wanted)
        async with self._renewal_locks[repository]:
            if key not in self._tokens or self._tokens[key].needs_renewal:
                self._tokens[key] = await self.create_token(repository, wanted)
        return self._tokens[key]

    def clear_cache(self, repository: str) -> None:
        """Drop a repository's tokens, which no longer work, or lack a permission that may have been granted since."""
        self._installations.pop(repository, None)
        self._tokens = {key: token for key, token in self._tokens.items() if key[0] != repository}
