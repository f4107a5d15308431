"""The five requests that Stoker makes of Vast.ai. All but the one that rents are repeated where that may help."""

import asyncio
import hashlib
import ipaddress
import math
import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

import httpx
import msgspec
from msgspec import Struct

from stoker import __version__
from stoker.errors import MachineError, StokerError
from stoker.retry import RetryRule, retry
from stoker.wording import one_line

SERVICE = "https://console.vast.ai"
_TRIES = 5
_UNSENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)

Reply = TypeVar("Reply")


class VastError(MachineError):
    """A request to Vast.ai failed."""


class UnclearError(VastError):
    """Vast.ai may have carried out the request, or may still do so."""


class BusyError(VastError):
    """The request was not carried out, but may succeed later."""


class RefusedError(VastError):
    """The request was not carried out."""

    def __init__(self, code: int, explanation: str, hint: str = "") -> None:
        super().__init__(f"Vast.ai answered {code}: {explanation}", hint)
        self.code = code
        self.is_offer_gone = code in (404, 410) or "no_such_ask" in explanation


class Offer(Struct, frozen=True):
    id: int
    machine_id: int
    gpu_name: str
    num_gpus: int
    dph_total: float
    gpu_arch: str | None = None
    compute_cap: int | None = None

    @property
    def machine(self) -> str:
        return f"vast-{self.machine_id}"

    @property
    def hardware(self) -> str:
        return one_line(f"{self.num_gpus} x {self.gpu_name}")


class InstanceInfo(Struct, frozen=True):
    """An instance as Vast.ai lists it."""

    id: int
    label: str | None = None
    actual_status: str | None = None
    status_msg: str | None = None
    dph_total: float | None = None
    public_ipaddr: str | None = None
    ports: Any = None
    ssh_host: str | None = None
    ssh_port: int | None = None

    @property
    def addresses(self) -> list[tuple[str, int]]:
        """The addresses of its sshd: the direct one first, then the one through Vast.ai's proxy."""
        found = [(self.ssh_host, self.ssh_port)]
        with suppress(LookupError, TypeError, ValueError):
            found.insert(0, (self.public_ipaddr, int(self.ports["22/tcp"][0]["HostPort"])))
        named = ((host.strip(), port) for host, port in found if host and port)
        return [(host, port) for host, port in named if re.fullmatch(r"\w[\w.:-]*", host, re.ASCII)]


class _Offers(Struct):
    offers: list[dict[str, Any]]


class _Created(Struct):
    new_contract: int


class _Page(Struct):
    instances: list[InstanceInfo]
    next_token: str | None = None


class _ReplyStatus(Struct):
    success: bool | None = None
    error: Any = None
    msg: Any = None
    message: Any = None
    detail: Any = None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _address() -> str:
    text = (os.environ.get("VAST_URL") or SERVICE).rstrip("/")
    with suppress(httpx.InvalidURL):
        url = httpx.URL(text)
        is_safe = url.scheme == "https" or (url.scheme == "http" and _is_loopback(url.host))
        if is_safe and url.host and (url.port or 0) < 65_536 and not (url.userinfo or url.query or url.fragment):
            return text
    raise StokerError("VAST_URL is not a safe address for an API key", "unset it, or give a plain https:// address")


