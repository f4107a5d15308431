"""The client for GitHub's REST API. It sends each request once, and never waits: its callers decide on retries."""

import codecs
import io
import ipaddress
import math
import os
import re
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import IO, TypeVar

import httpx
import msgspec
from msgspec import Struct

from stoker import __version__
from stoker.errors import StokerError
from stoker.github.errors import (
    GitHubRefusedError,
    GitHubServerError,
    GitHubUnavailableError,
    MalformedReplyError,
    RateLimitError,
    ReplyTooLargeError,
)
from stoker.github.rate_limits import RateLimit, retry_after

PUBLIC_API = "https://api.github.com"
ENTERPRISE_HINT = "GitHub Enterprise Server has its API at https://HOST/api/v3"
_HOST = re.compile(rb"(?:[\w:-]{1,63}(?:\.|$))+")
_COMMON_HEADERS = {"User-Agent": f"stoker/{__version__}"}
_REST_HEADERS = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}

Body = TypeVar("Body")
Query = Mapping[str, str | int]


class GitHubReply(Struct, frozen=True):
    """A successful reply. `url` is where it came from, after any redirects."""

    url: httpx.URL
    status: int
    headers: httpx.Headers
    content: bytes
    next_link: str | None
    is_unchanged: bool
    """The resource still has the ETag that the request named, so there is no content."""

    def decode(self, kind: type[Body]) -> Body:
        try:
            return msgspec.json.decode(self.content, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self.malformed(str(error)) from None

    def malformed(self, reason: str) -> MalformedReplyError:
        problem = f"{self.url.path} on {self.url.host} does not answer as GitHub does: {reason}"
        return MalformedReplyError(problem, f"check the address; {ENTERPRISE_HINT}")


class _ErrorBody(Struct):
    message: str | None = None
    errors: list[str | dict[str, object]] = []
    exception_type: str | None = msgspec.field(default=None, name="typeName")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def parse_api_url(api: str, has_token: bool) -> httpx.URL:
    try:
        url = httpx.URL(api.rstrip("/") + "/")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.userinfo:
        raise StokerError("the address of GitHub's API holds a login", "remove it, and set GITHUB_TOKEN")
    has_server = _HOST.fullmatch(url.raw_host) and (url.port or 0) < 65_536
    if url.scheme not in ("http", "https") or not has_server or url.query or url.fragment:
        raise StokerError(f"'{api}' is not the address of GitHub's API", ENTERPRISE_HINT)
    if has_token and url.scheme == "http" and not is_loopback(url.host):
        raise StokerError(f"the token would reach {url.host} unencrypted", "use an https:// address")
    return url


def check_token(token: str) -> None:
    if not re.fullmatch(r"[!-~]*", token):
        raise StokerError("the token holds a space or a character that no token has", "copy it again")


def _describe_cause(error: httpx.RequestError) -> str:
    """Return why a request failed. For a network error, httpx has the system's reason only among the causes."""
    cause: BaseException | None = error if isinstance(error, httpx.NetworkError) else None
    while cause and not isinstance(cause, ssl.SSLError):
        if isinstance(cause, OSError) and cause.errno and cause.errno > 0:
            return os.strerror(cause.errno)
        cause = cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__ or cause.__context__
    return str(error) or type(error).__name__


def _transport_error(error: httpx.RequestError) -> StokerError:
    host, cause = error.request.url.host, _describe_cause(error)
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        hint = "if it is signed by an authority of your own, name that one's file in SSL_CERT_FILE"
        return StokerError(f"cannot trust {host}: {cause}", hint)
    return GitHubUnavailableError(f"no whole answer from {host}: {cause}")


async def _read_refusal(response: httpx.Response, token: str) -> tuple[str, str]:
    """Return what an error response says is wrong, without the token, and the type of exception that it names."""
    content = await anext(response.aiter_bytes(65_536), b"")
    try:
        body = msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=_ErrorBody)
    except (msgspec.DecodeError, UnicodeDecodeError):
        body = _ErrorBody()
    parts = [body.message or response.reason_phrase]
    for detail in body.errors:
        parts.append(detail if isinstance(detail, str) else str(detail.get("message") or detail.get("field")))
    explanation = ": ".join(parts)
    if token:
        explanation = explanation.replace(token, "***")
    return explanation[:300], body.exception_type or ""


