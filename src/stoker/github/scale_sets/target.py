"""The organisation or the repository that a scale set belongs to."""

import re

import httpx
from msgspec import Struct

from stoker.errors import StokerError
from stoker.github.app import Permissions
from stoker.github.client import ENTERPRISE_HINT, PUBLIC_API
from stoker.github.scale_sets.permissions import ORGANISATION_PERMISSIONS, REPOSITORY_PERMISSIONS

_PUBLIC_HOST = "github.com"
_PATH = re.compile(r"/(?:orgs/(?P<organisation>[\w-]+)|(?P<owner>[\w-]+)(?:/(?P<repository>[\w.-]+))?)", re.ASCII)
_URL_HINT = "write https://github.com/ORGANISATION or https://github.com/OWNER/REPOSITORY"


class Target(Struct, frozen=True):
    """An organisation or a repository. `url` is its page, in the form that GitHub expects."""

    owner: str
    repository: str
    """Empty for an organisation."""
    url: str

    @property
    def name(self) -> str:
        return f"{self.owner}/{self.repository}" if self.repository else self.owner

    @property
    def permissions(self) -> Permissions:
        """The least that lets an App manage runners here."""
        return REPOSITORY_PERMISSIONS if self.repository else ORGANISATION_PERMISSIONS

    def check_api(self, api: httpx.URL) -> None:
        """Refuse to send the credentials for another server to github.com, which is the default."""
        host = httpx.URL(self.url).host
        if api.host == httpx.URL(PUBLIC_API).host and host != _PUBLIC_HOST:
            problem = f"{self.url} is on {host}, but 'api' in [github] is that of {_PUBLIC_HOST}"
            raise StokerError(problem, f"set 'api'; {ENTERPRISE_HINT}")


def parse_target(url: str) -> Target:
    if "@" in url:  # not repeated in the message, since it may hold a password
        raise StokerError("the url of a scale set holds a login", _URL_HINT)
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        address = httpx.URL()
    found = _PATH.fullmatch(address.path.rstrip("/").removesuffix(".git"))
    is_page = address.scheme in ("http", "https") and address.host and not (address.query or address.fragment)
    if not is_page or not found or found["repository"] in (".", ".."):
        raise StokerError(f"{url!r} is not the address of an organisation or a repository", _URL_HINT)
    owner, repository = found["organisation"] or found["owner"], found["repository"] or ""
    if owner.lower() == "enterprises":
        raise StokerError(f"{url} is an enterprise, whose runners are not supported", "name one of its organisations")
    if address.host.removeprefix("www.") == _PUBLIC_HOST:
        address = httpx.URL(f"https://{_PUBLIC_HOST}")
    return Target(owner, repository, str(address.copy_with(path=f"/{owner}/{repository}".rstrip("/"))))
