"""The GitHub tokens that the service gives to jobs and to git."""

import asyncio
import base64
import logging
import os
import time
from collections import deque
from functools import partial
from itertools import count

from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.github.access import GitHubAccess
from stoker.github.app import GitHubApp, Permissions, missing_permissions
from stoker.github.errors import GitHubRefusedError, GitHubUnavailableError
from stoker.protocol.job_api import JobToken
from stoker.retry import RetryRule, backoff, retry

_CREATE_RETRIES = RetryRule((GitHubUnavailableError,), tries=4, longest_pause=2)
_LIFETIME = 3600

log = logging.getLogger(__name__)


class GitHubTokens:
    """Creates tokens for jobs and for fetching, and revokes a job's token when the job ends."""

    def __init__(self, access: GitHubAccess, settings: Settings) -> None:
        self._access = access
        self._settings = settings
        self._to_revoke: deque[tuple[str, float]] = deque()
        self._wake_up = asyncio.Event()
        self._warned: set[tuple[str, ...]] = set()

    async def for_job(self, repository: str, permissions: Permissions | None, untrusted: bool) -> JobToken:
        config, app = self._settings.github, self._access.app
        if not app:
            return JobToken(self._access.plain_token if config.share_token and not untrusted else "")
        wanted = config.default_permissions if permissions is None else permissions
        if untrusted:
            wanted = {name: "read" for name, level in wanted.items() if level != "none"}
        create = partial(self._create_token, app, repository, wanted, permissions is not None)
        return await retry(create, _CREATE_RETRIES)

    async def _create_token(self, app: GitHubApp, repository: str, wanted: Permissions, is_asked_for: bool) -> JobToken:
        """Create a job's token. Missing permissions are logged once, because the job would only see a 403."""
        missing = missing_permissions(wanted, (await app.installation(repository)).permissions) if is_asked_for else []
        if missing and (repository, *missing) not in self._warned:
            self._warned.add((repository, *missing))
            log.warning("%s: a job asks for '%s', which the App does not have", repository, "', '".join(missing))
        token = await app.create_token(repository, wanted)
        return JobToken(token.text, token.lifetime)

    async def git_env(self, repository: str) -> dict[str, str]:
        """Return the variables that make git send a token, to GitHub's host and no other."""
        host = f"{self._settings.github.server_url}/"
        if not self._settings.repository_url(repository).lower().startswith(host.lower()):
            return {}
        try:
            token = await self._access.token_for_git(repository)
        except StokerError as error:
            log.warning("fetching %s without a token: %s", repository, error)
            return {}
        login = base64.b64encode(f"x-access-token:{token}".encode()).decode()
        index = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        return {
            "GIT_CONFIG_COUNT": str(index + 1),
            f"GIT_CONFIG_KEY_{index}": f"http.{host}.extraheader",
            f"GIT_CONFIG_VALUE_{index}": f"Authorization: Basic {login}",
        }

    def revoke(self, token: str) -> None:
        if token and self._access.app:
            self._to_revoke.append((token, time.time() + _LIFETIME))
            self._wake_up.set()

    async def revoke_all(self) -> bool:
        """Revoke the tokens of ended jobs. Return False if GitHub could not be reached for them all."""
        client = self._access.client
        while self._to_revoke:
            token, expiry = self._to_revoke[0]
            try:
                if time.time() < expiry:
                    await client.send("DELETE", client.url("installation/token"), token, "jobs")
            except GitHubRefusedError:  # it has expired, or the job has revoked it
                pass
            except StokerError:
                return False
            self._to_revoke.popleft()
        return True

    async def run(self) -> None:
        while await self._wake_up.wait():
            self._wake_up.clear()
            for failures in count(1):
                if await self.revoke_all():
                    break
                await asyncio.sleep(backoff(failures, 30))
