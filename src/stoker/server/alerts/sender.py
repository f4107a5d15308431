"""Sends the outbox's alerts to one webhook, in order. No message or log line holds the URL, which is a secret."""

import asyncio
import html
import logging
import re
import time
from collections.abc import Mapping

import httpx

from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.retry import backoff
from stoker.store.service.alerts import AlertEntry, AlertOutbox
from stoker.wording import timestamp

_TIMEOUT = 30
_IDLE_INTERVAL = 0.5
_LONGEST_PAUSE = 300
_MAX_FAULTS = 300
"""With the longest pause between them, these tries take about a day."""
_TEMPORARY_REFUSALS = (408, 425, 429)

log = logging.getLogger(__name__)


def read_alert_urls(settings: Settings, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the URL of each webhook, by the name of its variable."""
    urls = {}
    for entry in settings.alerts:
        url = urls[entry.url_env] = environment.get(entry.url_env, "").strip()
        try:
            is_valid = httpx.URL(url).scheme in ("http", "https") and bool(httpx.URL(url).host)
        except (httpx.InvalidURL, ValueError):
            is_valid = False
        if not is_valid:
            problem = "does not hold an http or https URL" if url else "is unset or empty"
            message = f"[[alerts]] takes its URL from ${entry.url_env}, which {problem}"
            raise StokerError(message, "set it to the webhook's URL, in the service's environment")
    return urls


def _as_chat_text(text: str) -> str:
    """Keep names from making a link or a mention. Slack asks for these three escapes, and Mattermost acts on `@all`."""
    return re.sub(
        r"@(?=(?:all|channel|here|everyone)\b)", "@\N{WORD JOINER}", html.escape(text, quote=False), flags=re.I
    )


def alert_body(entry: AlertEntry, base_url: str) -> dict[str, object]:
    """Return a body that suits both kinds of receiver: a chat service shows `text`, and ignores the other keys."""
    url = base_url + entry.path
    return {
        "text": f"{_as_chat_text(entry.message)}\n{html.escape(url, quote=False)}",
        "id": entry.mark,
        "event": entry.event,
        "message": entry.message,
        "url": url,
        "time": timestamp(entry.created_at),
        **entry.details,
    }


class AlertSender:
    def __init__(self, outbox: AlertOutbox, webhook: str, url: str, base_url: str) -> None:
        self._outbox = outbox
        self._webhook = webhook
        self._url = url
        self._base_url = base_url
        self._request: asyncio.Task[None] | None = None
        self._is_finishing = False

    async def run(self) -> None:
        while not self._is_finishing:
            entry = self._outbox.oldest_waiting(self._webhook)
            # An alert that is due later than any pause means that the clock was set back.
            if entry and not 0 < entry.due_at - time.time() <= _LONGEST_PAUSE:
                self._request = asyncio.create_task(self._send(entry))
                await asyncio.shield(self._request)
            else:
                await asyncio.sleep(_IDLE_INTERVAL)

    async def finish(self, timeout: float) -> None:
        """Send no more, and wait for an answer that is under way. Without it, the next start sends a second copy."""
        self._is_finishing = True
        if self._request:
            await asyncio.wait([self._request], timeout=timeout)

    async def _send(self, entry: AlertEntry) -> None:
        try:
            async with (
                asyncio.timeout(_TIMEOUT),
                httpx.AsyncClient(timeout=None) as client,
                client.stream("POST", self._url, json=alert_body(entry, self._base_url)) as response,
            ):
                status, asked_pause = response.status_code, response.headers.get("retry-after", "")
        except (httpx.HTTPError, TimeoutError) as error:
            self._postpone(entry, f"it cannot be reached ({type(error).__name__})")
            return
        if httpx.codes.is_success(status):
            self._outbox.change(entry, state="sent", problem="")
        elif httpx.codes.is_server_error(status) or status in _TEMPORARY_REFUSALS:
            self._postpone(entry, f"it answered {status}", float(asked_pause) if asked_pause.isdecimal() else 0)
        else:
            self._give_up(entry, f"it answered {status}")

    def _postpone(self, entry: AlertEntry, problem: str, asked_pause: float = 0) -> None:
        faults = entry.faults + 1
        if faults >= _MAX_FAULTS:
            self._give_up(entry, problem)
            return
        if faults == 1:
            log.warning("alerts for $%s wait, and 'stoker outbox' lists them: %s", self._webhook, problem)
        pause = min(max(asked_pause, backoff(faults, _LONGEST_PAUSE)), _LONGEST_PAUSE)
        self._outbox.change(entry, faults=faults, due_at=time.time() + pause, problem=problem)

    def _give_up(self, entry: AlertEntry, problem: str) -> None:
        log.warning("an alert for $%s is given up, since %s; see 'stoker outbox'", self._webhook, problem)
        self._outbox.change(entry, state="refused", problem=problem)
