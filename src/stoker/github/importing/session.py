"""Lets the importer make blocking requests, which wait for rate limits and are retried after failures."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import IO, Self

import httpx

from stoker.errors import MachineError
from stoker.github.client import Body, GitHubClient, GitHubReply, Query, check_token
from stoker.github.errors import GitHubServerError, GitHubUnavailableError, RateLimitError
from stoker.github.rate_limits import Pause
from stoker.retry import RetryRule, retry

TRIES = 6
_RETRY_RULES = RetryRule((RateLimitError,), TRIES), RetryRule((GitHubUnavailableError,), TRIES)
"""Refusals for a rate limit are counted apart from other failures."""
_TIMEOUT = 60
_MAX_PAGE_BYTES = 32 * 1024 * 1024
_ACCOUNT = "token"


async def _next_page(pages: AsyncIterator[GitHubReply]) -> GitHubReply | None:
    return await anext(pages, None)


class ImportSession:
    """Runs a `GitHubClient` on an event loop of its own, with one token and one request at a time."""

    def __init__(self, api: str, token: str, wait: Callable[[Pause], Awaitable[None]]) -> None:
        """`wait` sleeps through a pause, or raises to give up. The token may be empty."""
        self.has_token = bool(token)
        self._client = GitHubClient(api, _TIMEOUT, self.has_token, quota_from_errors=True)
        check_token(token)
        self.api = self._client.api
        self.requests = 0
        self._token = token
        self._wait = wait
        self._rate_limit = self._client.rate_limits[_ACCOUNT]
        self._runner = asyncio.Runner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._runner:
            self._runner.run(self._client.close())

    def pages(self, path: str, query: Query, kind: type[Body]) -> Iterator[Body]:
        pages = self._client.pages(self._client.url(path, query), self._get)
        while reply := self._runner.run(_next_page(pages)):
            yield reply.decode(kind)

    def download(self, path: str, file: IO[bytes], max_bytes: int) -> None:
        self._runner.run(self._get(self._client.url(path), max_bytes, file))

    async def _get(
        self, url: httpx.URL, max_bytes: int = _MAX_PAGE_BYTES, file: IO[bytes] | None = None
    ) -> GitHubReply:
        async def get_once() -> GitHubReply:
            if pause := self._rate_limit.current_pause():
                await self._wait(pause)
                self._rate_limit.end_pause()
            self.requests += 1
            return await self._client.send("GET", url, self._token, _ACCOUNT, max_bytes=max_bytes, file=file)

        self._rate_limit.refusals = 0
        try:
            return await retry(get_once, *_RETRY_RULES, wait=self._wait_after_failure)
        except RateLimitError as error:
            raise MachineError(f"GitHub still answers {error.answer}", "try again later") from None
        except GitHubUnavailableError as error:
            error.hint = "try again later"
            raise

    async def _wait_after_failure(self, seconds: float, error: Exception) -> None:
        if isinstance(error, RateLimitError):  # the next try waits for as long as the limit requires
            return
        if isinstance(error, GitHubServerError) and error.retry_after is not None:
            seconds = error.retry_after
        await self._wait(Pause(seconds, str(error), is_rate_limit=False))
