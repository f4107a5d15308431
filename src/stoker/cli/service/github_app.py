"""`stoker github-app`: creates the service's GitHub App, and adds it to the configuration."""

import asyncio
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import click
from msgspec.structs import replace

from stoker.cli.service.runner_app import RunnerApp, runner_target
from stoker.cli.terminal import output
from stoker.config import files
from stoker.config.additions import Tables, add_keys, format_tables
from stoker.config.github import GitConfig, GitHubConfig
from stoker.config.server import check_service_url
from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.github.client import is_loopback, parse_api_url
from stoker.github.registration.browser import BrowserHandshake
from stoker.github.registration.credentials import CreatedApp, check_folder, exchange_code, save_credentials
from stoker.github.registration.manifest import Manifest, build_manifest, default_name, form_address
from stoker.wording import one_line

_PATH = click.Path(path_type=Path, readable=False)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ignore Ctrl-C and a closed terminal for a moment, so that a key that GitHub has handed over is stored."""
    handlers = {
        number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _print_instructions(manifest: Manifest, handshake: BrowserHandshake, is_for_runners: bool) -> None:
    permissions = ", ".join(f"{name}: {level}" for name, level in manifest.default_permissions.items())
    if manifest.hook_attributes:
        webhook = f"It sends {', '.join(manifest.default_events)} to {manifest.hook_attributes['url']}."
    elif is_for_runners:
        webhook = "It needs no webhook, and the service needs no public address."
    else:
        webhook = "It has no webhook, so Stoker will poll. If GitHub can reach the service, stop and give --url."
    text = (
        f"The App gets the permissions {permissions}.\n{webhook}\n\n"
        f"In a browser on this machine, open:\n\n{handshake.local_address}\n\n"
        f"In a browser on another machine, paste this into the address bar:\n\n{handshake.portable_address}\n\n"
        "GitHub then sends that browser to a page that cannot load. Paste that page's address here, and press Enter."
    )
    output.echo(text, to_stderr=True)


def _receive_app(handshake: BrowserHandshake, api: str, folder: Path) -> tuple[CreatedApp, dict[str, Path]]:
    """Wait for a code that GitHub accepts. A failure ends nothing, since the App may exist and its code still work."""
    while True:
        code = handshake.next_code(output.print_error)
        with _uninterrupted():
            try:
                app = asyncio.run(exchange_code(api, code))
            except StokerError as error:
                output.print_error(error)
                output.echo("To try again, reload the browser's page, or paste its address.", to_stderr=True)
            else:
                return app, save_credentials(app, folder)


def _new_keys(settings: Settings, github: GitHubConfig, url: str, credentials: dict[str, str | int]) -> Tables:
    """Return the keys that the configuration lacks."""
    tables: dict[str, dict[str, str | int]] = {"github": dict(credentials)}
    if github.api != settings.github.api:
        tables["github"]["api"] = github.api
    if settings.git.host == GitConfig().host != github.server_url:
        tables["git"] = {"host": github.server_url}
    if url and not settings.server.url:
        tables["server"] = {"url": url}
    return tables


def _configure(path: Path, settings: Settings, tables: Tables) -> str:
    """Add the keys to the file. Return what the user must do in place of that, or an empty string."""
    if settings.github.token_env:
        return f"Remove 'token_env' and 'share_token' from {path}, and add:\n\n{format_tables(tables)}"
    try:
        add_keys(path, tables)
    except StokerError as error:
        return f"Set these keys yourself, since {error.message}:\n\n{format_tables(tables)}"
    return ""


def _service_url(settings: Settings, given: str | None) -> str:
    """Return where the App's webhook goes, or an empty string for none."""
    url = settings.server.url if given is None else given
    check_service_url(url, "--url" if given else "[server] url")
    return "" if given is None and is_loopback(urlsplit(url).hostname or "") else url


def _next_steps(settings: Settings, install_url: str, has_webhook: bool) -> list[str]:
    steps = [f"Install the App on your repositories: {one_line(install_url)}"]
    if not settings.repos:
        steps.append('Add a line [repos."OWNER/NAME"] to the configuration for each of them.')
    elif has_webhook:
        steps.append(
            "Repositories now rely on the App's webhook, unless they set 'poll' or 'webhook_secret_env'. "
            "Remove those keys where the App is installed, and set 'poll' where it is not."
        )
    return [*steps, "Start or restart 'stoker serve'. It logs 'reporting as the App' when all is well."]


