"""`stoker artifacts`."""

import zipfile
from pathlib import Path

import click

from stoker.cli import output
from stoker.cli.lookup import RUN_ID, find_run, split_run
from stoker.config.files import home
from stoker.errors import MachineError, StokerError, suggest
from stoker.store.history import documents
from stoker.store.store import Store


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as files:
            files.extractall(folder)
    except zipfile.BadZipFile as error:
        raise MachineError(f"{archive} is damaged: {error}", "make it again with 'stoker rerun'") from None
    except OSError as error:
        raise StokerError(f"cannot unpack into {folder}: {error}", "name another folder") from None


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN] [NAME]...")
@click.option("--to", "folder", type=click.Path(path_type=Path), metavar="FOLDER", help="Unpack each into FOLDER/NAME.")
@click.option("--attempt", type=RUN_ID, metavar="N", help="Those that were uploaded in this attempt of the run.")
@output.json_option
def artifacts(words: tuple[str, ...], folder: Path | None, attempt: int | None, as_json: bool) -> None:
    """List a run's artifacts, or unpack them.

    RUN defaults to this project's last.
    """
    run_id, names = split_run(words)
    with Store(home()) as store:
        run = find_run(store, run_id)
        if attempt and attempt > run.attempt:
            raise StokerError(f"run {run.id} has no attempt {attempt}", f"its last is {run.attempt}")
        found = store.artifacts.uploaded_in(run.id, attempt) if attempt else store.artifacts.of_run(run.id)
        known = {one.name: one for one in found}
        for name in names:
            if name not in known:
                raise StokerError(f"run {run.id} has no artifact '{name}'", suggest(name, known))
        chosen = [(one, store.artifacts.path(one)) for name, one in known.items() if not names or name in names]
    if folder:
        for one, _ in chosen:
            if (folder / one.name).is_dir() and any((folder / one.name).iterdir()):
                raise StokerError(f"{folder / one.name} already holds files", "remove it, or name another folder")
        for one, archive in chosen:
            _unpack(archive, folder / one.name)
    places = [str(folder / one.name if folder else archive) for one, archive in chosen]
    listed = list(zip((one for one, _ in chosen), places, strict=True))
    if as_json:
        local = [
            documents.extend(documents.artifact_document(artifact), documents.LocalArtifact, path=place)
            for artifact, place in listed
        ]
        output.document({"artifacts": local})
    else:
        rows = [[output.one_line(one.name), output.size(one.size), output.faint(place)] for one, place in listed]
        output.say(output.table(rows) or f"Run {run.id} has no artifact.")
