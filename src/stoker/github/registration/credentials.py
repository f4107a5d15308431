"""Exchanges GitHub's code for the new App's credentials, and stores them. GitHub hands them over only once."""

import itertools
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from stoker.errors import MachineError
from stoker.github.client import GitHubClient

_TIMEOUT = 30


class CreatedApp(Struct):
    """What Stoker keeps of GitHub's reply. It signs in no users, and so has no use for the client secret."""

    id: int
    name: str
    html_url: str
    pem: str
    webhook_secret: str | None


async def exchange_code(api: str, code: str) -> CreatedApp:
    client = GitHubClient(api, _TIMEOUT)
    try:
        return (await client.send("POST", client.url(f"app-manifests/{code}/conversions"), "", "")).decode(CreatedApp)
    finally:
        await client.close()


def check_folder(folder: Path) -> None:
    """Create the folder, and make sure that a key can be written there, before there is one to lose."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(bytes(8192))
    except OSError as error:
        raise MachineError(f"cannot write to {folder}: {error.strerror}", "name another with --folder") from None


def _write_new(folder: Path, stem: str, suffix: str, text: str) -> Path:
    """Write a file that only its owner can read. If the name is taken, add a number."""
    paths = (folder / f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in itertools.count(1))
    path = next(path for path in paths if not os.path.lexists(path))
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    return path


def _write_all(app: CreatedApp, folder: Path) -> dict[str, Path]:
    stem = f"github-app-{app.id}"
    files = {"private_key_file": _write_new(folder, stem, ".pem", app.pem)}
    if app.webhook_secret:
        files["webhook_secret_file"] = _write_new(folder, stem, ".webhook-secret", f"{app.webhook_secret}\n")
    return files


def save_credentials(app: CreatedApp, folder: Path) -> dict[str, Path]:
    """Return the files by their keys under `[github]`. If the folder fails after all, they go to a temporary one."""
    with suppress(OSError):
        return _write_all(app, folder)
    try:
        return _write_all(app, Path(tempfile.mkdtemp(prefix="stoker-github-app-")))
    except OSError as error:
        message = f"the App {app.id} was created, but its key cannot be stored: {error.strerror}"
        raise MachineError(message, f"make a new key and webhook secret in the settings of {app.html_url}") from None
