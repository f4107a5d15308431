"""The built-in actions/upload-artifact, actions/upload-artifact/merge and actions/download-artifact."""

import io
import os
import re
import tempfile
import zipfile
from pathlib import Path

from stoker.errors import StokerError, suggest
from stoker.protocol import job_api, storage_rules
from stoker.wording import plural
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.connection import UploadStream
from stoker.worker.files import archives, globs
from stoker.worker.steps.running_step import RunningStep


def _find_files(
    patterns: list[globs.GlobPattern], resolve: globs.PathResolver | None, inputs: ActionInputs
) -> dict[str, Path]:
    """Return the matching files by their names in the artifact, which are relative to the search paths' common
    ancestor.
    """
    roots, hidden = globs.roots(patterns), inputs.flag("include-hidden-files")
    found = (match for root in roots for match in globs.search(patterns, root, True, hidden, resolve))
    files = [(path, host_path) for path, host_path in found if host_path.is_file()]
    if not files:
        return {}
    top = Path(os.path.commonpath(roots))
    return {str(path.relative_to(top.parent if path == top else top)): host_path for path, host_path in files}


def upload(running: RunningStep, inputs: ActionInputs) -> None:
    job_files = running.executor.files
    patterns = job_files.patterns(inputs.required("path").splitlines())
    with job_files.reading(patterns, follow=True) as resolve:
        _upload(running, inputs, _find_files(patterns, resolve, inputs))


def _upload(running: RunningStep, inputs: ActionInputs, files: dict[str, Path]) -> None:
    if_none = inputs.choice("if-no-files-found", "warn", "error", "ignore")
    if not files:
        message = f"No files were found at {', '.join(inputs.lines('path'))}, so no artifact is uploaded"
        if if_none == "error":
            raise StokerError(message)
        if if_none == "warn":
            running.log.annotate("warning", message)
        else:
            running.log.say(message)
        return
    name = inputs.text("name", "artifact")
    if not inputs.flag("archive", default=True):
        if len(files) > 1:
            raise StokerError(f"'archive: false' takes one file, and {len(files)} were found", "narrow 'path'")
        name, path = next((os.path.basename(member), path) for member, path in files.items())
        files = {name: path}
    _save(running, inputs, name, files)


def _save(running: RunningStep, inputs: ActionInputs, name: str, files: dict[str, Path]) -> None:
    storage_rules.check_artifact_name(name)
    for member in files:
        storage_rules.check_artifact_path(member)
    if (level := inputs.number("compression-level", 6)) > 9:
        raise StokerError(f"'compression-level' runs from 0 to 9, not to {level}")
    target = UploadStream(running.api)
    with (
        io.BufferedWriter(target, job_api.CHUNK) as stream,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=level, strict_timestamps=False) as archive,
    ):
        for member, path in files.items():
            running.check()
            archive.write(path, os.fsencode(member).decode(errors="replace"))
    request = job_api.SaveArtifact(target.handle, name, inputs.flag("overwrite"), inputs.number("retention-days", 0))
    artifact = running.api.call(request, job_api.StoredArtifact)
    running.log.say(f"Uploaded '{name}': {plural(len(files), 'file')}, {artifact.blob.size:,} bytes")
    running.effects.outputs |= {"artifact-id": str(artifact.id), "artifact-digest": artifact.digest, "artifact-url": ""}


def _choose(artifacts: list[job_api.StoredArtifact], inputs: ActionInputs) -> list[job_api.StoredArtifact]:
    """Return the artifacts that the inputs select by name, id or pattern."""
    name, ids = inputs.text("name"), re.findall(r"[^,\s]+", inputs.text("artifact-ids"))
    if name and ids:
        raise StokerError("'name' and 'artifact-ids' cannot be combined", "drop one")
    if not name and not ids:
        return [artifact for artifact in artifacts if globs.name_matches(inputs.text("pattern", "*"), artifact.name)]
    if chosen := [artifact for artifact in artifacts if artifact.name == name or str(artifact.id) in ids]:
        return chosen
    hint = suggest(name, (artifact.name for artifact in artifacts)) or "does this job need the one that uploads it?"
    raise StokerError(f"the run has no artifact '{name or ', '.join(ids)}'", hint)


def download(running: RunningStep, inputs: ActionInputs) -> None:
    folders, own = running.job.folders, running.job.contexts.github["repository"]
    if inputs.text("repository", own).lower() != own.lower():
        raise StokerError("artifacts of another repository cannot be downloaded", "drop 'repository'")
    job_files = running.executor.files
    folder = job_files.resolve(inputs.text("path"))
    available = running.api.call(
        job_api.ListArtifacts(inputs.number("run-id", 0) or None), list[job_api.StoredArtifact]
    )
    chosen = _choose(available, inputs)
    together = inputs.text("name") or inputs.flag("merge-multiple") or (len(chosen) == 1 and inputs.version >= (5,))
    for artifact in chosen:
        target = folder if together else folder / artifact.name
        with tempfile.TemporaryFile(dir=folders.root) as file, job_files.writing(target) as host_path:
            host_path.mkdir(parents=True, exist_ok=True)
            running.api.download(artifact.blob, file)
            if inputs.flag("skip-decompress"):
                archives.write_file(file, host_path, f"{artifact.name}.zip")
            else:
                archives.unzip(file, host_path, running.check)
        running.log.say(f"Downloaded '{artifact.name}' to {target}")
    if not chosen:
        running.log.say("There is no artifact to download")
    running.effects.outputs["download-path"] = str(folder)


def merge(running: RunningStep, inputs: ActionInputs) -> None:
    pattern, root = inputs.text("pattern", "*"), running.job.folders.root
    available = running.api.call(job_api.ListArtifacts(), list[job_api.StoredArtifact])
    if not (chosen := [artifact for artifact in available if globs.name_matches(pattern, artifact.name)]):
        raise StokerError(
            f"the run has no artifact that fits '{pattern}'", "does this job need those that upload them?"
        )
    separate, hidden, delete = map(inputs.flag, ("separate-directories", "include-hidden-files", "delete-merged"))
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        top = Path(scratch)
        for artifact in chosen:
            with tempfile.TemporaryFile(dir=root) as file:
                running.api.download(artifact.blob, file)
                archives.unzip(file, top / artifact.name if separate else top, running.check)
        found = globs.search(globs.parse(["."], top, top), top, False, hidden)
        files = {str(path.relative_to(top)): path for path, _ in found if path.is_file()}
        _save(running, inputs, inputs.text("name", "merged-artifacts"), files)
    if delete:
        for artifact in chosen:
            running.api.call(job_api.DeleteArtifact(artifact.id), int)
