"""Takes git URLs apart, and converts between their forms for SSH and for HTTP."""

import re
from collections.abc import Iterable

from stoker.git.credentials import without_credentials

_WEB = re.compile(r"(?P<origin>https?://(?P<host>[\w.-]+|\[[\w:]+\])(?::\d+)?)/(?P<path>.*)", re.I)
_SSH = re.compile(r"ssh://(?:[^@/]+@)?(?P<host>[\w.-]+)(?::\d+)?/(?P<path>.*)", re.I)
_SHORT_SSH = re.compile(r"(?:[^@/:]+@)?(?P<host>[\w.-]+):(?!//|:)/?(?P<path>.*)")


def _match_ssh(url: str) -> re.Match[str] | None:
    return _SSH.fullmatch(url) or _SHORT_SSH.fullmatch(url)


def is_ssh(url: str) -> bool:
    return bool(_match_ssh(url))


def is_local(url: str) -> bool:
    """Return whether the URL names a folder of this machine. As for git, a slash before any colon makes it one."""
    return url.lower().startswith("file://") or not re.match("[^/]*:", url)


def web_origin(url: str) -> str:
    """Return the scheme, host and port of an HTTP URL, or an empty string for any other URL."""
    match = _WEB.fullmatch(f"{without_credentials(url)}/")
    return match["origin"].lower() if match else ""


def as_web_url(url: str, origins: Iterable[str]) -> str:
    """Return the URL without credentials, and with HTTP in place of SSH. A host among `origins` keeps its port."""
    if not (ssh := _match_ssh(url)):
        return without_credentials(url)
    host = ssh["host"].lower()
    known = (origin for origin in origins if (web := _WEB.fullmatch(f"{origin}/")) and web["host"] == host)
    return f"{next(known, f'https://{host}')}/{ssh['path']}"


def as_ssh_url(url: str, user: str) -> str:
    """Return an HTTP URL in its form for SSH. Any other URL is returned as it is."""
    web = _WEB.fullmatch(without_credentials(url))
    return f"{user}@{web['host']}:{web['path'].removesuffix('.git')}.git" if web else url


def absolute_submodule_url(base: str, url: str) -> str:
    """Return a submodule's absolute URL. `url` may be relative to `base`, which is its parent's."""
    if not url.startswith(("./", "../")):
        return url
    while url.startswith(("./", "../")):
        step, _, url = url.partition("/")
        base = re.sub(r"[^/:]+/?$", "", base) if step == ".." else base
    return base + url if base.endswith(("/", ":")) else f"{base}/{url}"
