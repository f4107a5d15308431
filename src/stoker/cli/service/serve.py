"""`stoker serve`: validates the configuration and starts the server."""

import asyncio
import gc
import logging
import os
import re
from pathlib import Path

import click
from msgspec.structs import replace

from stoker.config import files as config
from stoker.config.server import RepoConfig, check_service_url
from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.log import is_debugging
from stoker.store.store import Store
from stoker.wording import strip_escapes

_NAME = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno != logging.INFO else ""
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level}{strip_escapes(super().format(record))}"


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


def _with_absolute_url(entry: RepoConfig) -> RepoConfig:
    """Make a URL absolute if it is a path, because git runs in other folders than this process.

    To git, a URL is a path unless it has a colon before any slash.
    """
    is_path = entry.url and ":" not in entry.url.partition("/")[0]
    return replace(entry, url=os.path.abspath(os.path.expanduser(entry.url))) if is_path else entry


@click.command()
@click.option(
    "--config",
    "file",
    type=click.Path(path_type=Path, readable=False),
    help="A stoker.toml that overrides the user's.",
)
@click.option("--listen", "address", metavar="HOST:PORT", help="Overrides [server] listen.  [default: 127.0.0.1:8470]")
def serve(file: Path | None, address: str | None) -> None:
    """Run the service: webhooks, polling, schedules, a queue and pages.

    A repository's own stoker.toml is never read. With no repository configured, the pages show your runs.
    SIGTERM waits for the jobs that are running; a second one leaves them for the next start.
    """
    from stoker.server.events.webhooks import pop_webhook_secrets
    from stoker.server.lifecycle import ServerProcess, listen, raise_open_file_limit

    settings = config.load(None, file)
    _check_settings(settings)
    settings = replace(
        settings,
        repos={name: _with_absolute_url(entry) for name, entry in settings.repos.items()},
        server=replace(settings.server, listen=address or settings.server.listen),
    )
    secrets = pop_webhook_secrets(settings)
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("stoker").setLevel(logging.DEBUG if is_debugging() else logging.INFO)
    if os.geteuid() == 0 and settings.repos:
        logging.getLogger(__name__).warning("running as root, so every step on this host can change the whole machine")
    raise_open_file_limit()
    with Store(config.home()) as store:
        owner = store.lock_for_service()
        listener = listen(settings.server.listen)

        async def run_server() -> None:
            await ServerProcess(store, settings, owner, listener, secrets).run()

        gc.freeze()
        gc.enable()
        # `asyncio.run` would wait for the threads in which git may still be talking to a remote.
        asyncio.new_event_loop().run_until_complete(run_server())
