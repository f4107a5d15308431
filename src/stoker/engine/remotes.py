"""Decides where a run's jobs fetch other repositories from, and with which credentials."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from stoker.config.home import make_private
from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.git import urls
from stoker.git.access import Access
from stoker.git.command import GitError
from stoker.git.credentials import without_credentials
from stoker.git.mirror import Mirror, ShallowMirror
from stoker.git.ssh_key import SshKey
from stoker.protocol.job_api import GitLogin

MirrorType = TypeVar("MirrorType", Mirror, ShallowMirror)
Result = TypeVar("Result")
Route = tuple[str, Access]
"""A URL to fetch, with the credentials for it."""


class Remotes:
    """The mirrors of one run. Where a step gives no credentials, they are fetched with the user's own."""

    is_isolated = False
    """Whether a step's credentials are used without the user's git settings."""
    fetch_hint = "check the name, the network and your git credentials"

    def __init__(self, home: Path, settings: Settings) -> None:
        self._home = home
        self._settings = settings
        self._mirrors: dict[tuple[type, Route], Mirror | ShallowMirror] = {}

    def url_of(self, repository: str, login: GitLogin) -> str:
        """Return the URL of `owner/name` for a step."""
        url = self._settings.repository_url(repository)
        if server := self._other_server(login):
            url = f"{server}/{repository}"
        return urls.as_ssh_url(url, login.ssh_user) if login.ssh_key else url

    def _other_server(self, login: GitLogin) -> str:
        """Return the server that a step names, unless it is the usual one."""
        server = urls.web_origin(login.server)
        if login.server and not server:
            hint = "write 'github-server-url' as https://HOST"
            raise StokerError(f"'{login.server}' is not a server's address", hint)
        return "" if server == urls.web_origin(self._settings.github.server_url) else server

    def _origins(self) -> list[str]:
        """Return the web servers that the configuration names for repositories."""
        settings = self._settings
        named = [settings.git.host, settings.github.server_url, *(entry.url or "" for entry in settings.repos.values())]
        return list(filter(None, map(urls.web_origin, named)))

    def _token_origins(self, login: GitLogin) -> list[str]:
        """Return the servers that may be sent a step's token. A submodule's URL can name any other."""
        if not login.is_job_token and (server := self._other_server(login)):
            return [server]
        return self._origins()

    def url_for_token(self, url: str, login: GitLogin) -> str:
        """Return the URL at which the step's token opens a repository, or an empty string if it is not for it."""
        origins = self._token_origins(login) if login.token else []
        web_url = urls.as_web_url(url, origins)
        return web_url if urls.web_origin(web_url) in origins else ""

    def _default_route(self, url: str) -> Route:
        """Return how a repository is fetched without a step's credentials."""
        return url, Access()

    def _routes(self, url: str, login: GitLogin) -> list[Route]:
        """Return the ways to fetch a repository, in the order to try them.

        The job's own token comes last. A public repository does not need it, and its mirror then also works offline.
        """
        if login.ssh_key and urls.is_ssh(url):
            key = SshKey(login.ssh_key, login.ssh_known_hosts, login.ssh_strict)
            return [(url, Access(self.is_isolated, ssh_key=key))]
        if not (web_url := self.url_for_token(url, login)):
            return [self._default_route(url)]
        with_token = web_url, Access(self.is_isolated, login.token)
        return [self._default_route(url), with_token] if login.is_job_token else [with_token]

    def _open(self, kind: type[MirrorType], route: Route) -> MirrorType:
        make_private(self._home)  # `plan` and `check` fetch too, and open no store
        url, access = route
        new = kind(self._home / "mirrors", url, self._settings.git.stall_timeout, access)
        mirror = self._mirrors.setdefault((kind, route), new)
        assert isinstance(mirror, kind)
        mirror.check_access()
        return mirror

    def read(self, kind: type[MirrorType], url: str, login: GitLogin, work: Callable[[MirrorType], Result]) -> Result:
        """Call `work` with a mirror of the repository, and try the next credentials if it cannot be fetched."""
        for route in self._routes(url, login):
            try:
                return work(self._open(kind, route))
            except GitError as error:
                message = error.message
        if login.ssh_key and urls.is_ssh(url):
            raise GitError(message, "check the name, the network, and the step's 'ssh-key' and 'ssh-known-hosts'")
        if self.url_for_token(url, login) and not login.is_job_token:
            raise GitError(message, "check the name, the network, and that the step's 'token' can read the repository")
        raise GitError(message, self.fetch_hint)

    def origin_of_checkout(self, url: str, login: GitLogin) -> tuple[str, str]:
        """Return the URL that a checkout has as its `origin`, and the server at which it may use the step's token."""
        web_url = self.url_for_token(url, login)
        if login.ssh_key and urls.is_ssh(url):
            return url, urls.web_origin(web_url)
        return web_url or without_credentials(url), urls.web_origin(web_url)
