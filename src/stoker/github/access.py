"""The service's own access to repositories, as a GitHub App or with a plain token."""

import os
from collections.abc import AsyncIterator
from pathlib import Path

import httpx

from stoker.config.github import GitHubConfig
from stoker.errors import StokerError, suggest
from stoker.github.app import GitHubApp, Permissions, api_path, read_private_key
from stoker.github.client import GitHubClient, GitHubReply, Query, check_token
from stoker.github.errors import GitHubRefusedError
from stoker.workflow.grammar import PERMISSIONS

SERVICE_PERMISSIONS = {"checks": "write", "contents": "read", "pull-requests": "read"}
_FETCH_PERMISSIONS = {"contents": "read"}
_TIMEOUT = 20
"""GitHub itself gives up on a request after 10 seconds."""


def _check_config(config: GitHubConfig) -> None:
    if bool(config.app_id) != bool(config.private_key_file):
        raise StokerError("[github] needs both 'app_id' and 'private_key_file'", "the App's settings page has them")
    if config.app_id and config.token_env:
        raise StokerError("[github] names both an App and a token", "remove 'token_env'")
    if config.share_token and not config.token_env:
        raise StokerError("'share_token' in [github] needs 'token_env'", "remove it: an App makes tokens for jobs")
    for name in config.default_permissions.keys() - PERMISSIONS.keys():
        raise StokerError(f"unknown permission '{name}' in [github] default_permissions", suggest(name, PERMISSIONS))


def open_access(config: GitHubConfig) -> "GitHubAccess | None":
    """Check the configuration, and load its credentials. Return None if it has none."""
    _check_config(config)
    return GitHubAccess(config) if config.app_id or config.token_env else None


class GitHubAccess:
    """Sends requests about a repository with the configured credentials. Paths are relative to the repository.

    An organisation's name can stand in place of a repository's. `permissions` is what the App's token asks for.
    """

    def __init__(self, config: GitHubConfig) -> None:
        self.plain_token = os.environ.get(config.token_env, "").strip()
        if config.token_env and not self.plain_token:
            raise StokerError(f"{config.token_env} is not set, which [github] names as 'token_env'", "set it")
        check_token(self.plain_token)
        self.client = GitHubClient(config.api, _TIMEOUT)
        self.app = None
        if config.app_id:
            key = read_private_key(Path(config.private_key_file).expanduser())
            self.app = GitHubApp(self.client, config.app_id, key)

    async def token_for_git(self, repository: str) -> str:
        if not self.app:
            return self.plain_token
        return (await self.app.cached_token(repository, _FETCH_PERMISSIONS)).text

    async def send(
        self,
        repository: str,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        *,
        permissions: Permissions = SERVICE_PERMISSIONS,
    ) -> GitHubReply:
        url = self.client.url(f"{api_path(repository)}/{path}", query)
        return await self._send(repository, permissions, method, url, body)

    def pages(
        self,
        repository: str,
        path: str,
        query: Query | None = None,
        etag: str = "",
        *,
        permissions: Permissions = SERVICE_PERMISSIONS,
    ) -> AsyncIterator[GitHubReply]:
        """Yield each page of a list, or none at all if the first page still has that `etag`."""
        first = self.client.url(f"{api_path(repository)}/{path}", {**(query or {}), "per_page": 100, "page": 1})

        async def get(url: httpx.URL) -> GitHubReply:
            return await self._send(repository, permissions, "GET", url, etag=etag if url == first else "")

        return self.client.pages(first, get)

    async def _send(
        self,
        repository: str,
        permissions: Permissions,
        method: str,
        url: httpx.URL,
        body: object = None,
        etag: str = "",
    ) -> GitHubReply:
        """Send a request. If GitHub rejects the App's token, send it once more with a new one."""
        if not self.app:
            return await self.client.send(method, url, self.plain_token, "token", body=body, etag=etag)
        token = await self.app.cached_token(repository, permissions)
        try:
            return await self.client.send(method, url, token.text, str(token.installation), body=body, etag=etag)
        except GitHubRefusedError as error:
            if error.code not in (401, 403):
                raise
        self.app.clear_cache(repository)
        token = await self.app.cached_token(repository, permissions)
        return await self.client.send(method, url, token.text, str(token.installation), body=body, etag=etag)
