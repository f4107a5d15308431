"""`stoker backup` and `stoker restore`."""

from pathlib import Path

import click

from stoker.cli.terminal import output
from stoker.config.files import home
from stoker.errors import StokerError
from stoker.store.maintenance import backup as archive
from stoker.store.maintenance.orphaned_files import has_database
from stoker.store.store import Store
from stoker.wording import format_size, plural


@click.command()
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False, readable=False))
@output.json_option
def backup(file: Path, as_json: bool) -> None:
    """Write the store to a zip file, even while the server is running.

    It holds runs, logs, artifacts, results, tokens and the encrypted secrets, but not their key.
    """
    if not has_database(home()):
        raise StokerError(f"there is no store in {home()}", "set STOKER_HOME to the service's folder")
    if not (target := file.resolve()).parent.is_dir():
        raise StokerError(f"there is no folder {target.parent}", "create it first")
    if target.is_relative_to(home()):
        raise StokerError(f"{file} is inside the store, and would be lost with it", "name a file elsewhere")
    with Store(home()) as store:
        runs = archive.write(store, target)
    if as_json:
        output.print_json({"file": str(target), "size": target.stat().st_size, "runs": runs})
    else:
        output.echo(f"Wrote {plural(runs, 'run')} to {file} ({format_size(target.stat().st_size)}).")


@click.command()
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False, exists=True))
@output.json_option
def restore(file: Path, as_json: bool) -> None:
    """Make a new store from a backup.

    Runs that were in progress when the backup was made are marked as cancelled.
    """
    runs, set_aside = archive.restore(file, home())
    if as_json:
        output.print_json({"home": str(home()), "runs": runs, "set_aside": set_aside and str(set_aside)})
    else:
        output.echo(f"Restored {plural(runs, 'run')} to {home()}.")
        if set_aside:
            output.echo(f"What an earlier store had left there is now in {set_aside}.")
