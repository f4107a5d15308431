"""The `[github]` and `[git]` tables of `stoker.toml`."""

import re
from typing import Annotated, Literal

from msgspec import Meta, field

from stoker.config.table import ConfigTable


class GitHubConfig(ConfigTable, frozen=True):
    """The `[github]` table: the address of GitHub's API, and the credentials for it."""

    api: str = "https://api.github.com"
    app_id: Annotated[int, Meta(ge=1)] | None = None
    private_key_file: str = ""
    webhook_secret_file: str = ""
    """Holds the secret of the App's webhook, for the repositories that neither are polled nor have their own."""
    token_env: str = ""
    """The environment variable that holds a plain token, used in place of an App."""
    share_token: bool = False
    """Whether jobs get that token as their `GITHUB_TOKEN`, with all of its rights."""
    default_permissions: dict[str, Literal["none", "read", "write"]] = field(
        default_factory=lambda: {"contents": "read", "packages": "read"}
    )
    """The token permissions of a job that has no `permissions:` key."""

    @property
    def server_url(self) -> str:
        """The web address that belongs to `api`.

        Enterprise Server has its API under `/api/v3`; the hosted editions have it on a separate host.
        """
        api = self.api.rstrip("/")
        return api.removesuffix("/api/v3") if api.endswith("/api/v3") else re.sub(r"://api\.", "://", api, count=1)

    @property
    def context(self) -> dict[str, str]:
        """The addresses in the `github` context."""
        api = self.api.rstrip("/")
        return {"server_url": self.server_url, "api_url": api, "graphql_url": f"{api.removesuffix('/v3')}/graphql"}


class GitConfig(ConfigTable, frozen=True):
    """The `[git]` table: where other repositories are fetched from."""

    host: str = "https://github.com"
    stall_timeout: Annotated[float, Meta(ge=1, le=86_400)] = 30
    """Seconds after which a fetch that receives nothing is given up."""
    shared: tuple[str, ...] = ()
    """Patterns for the repositories, as `owner/name`, URLs or folders, that served jobs may fetch with the operator's
    own git credentials, although the service is connected to GitHub."""
