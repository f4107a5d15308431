"""`stoker artifacts`: lists or unpacks a run's artifacts."""

import zipfile
from pathlib import Path

import click

from stoker.cli.options import RUN_ID
from stoker.cli.runs.arguments import find_run, split_run_id
from stoker.cli.terminal import output
from stoker.config.files import home
from stoker.errors import MachineError, StokerError, suggest
from stoker.store.history import documents
from stoker.store.store import Store
from stoker.wording import format_size, one_line


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as files:
            files.extractall(folder)
    except zipfile.BadZipFile as error:
        raise MachineError(f"{archive} is damaged: {error}", "create it again with 'stoker rerun'") from None
    except OSError as error:
        raise StokerError(f"cannot unpack into {folder}: {error}", "name another folder") from None


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN] [NAME]...")
@click.option("--to", "folder", type=click.Path(path_type=Path), metavar="FOLDER", help="Unpack each into FOLDER/NAME.")
@click.option("--attempt", type=RUN_ID, metavar="N", help="Only the artifacts that this attempt of the run uploaded.")
@output.json_option
def artifacts(words: tuple[str, ...], folder: Path | None, attempt: int | None, as_json: bool) -> None:
    """List a run's artifacts, or unpack them.

    RUN defaults to this project's latest run.
    """
    run_id, names = split_run_id(words)
    with Store(home()) as store:
        run = find_run(store, run_id)
        if attempt and attempt > run.attempt:
            raise StokerError(f"run {run.id} has no attempt {attempt}", f"its latest attempt is {run.attempt}")
        found = store.artifacts.list_for_attempt(run.id, attempt) if attempt else store.artifacts.list_current(run.id)
        known = [artifact.name for artifact in found]
        for name in names:
            if name not in known:
                raise StokerError(f"run {run.id} has no artifact '{name}'", suggest(name, known))
        chosen = [
            (artifact, store.artifacts.path(artifact)) for artifact in found if not names or artifact.name in names
        ]
    if folder:
        for artifact, _ in chosen:
            if (folder / artifact.name).is_dir() and any((folder / artifact.name).iterdir()):
                raise StokerError(f"{folder / artifact.name} already holds files", "remove it, or name another folder")
        for artifact, archive in chosen:
            _unpack(archive, folder / artifact.name)
    places = [str(folder / artifact.name if folder else archive) for artifact, archive in chosen]
    with_paths = list(zip((artifact for artifact, _ in chosen), places, strict=True))
    if as_json:
        local = [
            documents.extend(documents.artifact_document(artifact), documents.LocalArtifact, path=place)
            for artifact, place in with_paths
        ]
        output.print_json({"artifacts": local})
    else:
        rows = [
            [one_line(artifact.name), format_size(artifact.size), output.dim(place)] for artifact, place in with_paths
        ]
        output.echo(output.table(rows) or f"Run {run.id} has no artifact.")
