"""`stoker serve`: sets up the log, and starts the server."""

import logging
import signal
from pathlib import Path

import click

from stoker.log import is_debugging
from stoker.wording import strip_escapes


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno != logging.INFO else ""
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level}{strip_escapes(super().format(record))}"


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
    SIGHUP reloads the configuration.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # until the service is ready to act on it
    from stoker.server.startup import ServiceStart

    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("stoker").setLevel(logging.DEBUG if is_debugging() else logging.INFO)
    ServiceStart(file, address).run()
