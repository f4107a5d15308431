"""Loads and checks the service's configuration, with the secrets that it names in the environment."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from stoker.config import files
from stoker.config.server import RepoConfig, check_service_url
from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.server.alerts.sender import read_alert_urls
from stoker.server.events.webhooks import read_webhook_secrets
from stoker.server.scale_sets.configuration import check_scale_sets

_NAME = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)


def _check_settings(settings: Settings) -> None:
    names: dict[str, str] = {}
    for name, entry in settings.repos.items():
        table = f'[repos."{name}"]'
        if not _NAME.fullmatch(name):
            raise StokerError(f"{table} does not name a repository", 'write [repos."OWNER/NAME"]')
        if names.setdefault(name.lower(), table) != table:
            raise StokerError(f"{names[name.lower()]} and {table} are the same repository", "remove one of them")
        if entry.webhook_secret_env and entry.poll:
            raise StokerError(
                f"{table} has both a webhook and 'poll', so each push would run twice", "remove one of them"
            )
    check_service_url(settings.server.url, "[server] url")
    check_scale_sets(settings)


def _with_absolute_url(entry: RepoConfig) -> RepoConfig:
    """Make a URL absolute if it is a path, because git runs in other folders than this process.

    To git, a URL is a path unless it has a colon before any slash.
    """
    is_path = entry.url and ":" not in entry.url.partition("/")[0]
    return replace(entry, url=os.path.abspath(os.path.expanduser(entry.url))) if is_path else entry


def load_settings(file: Path | None, address: str | None) -> Settings:
    """`address` overrides `[server] listen`."""
    settings = files.load(None, file)
    _check_settings(settings)
    return replace(
        settings,
        repos={name: _with_absolute_url(entry) for name, entry in settings.repos.items()},
        server=replace(settings.server, listen=address or settings.server.listen),
    )


class ServiceSecrets(NamedTuple):
    webhooks: dict[str, bytes]
    """By repository."""
    alert_urls: dict[str, str]
    """By the name of their variable."""


def read_secrets(settings: Settings, environment: Mapping[str, str]) -> ServiceSecrets:
    return ServiceSecrets(read_webhook_secrets(settings, environment), read_alert_urls(settings, environment))


def take_secrets(settings: Settings) -> ServiceSecrets:
    """Read the secrets, and remove them from this process's environment so that no child inherits them."""
    secrets = read_secrets(settings, os.environ)
    for variable in (*(entry.webhook_secret_env for entry in settings.repos.values()), *secrets.alert_urls):
        if variable:
            os.environ.pop(variable, None)
    return secrets