class VastClient:
    """Calls Vast.ai's API with one key, within its rate limits."""

    def __init__(self, key_env: str, interval: float) -> None:
        self.key = os.environ.get(key_env, "").strip()
        if not re.fullmatch(r"[!-~]+", self.key):
            problem = "holds a character that no key has" if self.key else "is not set"
            raise MachineError(f"{key_env} {problem}", "set it to an API key of your Vast.ai account")
        self.url = _address()
        self.account = hashlib.sha256(f"{self.url} {self.key}".encode()).hexdigest()[:16]
        self.interval = interval
        self._key_env = key_env
        self._turns: dict[str, float] = defaultdict(lambda: -math.inf)
        self._listing = asyncio.Lock()
        self._listed: tuple[float, list[InstanceInfo]] = -math.inf, []
        headers = {"Authorization": f"Bearer {self.key}", "User-Agent": f"stoker/{__version__}"}
        try:
            # On a kept connection that has died, there is no telling whether a request arrived.
            limits = httpx.Limits(max_keepalive_connections=0)
            self._http = httpx.AsyncClient(base_url=self.url, headers=headers, limits=limits, timeout=15)
        except (ValueError, ImportError, OSError, httpx.InvalidURL) as error:
            raise StokerError(f"cannot set up HTTP: {error}", "check HTTPS_PROXY and SSL_CERT_FILE") from None

    async def wait_for_rate_limit(self, kind: str) -> None:
        """Wait out the interval that Vast.ai requires between two requests of one kind."""
        now = time.monotonic()
        self._turns[kind] = turn = max(now, self._turns[kind] + self.interval)
        await asyncio.sleep(turn - now)

    async def _request_once(self, method: str, path: str, kind: type[Reply], **request: Any) -> Reply:
        try:
            async with asyncio.timeout(60):
                reply = await self._http.request(method, path, **request)
        except _UNSENT as error:
            raise BusyError(f"cannot reach {self.url}: {str(error) or 'it timed out'}", "check the network") from None
        except (httpx.HTTPError, TimeoutError) as error:
            raise UnclearError(f"Vast.ai did not answer: {str(error) or 'it timed out'}") from None
        code, outcome = reply.status_code, _ReplyStatus()
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            outcome = msgspec.json.decode(reply.content, type=_ReplyStatus)
        words = [str(part) for part in (outcome.error, outcome.msg or outcome.message or outcome.detail) if part]
        explanation = one_line(": ".join(words).replace(self.key, "***"))[:300] or reply.reason_phrase
        if code == 429 and outcome.error != "search_quota_exceeded":
            raise BusyError(f"Vast.ai answered 429: {explanation}", "raise 'interval', if others use this key too")
        if (400 <= code < 500 and code != 408) or (code == 200 and outcome.success is False):
            raise RefusedError(code, explanation, self._hint_for(code, explanation))
        if code != 200:
            raise UnclearError(f"Vast.ai answered {code}: {explanation}")
        try:
            return msgspec.json.decode(reply.content, type=kind, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise UnclearError(f"Vast.ai's answer cannot be read: {error}") from None

    def _hint_for(self, code: int, explanation: str) -> str:
        if "no_ssh_key_for_vm" in explanation:
            return "it rents VMs only to an account that has an SSH key, so add any"
        return f"check the key in {self._key_env}" if code in (401, 403) or "user key" in explanation else ""

    async def _request(self, name: str, method: str, path: str, kind: type[Reply], **request: Any) -> Reply:
        """Make a request that is safe to repeat, and repeat it if Vast.ai is busy or its answer is unclear."""
        try_numbers = count(1)

        async def request_in_turn() -> Reply:
            if next(try_numbers) < _TRIES:  # the last try follows the longest pause, and does not queue again
                await self.wait_for_rate_limit(name)
            return await self._request_once(method, path, kind, **request)

        return await retry(request_in_turn, RetryRule((BusyError, UnclearError), _TRIES, first_pause=self.interval))

    async def search(self, query: dict[str, Any]) -> list[Offer]:
        offers = []
        for row in (await self._request("search", "POST", "/api/v0/bundles/", _Offers, json=query)).offers:
            with suppress(msgspec.ValidationError):
                offers.append(msgspec.convert(row, Offer))
        return [offer for offer in offers if offer.dph_total > 0]

    async def create(self, offer: Offer, body: dict[str, Any]) -> int:
        """Rent an offer, with no wait and no retry. After UnclearError there may be an instance with the label."""
        return (await self._request_once("PUT", f"/api/v0/asks/{offer.id}/", _Created, json=body)).new_contract

    async def attach_key(self, instance: int, public_key: str) -> None:
        await self._request(
            "attach", "POST", f"/api/v0/instances/{instance}/ssh/", _ReplyStatus, json={"ssh_key": public_key}
        )

    async def destroy(self, instance: int) -> None:
        """Ask for an instance to be destroyed. Only `instances` tells whether it is gone."""
        await self._request("destroy", "DELETE", f"/api/v0/instances/{instance}/", _ReplyStatus, json={})

    async def instances(self) -> list[InstanceInfo]:
        """Return the account's instances, as listed after this call began. Concurrent callers share one list."""
        asked = time.monotonic()
        async with self._listing:
            if self._listed[0] < asked:
                await asyncio.sleep(self._turns["list"] + self.interval - time.monotonic())
                self._listed = time.monotonic(), await self._list()
            return self._listed[1]

    async def _list(self) -> list[InstanceInfo]:
        found: dict[int, InstanceInfo] = {}
        query = {"limit": "25", "select_filters": "{}", "order_by": '[{"col": "id", "dir": "asc"}]'}
        while True:
            page, before = await self._request("list", "GET", "/api/v1/instances/", _Page, params=query), len(found)
            found |= ((instance.id, instance) for instance in page.instances)
            if not page.next_token:
                return list(found.values())
            if len(found) == before:
                raise UnclearError("Vast.ai's list of instances does not end")
            query["after_token"] = page.next_token

    async def close(self) -> None:
        await self._http.aclose()
