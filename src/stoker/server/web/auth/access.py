"""Identifies who sent a request, and checks that it really came from them."""

import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from msgspec import Struct
from starlette.requests import Request

from stoker.config.settings import Settings
from stoker.server.web.auth.peers import Endpoint, is_own_user
from stoker.server.web.errors import HttpError
from stoker.store.history.queries import PublicScope
from stoker.store.service.tokens import AccessToken, AccessTokens

_TOKEN_HINT = "make one on the server with 'stoker token create NAME', and add --write to let it act"
SIGN_IN_ENDED = "your sign-in has ended, since its token was revoked or has expired"
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip", "cf-connecting-ip", "tailscale-")


class Viewer(Struct, frozen=True):
    """Whoever sent a request, and what they may do."""

    name: str = ""
    """The name of their token, if they have one."""
    may_write: bool = False
    public: PublicScope | None = None
    """Set for an anonymous viewer, who sees no more than this."""
    form_key: str = ""
    """The CSRF token that the forms of a signed-in browser carry."""
    sign_in_ended: bool = False
    """The browser was signed in, but its token has been revoked or has expired since."""
    repositories: tuple[str, ...] = ()
    """Those to which their token is limited. Empty if there is no such limit."""

    @classmethod
    def with_token(cls, token: AccessToken, form_key: str = "") -> "Viewer":
        return cls(token.name, token.scope == "write", form_key=form_key, repositories=token.repositories)

    @property
    def sees_everything(self) -> bool:
        """Whether they may see all repositories, and what belongs to none, such as the fleet."""
        return not self.public and not self.repositories

    def is_within_limit(self, repository: str) -> bool:
        """Return False if their token is limited to other repositories."""
        return not self.repositories or repository.lower() in self.repositories


def _host_name(authority: str) -> str:
    try:
        return (urlsplit(f"//{authority}").hostname or "").rstrip(".") if not set(authority) & set("@/\\?#") else ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def _is_own_connection(request: Request, client: Endpoint) -> bool:
    """Look a connection's owner up only once, since that reads all of the machine's sockets and processes."""
    known: dict[str, bool] = request.state.connection
    if "is_own_user" not in known:
        known["is_own_user"] = is_own_user(client, request.scope["server"])
    return known["is_own_user"]


class AccessControl:
    """Checks a request's host name and origin, and authenticates its sender."""

    def __init__(self, settings: Settings, owner: str) -> None:
        self._url = urlsplit(settings.server.url)
        listened = _host_name(settings.server.listen)
        own = () if _is_loopback(listened) else (listened, socket.gethostname().lower())
        self._hosts = {self._url.hostname or "", *own} - {""}
        self._is_published = bool(self._url.hostname and not _is_loopback(self._url.hostname))
        self._public = PublicScope(tuple(name.lower() for name, entry in settings.repos.items() if entry.public), owner)

    def check_host(self, request: Request) -> None:
        """Refuse an unknown host name. Otherwise another site could point its own name here, and read the responses."""
        host = _host_name(request.headers.get("host", ""))
        if not (_is_loopback(host) or host in self._hosts or host == request.scope["server"][0]):
            hint = 'if that is its name, set url = "https://NAME" under [server]'
            raise HttpError(400, f"this service does not answer to the name '{host[:100]}'", hint)

    def check_origin(self, request: Request) -> None:
        """Refuse a request that another site sent.

        That includes another port of this host, which shares its cookies.
        """
        if site := request.headers.get("sec-fetch-site"):
            is_ours = site in ("same-origin", "none")
        else:
            origin = request.headers.get("origin")
            is_ours = origin is None or origin.partition("://")[2] in {request.headers["host"], self._url.netloc} - {""}
        if not is_ours:
            raise HttpError(403, "another site sent this request", "use the form on Stoker's own page")

    def cookie_name(self, request: Request) -> str:
        """Return the session cookie's name.

        It includes the port, because a browser sends a host's cookies to all ports.
        """
        return f"stoker-{request.scope['server'][1]}"

    def is_secure(self, request: Request) -> bool:
        """Return whether the browser uses HTTPS, so that its cookie can be marked as secure."""
        return self._url.scheme == "https" and request.headers.get("origin", "https:").startswith("https:")

    def _is_from_own_user(self, request: Request) -> bool:
        """Return whether the service's own user sent the request from this machine, and not through a proxy."""
        return bool(
            request.client
            and _is_loopback(request.client.host)
            and not self._is_published
            and _is_loopback(_host_name(request.headers["host"]))
            and request.scope["http_version"] != "1.0"  # by default, this is the only sign of an nginx proxy
            and not any(name.startswith(_PROXY_HEADERS) for name in request.headers)
            and _is_own_connection(request, request.client)
        )

    def authenticate(self, request: Request, tokens: AccessTokens) -> Viewer:
        """Identify the viewer by a bearer token, by a session cookie, or as the service's own user on this machine."""
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if not (token := tokens.find(secret.strip())):
                raise HttpError(401, "the token is unknown, revoked or expired", _TOKEN_HINT)
            return Viewer.with_token(token)
        cookie = request.cookies.get(self.cookie_name(request))
        if cookie and (token := tokens.signed_in(cookie)):
            key = hmac.digest(cookie.encode(), b"form", "sha256").hex()
            return Viewer.with_token(token, key)
        return Viewer(public=None if self._is_from_own_user(request) else self._public, sign_in_ended=bool(cookie))


def token_required_error(viewer: Viewer) -> HttpError:
    return HttpError(401, SIGN_IN_ENDED if viewer.sign_in_ended else "this needs a token", _TOKEN_HINT)


def limited_token_error(viewer: Viewer) -> HttpError:
    message = (
        f"the token '{viewer.name}' is limited to {', '.join(viewer.repositories)}, and this concerns the whole service"
    )
    return HttpError(403, message, "use one that was made without --repo")


def check_writer(viewer: Viewer) -> None:
    """Refuse a viewer who has no write token."""
    if not viewer.name:
        raise token_required_error(viewer)
    if not viewer.may_write:
        hint = "use one made with 'stoker token create NAME --write'"
        raise HttpError(403, f"the token '{viewer.name}' can only read", hint)


def check_form(viewer: Viewer, key: str) -> None:
    """Refuse a form that lacks the viewer's CSRF token."""
    if not viewer.form_key or not hmac.compare_digest(viewer.form_key.encode(), key.encode()):
        raise HttpError(403, "the form belongs to another sign-in", "load its page again, and send it once more")
