"""`stoker trust`: marks a checkout's stoker.toml as trusted."""

from pathlib import Path

import click

from stoker.cli.terminal import output
from stoker.config import files
from stoker.config import trust as records
from stoker.errors import StokerError
from stoker.files import read_text
from stoker.project.location import find_project
from stoker.wording import strip_escapes


def _accept(path: Path) -> list[str]:
    """Record the file as trusted, and return its keys that need trust."""
    if not path.is_file():
        raise StokerError(f"there is no {path}", "only a checkout's own file needs to be trusted")
    text = read_text(path)
    keys = records.keys_needing_trust(files.parse(path, text))
    records.accept(path, text)
    return [".".join(key) for key in keys]


@click.command()
@click.option("--revoke", is_flag=True, help="Stop trusting the file.")
@output.json_option
def trust(revoke: bool, as_json: bool) -> None:
    """Trust the current content of this checkout's stoker.toml.

    An untrusted file may only describe hardware, since its other keys can run commands on this machine or turn off its
    safeguards. Read the file first. After any edit it has to be trusted again.
    """
    path, keys = find_project().tree.root / files.FILE_NAME, []
    if revoke:
        message = f"{path} is no longer trusted." if records.revoke(path) else f"{path} was not trusted."
    else:
        keys = _accept(path)
        message = "\n  ".join([f"{path} is trusted until it is next edited." + (" It sets:" if keys else ""), *keys])
    if as_json:
        output.print_json({"file": str(path), "trusted": not revoke, "keys": keys})
    else:
        output.echo(strip_escapes(message))
