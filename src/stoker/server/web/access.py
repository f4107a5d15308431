"""Who asks, and whether the request really is theirs."""

import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from msgspec import Struct
from starlette.requests import Request

from stoker.config.settings import Settings
from stoker.server.web.peers import is_own_user
from stoker.server.web.refusal import RefusalError
from stoker.store.history.queries import Public
from stoker.store.service.tokens import Tokens

HOW_TO_GET_ONE = "make one on the server with 'stoker token create NAME', and add --write to let it act"
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip", "cf-connecting-ip", "tailscale-")


class Viewer(Struct, frozen=True):
    name: str = ""
    """The token's, if there is one."""
    may_write: bool = False
    public: Public | None = None
    """Set for a stranger, who sees no more than this."""
    form_key: str = ""
    """What the forms of a signed-in browser carry, and another site cannot know."""


def _host_of(authority: str) -> str:
    try:
        return (urlsplit(f"//{authority}").hostname or "").rstrip(".") if not set(authority) & set("@/\\?#") else ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


class Access:
    def __init__(self, settings: Settings, owner: str) -> None:
        self._url = urlsplit(settings.server.url)
        listened = _host_of(settings.server.listen)
        own = () if _is_loopback(listened) else (listened, socket.gethostname().lower())
        self._hosts = {self._url.hostname or "", *own} - {""}
        self._is_published = bool(self._url.hostname and not _is_loopback(self._url.hostname))
        self._public = Public(tuple(name.lower() for name, entry in settings.repos.items() if entry.public), owner)

    def check_host(self, request: Request) -> None:
        """Otherwise a page of another site could have its own name resolve to this machine, and read the answers."""
        host = _host_of(request.headers.get("host", ""))
        if not (_is_loopback(host) or host in self._hosts or host == request.scope["server"][0]):
            hint = 'if that is its name, set url = "https://NAME" under [server]'
            raise RefusalError(400, f"this service does not answer to the name '{host[:100]}'", hint)

    def check_origin(self, request: Request) -> None:
        """Another port of the same host is the same site to a browser's cookies, and so is refused too."""
        if site := request.headers.get("sec-fetch-site"):
            is_ours = site in ("same-origin", "none")
        else:
            origin = request.headers.get("origin")
            is_ours = origin is None or origin.partition("://")[2] in {request.headers["host"], self._url.netloc} - {""}
        if not is_ours:
            raise RefusalError(403, "another site sent this request", "use the form on Stoker's own page")

    def cookie_name(self, request: Request) -> str:
        """A browser sends a host's cookies to all of its ports."""
        return f"stoker-{request.scope['server'][1]}"

    def is_secure(self, request: Request) -> bool:
        return self._url.scheme == "https" and request.headers.get("origin", "https:").startswith("https:")

    def _is_from_own_user(self, request: Request) -> bool:
        """Whether the service's own user sent it from this machine, and not a proxy that runs as that user."""
        return bool(
            request.client
            and _is_loopback(request.client.host)
            and not self._is_published
            and _is_loopback(_host_of(request.headers["host"]))
            and request.scope["http_version"] != "1.0"  # nginx, unless told otherwise, betrays itself by this alone
            and not any(name.startswith(_PROXY_HEADERS) for name in request.headers)
            and is_own_user(request.client, request.scope["server"])
        )

    def viewer(self, request: Request, tokens: Tokens) -> Viewer:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if not (token := tokens.find(secret.strip())):
                raise RefusalError(401, "the token is unknown, revoked or expired", HOW_TO_GET_ONE)
            return Viewer(token.name, token.scope == "write")
        if (cookie := request.cookies.get(self.cookie_name(request))) and (token := tokens.signed_in(cookie)):
            key = hmac.digest(cookie.encode(), b"form", "sha256").hex()
            return Viewer(token.name, token.scope == "write", form_key=key)
        return Viewer(public=None if self._is_from_own_user(request) else self._public)


def need_token() -> RefusalError:
    return RefusalError(401, "this needs a token", HOW_TO_GET_ONE)


def check_writer(viewer: Viewer) -> None:
    if not viewer.name:
        raise need_token()
    if not viewer.may_write:
        hint = "use one made with 'stoker token create NAME --write'"
        raise RefusalError(403, f"the token '{viewer.name}' can only read", hint)


def check_form(viewer: Viewer, key: str) -> None:
    if not viewer.form_key or not hmac.compare_digest(viewer.form_key.encode(), key.encode()):
        raise RefusalError(403, "the form is not from this sign-in", "load its page again, and send it once more")