@click.command()
@click.option(
    "--org",
    "organisation",
    default="",
    metavar="NAME",
    help="The organisation that owns the repositories. [default: your own account]",
)
@click.option(
    "--url",
    metavar="URL",
    help="Where GitHub reaches the service. With none, Stoker polls. [default: url under [server]]",
)
@click.option("--runners", is_flag=True, help="Create an App that only starts GitHub's own runners, for [scale_sets].")
@click.option(
    "--repo",
    "repository",
    default="",
    metavar="OWNER/NAME",
    help="With --runners: the one repository that gets them. [default: all of --org]",
)
@click.option("--rerun-lost", is_flag=True, help="With --runners: let it run a job again that a machine has failed.")
@click.option("--comment", is_flag=True, help="With --runners: let it comment on pull requests.")
@click.option("--name", metavar="NAME", help="The App's name, which you can still change on GitHub's page.")
@click.option(
    "--permission",
    "permissions",
    multiple=True,
    metavar="NAME=LEVEL",
    help="A further permission for jobs' tokens, such as issues=write.",
)
@click.option(
    "--event",
    "events",
    multiple=True,
    metavar="NAME",
    help="A further event that starts workflows, such as merge_group.",
)
@click.option(
    "--api-url", metavar="URL", help="For GitHub Enterprise, such as https://HOST/api/v3. [default: api under [github]]"
)
@click.option(
    "--config", type=_PATH, help="The service's stoker.toml, to which the App is added. [default: the user's]"
)
@click.option(
    "--folder", type=_PATH, help="Where the key and the webhook secret go. [default: beside the user's stoker.toml]"
)
@click.option(
    "--port",
    type=click.IntRange(0, 65_535),
    default=0,
    metavar="PORT",
    help="The port on loopback to which the browser returns. [default: a free one]",
)
@output.json_option
def github_app(
    organisation: str,
    url: str | None,
    runners: bool,
    repository: str,
    rerun_lost: bool,
    comment: bool,
    name: str | None,
    permissions: tuple[str, ...],
    events: tuple[str, ...],
    api_url: str | None,
    config: Path | None,
    folder: Path | None,
    port: int,
    as_json: bool,
) -> None:
    """Create the service's GitHub App, and store its key.

    Run it as the service's user. You confirm in a browser, which may be on another machine.
    """
    if runners and (url or events):
        raise StokerError("an App for --runners has no webhook", "leave out --url and --event")
    if not runners and (repository or rerun_lost or comment):
        raise StokerError("--repo, --rerun-lost and --comment are for an App that starts runners", "add --runners")
    settings = files.load(None, config if config and config.exists() else None)
    if settings.github.app_id:
        hint = "to create another, remove 'app_id', 'private_key_file' and 'webhook_secret_file' from [github]"
        raise StokerError(f"the configuration already names the App {settings.github.app_id}", hint)
    github = replace(settings.github, api=api_url or settings.github.api)
    parse_api_url(github.api, has_token=True)
    service_url = "" if runners else _service_url(settings, url)
    name = default_name(organisation or socket.gethostname()) if name is None else name
    address = form_address(github.server_url, organisation)
    runner_app = None
    if runners:
        runner_app = RunnerApp(runner_target(github.server_url, organisation, repository), rerun_lost, comment)
        manifest = runner_app.manifest(name, permissions)
    else:
        manifest = build_manifest(name, f"{github.server_url}/{organisation}", service_url, permissions, events)
    path, folder = config or files.user_file(), (folder or files.user_file().parent).absolute()
    check_folder(folder)
    with BrowserHandshake(manifest, address, port) as handshake:
        _print_instructions(manifest, handshake, runners)
        app, saved = _receive_app(handshake, github.api, folder)
    if not saved["private_key_file"].is_relative_to(folder):
        output.note(f"{folder} could not be written after all, so move the files to a lasting place", "warning")
    credentials: dict[str, str | int] = {"app_id": app.id, "private_key_file": str(saved["private_key_file"])}
    if service_url and app.webhook_secret:
        credentials["webhook_secret_file"] = str(saved["webhook_secret_file"])
    left_to_do = _configure(path, settings, _new_keys(settings, github, service_url, credentials))
    install_url = f"{app.html_url}/installations/new"
    steps = [left_to_do] if left_to_do else []
    if runner_app:
        steps += runner_app.next_steps(install_url, path)
    else:
        steps += _next_steps(settings, install_url, "webhook_secret_file" in credentials)
    if as_json:
        output.print_json(
            credentials
            | {"name": app.name, "install_url": install_url, "configured": not left_to_do, "next_steps": steps}
        )
        return
    places = " and ".join(map(str, saved.values()))
    output.echo(f"\nCreated the App '{one_line(app.name)}' ({app.id}). Its secrets are in {places}.")
    output.echo("Next:" if left_to_do else f"It is now named in {path}. Next:")
    for number, step in enumerate(steps, 1):
        output.echo(f"{number}. {step}")
