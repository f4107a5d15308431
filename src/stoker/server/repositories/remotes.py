"""Keeps a served job from reading, with the operator's credentials or out of the store, what it may not read."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from stoker.config.settings import Settings
from stoker.engine.remotes import Remotes, Route
from stoker.errors import StokerError
from stoker.git import urls
from stoker.git.access import Access
from stoker.git.credentials import without_credentials
from stoker.protocol.job_api import GitLogin


def _is_on_git_host(url: str, settings: Settings) -> bool:
    """Return whether the URL is that of an `owner/name` on the configured git host, which may be a folder."""
    host = without_credentials(settings.git.host).rstrip("/")
    return bool(re.fullmatch(rf"{re.escape(host)}/\w[\w.-]*/(?!\.\.?/?$)[\w.-]+/?", url))


class ServedRemotes(Remotes):
    """The mirrors of a trusted run.

    A service that is connected to GitHub lends the operator's git credentials only for what `git.shared` lists.
    """

    def __init__(self, home: Path, settings: Settings) -> None:
        super().__init__(home, settings)
        self.is_isolated = bool(settings.github.app_id or settings.github.token_env)
        if self.is_isolated:
            self.fetch_hint = (
                "check the name and the network; for a private repository, give the checkout a 'token' or an "
                "'ssh-key', or list the repository under 'git.shared' in the service's configuration"
            )

    def _token_origins(self, login: GitLogin) -> list[str]:
        if login.is_job_token:
            return [urls.web_origin(self._settings.github.server_url)]
        return super()._token_origins(login)

    def _plain_name(self, url: str) -> str:
        return urls.as_web_url(url, self._origins()).rstrip("/").removesuffix(".git").lower()

    def _is_shared(self, url: str) -> bool:
        name = self._plain_name(url)
        if re.search(r"/\.\./|[%\\]", name):  # it may lead out of what a pattern allows
            return False
        patterns = (
            entry if ":" in entry or entry.startswith("/") else self._settings.repository_url(entry)
            for entry in self._settings.git.shared
        )
        return any(fnmatchcase(name, self._plain_name(pattern)) for pattern in patterns)

    def _check_folder(self, url: str) -> None:
        """Refuse a folder in the store, where other repositories' clones and mirrors are. git runs in one of them."""
        path = re.sub("(?i)^file://[^/]*", "", unquote(url)) if "://" in url else os.path.expanduser(url)
        if not path.startswith("/") or Path(os.path.realpath(path)).is_relative_to(self._home.resolve()):
            raise StokerError(f"a job may not fetch {url}", "use the repository's own URL")

    def _default_route(self, url: str) -> Route:
        if urls.is_local(url):
            self._check_folder(url)
        if not self.is_isolated or self._is_shared(url):
            return url, Access()
        if urls.is_local(url) and not _is_on_git_host(url, self._settings):  # git would read it as the operator
            hint = "list it under 'git.shared' in the service's configuration"
            raise StokerError(f"a job may not fetch {url}, which is a folder of the service's machine", hint)
        return urls.as_web_url(url, self._origins()), Access(isolated=True)


class ForkRemotes(Remotes):
    """The mirrors of a fork's run, which fetches only public repositories, and with no credentials at all."""

    fetch_hint = "check the name and the network; a fork's run can fetch only public repositories"

    def url_of(self, repository: str, login: GitLogin) -> str:
        return f"{self._other_server(login) or self._settings.git.host.rstrip('/')}/{repository}"

    def _token_origins(self, login: GitLogin) -> list[str]:
        return [urls.web_origin(self._settings.github.server_url)]

    def _routes(self, url: str, login: GitLogin) -> list[Route]:
        url = urls.as_web_url(url, ())
        if not _is_on_git_host(url, self._settings) and not url.startswith("https://"):
            raise StokerError(f"a fork's run may not fetch {url}", "use a public https URL")
        return [(url, Access(isolated=True))]