class GitHubClient:
    """Sends requests to one GitHub server, turns failures into typed errors, and tracks each account's rate limit."""

    def __init__(self, api: str, timeout: float, has_token: bool = True, quota_from_errors: bool = False) -> None:
        """With `quota_from_errors`, the remaining quota is also read from responses that are errors.

        That is wrong for tokens that expire: the response to a rejected token shows the quota of anonymous requests.
        """
        self.api = parse_api_url(api, has_token)
        self.rate_limits: defaultdict[str, RateLimit] = defaultdict(RateLimit)
        self._quota_from_errors = quota_from_errors
        self._timeout = timeout
        try:
            self._http = httpx.AsyncClient(headers=_COMMON_HEADERS, follow_redirects=True, max_redirects=5)
        except (ValueError, ImportError, OSError, httpx.InvalidURL) as error:
            raise StokerError(f"cannot set up HTTP: {error}", "check HTTPS_PROXY and SSL_CERT_FILE") from None

    async def close(self) -> None:
        await self._http.aclose()

    def url(self, path: str, query: Query | None = None) -> httpx.URL:
        url = self.api.join(path)
        return url.copy_with(params=query) if query else url

    async def send(
        self,
        method: str,
        url: httpx.URL,
        token: str,
        account: str,
        *,
        body: object = None,
        etag: str = "",
        max_bytes: float = math.inf,
        file: IO[bytes] | None = None,
        scheme: str = "Bearer",
        headers: Mapping[str, str] = _REST_HEADERS,
        held_for: float = 0,
    ) -> GitHubReply:
        """Send one request, unless the rate limit of `account` forbids it. The token may be empty.

        With `file`, the reply's content replaces the file's instead of being returned. `held_for` is how many seconds
        the server may hold the request before it answers, which is added to the time-out.
        """
        rate_limit = self.rate_limits[account]
        if pause := rate_limit.current_pause():
            raise RateLimitError(pause.reason, pause.seconds)
        check_token(token)
        headers, content = dict(headers), None
        if token:
            headers["Authorization"] = f"{scheme} {token}"  # httpx drops it from a redirect to another host or port
        if etag:
            headers["If-None-Match"] = etag
        if body is not None:
            headers["Content-Type"] = "application/json"
            content = msgspec.json.encode(body)
        buffer = io.BytesIO()
        output = file or buffer
        timeout = httpx.Timeout(self._timeout, read=self._timeout + held_for)
        try:
            async with self._http.stream(method, url, content=content, headers=headers, timeout=timeout) as response:
                is_unchanged = bool(etag) and response.status_code == 304
                succeeded = response.is_success or is_unchanged
                if succeeded or self._quota_from_errors:
                    for hop in (*response.history, response):
                        rate_limit.record_quota(hop.headers)
                if not succeeded:
                    raise await self._status_error(response, token, rate_limit)
                output.seek(0)
                output.truncate()
                async for chunk in response.aiter_bytes():
                    if output.tell() + len(chunk) > max_bytes:
                        raise ReplyTooLargeError(f"{url.copy_with(query=None)} gives more than {max_bytes} bytes")
                    output.write(chunk)
        except httpx.RequestError as error:
            raise _transport_error(error) from None
        rate_limit.refusals = 0
        next_link = response.links.get("next", {}).get("url")
        content = buffer.getvalue().removeprefix(codecs.BOM_UTF8)
        return GitHubReply(response.url, response.status_code, response.headers, content, next_link, is_unchanged)

    async def _status_error(self, response: httpx.Response, token: str, rate_limit: RateLimit) -> StokerError:
        code = response.status_code
        explanation, exception_type = await _read_refusal(response, token)
        is_from_api = _origin(response.url) == _origin(self.api)
        if is_from_api and (pause := rate_limit.record_refusal(code, response.headers, explanation)):
            return RateLimitError(pause.reason, pause.seconds, f"{code}: {explanation}")
        # A download is redirected to an address that is valid for a minute. Another try gets a new one.
        is_stale_redirect = bool(response.history) and not is_from_api and code in (401, 403)
        if code >= 500 or code in (408, 429) or is_stale_redirect:
            server = "GitHub" if is_from_api else response.url.host
            return GitHubServerError(f"{server} answered {code}: {explanation}", retry_after(response.headers))
        return GitHubRefusedError(code, explanation, exception_type)

    async def pages(
        self, url: httpx.URL, get: Callable[[httpx.URL], Awaitable[GitHubReply]]
    ) -> AsyncIterator[GitHubReply]:
        """Yield each page of a list, as fetched by `get`. A page that is unchanged ends the list."""
        visited = set()
        while url not in visited:
            visited.add(url)
            reply = await get(url)
            if reply.is_unchanged:
                return
            yield reply
            if reply.next_link is None:
                return
            # Use only the link's path and query, so that the token stays with this host whichever one the link names.
            url = self.api.copy_with(raw_path=url.join(reply.next_link).raw_path)
