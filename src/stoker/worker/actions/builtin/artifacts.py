"""The built-in actions/upload-artifact, actions/upload-artifact/merge and actions/download-artifact."""

import hashlib
import io
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from stoker.errors import StokerError, suggest
from stoker.protocol import job_api, storage_rules
from stoker.wording import plural
from stoker.worker.actions.builtin.running import Declined
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.connection import UploadStream
from stoker.worker.files import archives, globs
from stoker.worker.files.name_patterns import select_names
from stoker.worker.steps.running_step import RunningStep


def _includes_hidden_files(inputs: ActionInputs) -> bool:
    """Before 3.2 and 4.4, hidden files were always included."""
    return inputs.version < (3, 2) or (4,) <= inputs.version < (4, 4) or inputs.flag("include-hidden-files")


def _find_files(
    patterns: list[globs.GlobPattern], resolve: globs.PathResolver | None, inputs: ActionInputs
) -> dict[str, Path]:
    """Return the matching files by their names in the artifact, which are relative to the search paths' common
    ancestor.
    """
    roots, hidden = globs.roots(patterns), _includes_hidden_files(inputs)
    found = (match for root in roots for match in globs.search(patterns, root, True, hidden, resolve))
    files = [(path, host_path) for path, host_path in found if host_path.is_file()]
    if not files:
        return {}
    top = Path(os.path.commonpath(roots))
    return {str(path.relative_to(top.parent if path == top else top)): host_path for path, host_path in files}


def _report_no_files(running: RunningStep, inputs: ActionInputs, if_none: str) -> None:
    message = f"No files were found at {', '.join(inputs.lines('path'))}, so no artifact is uploaded"
    if if_none == "error" or inputs.version < (2,):
        raise StokerError(message)
    if if_none == "warn":
        running.log.annotate("warning", message)
    else:
        running.log.say(message)


def upload(running: RunningStep, inputs: ActionInputs) -> None:
    if_none = inputs.choice("if-no-files-found", "warn", "error", "ignore")
    job_files, lines = running.executor.files, inputs.required("path").splitlines()
    if inputs.version >= (2,):
        globs.refuse_relative_parts(lines)
    patterns = job_files.patterns(lines)
    with job_files.reading(patterns, follow=True) as resolve:
        files = _find_files(patterns, resolve, inputs)
        if not files:
            _report_no_files(running, inputs, if_none)
        elif inputs.flag("archive", default=True):
            _save(running, inputs, inputs.text("name", "artifact"), files)
        elif len(files) == 1:
            _save(running, inputs, os.path.basename(*files), files, is_zip=False)
        else:
            raise StokerError(f"'archive: false' takes one file, and {len(files)} were found", "narrow 'path'")


def _write_zip(running: RunningStep, inputs: ActionInputs, files: dict[str, Path], stream: IO[bytes]) -> None:
    for member in files:
        storage_rules.check_artifact_path(member)
    if (level := inputs.number("compression-level", 6)) > 9:
        raise StokerError(f"'compression-level' runs from 0 to 9, not to {level}")
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=level, strict_timestamps=False) as archive:
        for member, path in files.items():
            running.check()
            archive.write(path, os.fsencode(member).decode(errors="replace"))


def _save(running: RunningStep, inputs: ActionInputs, name: str, files: dict[str, Path], is_zip: bool = True) -> None:
    storage_rules.check_artifact_name(name)
    days, overwrite = inputs.number("retention-days", 0), inputs.flag("overwrite")
    target = UploadStream(running.api)
    with io.BufferedWriter(target, job_api.CHUNK) as stream:
        if is_zip:
            _write_zip(running, inputs, files, stream)
        else:
            with next(iter(files.values())).open("rb") as file:
                shutil.copyfileobj(file, stream)
    request = job_api.SaveArtifact(target.handle, name, overwrite, days, is_zip=is_zip, append=inputs.version < (4,))
    artifact = running.api.call(request, job_api.StoredArtifact)
    running.log.say(f"Uploaded '{name}': {plural(len(files), 'file')}, {target.size:,} bytes")
    github, outputs = running.job.contexts.github, running.effects.outputs
    if inputs.version >= (4,):
        outputs["artifact-id"] = str(artifact.id)
    if inputs.version >= (4, 1):
        run_url = f"{github['server_url']}/{github['repository']}/actions/runs/{github['run_id']}"
        outputs["artifact-url"] = artifact.url or f"{run_url}/artifacts/{artifact.id}"
    if inputs.version >= (4, 5):
        outputs["artifact-digest"] = artifact.digest


def _matching(artifacts: list[job_api.StoredArtifact], pattern: str) -> list[job_api.StoredArtifact]:
    names = select_names(pattern, [artifact.name for artifact in artifacts])
    return [artifact for artifact in artifacts if artifact.name in names]


def _parse_ids(text: str) -> set[int]:
    ids = set()
    for word in filter(None, map(str.strip, text.split(","))):
        if not (digits := re.match("[0-9]{1,18}", word)):
            raise StokerError(
                f"'{word}' is not an artifact's id", "give numbers in 'artifact-ids', with commas between"
            )
        ids.add(int(digits[0]))
    return ids


def _choose(
    running: RunningStep, artifacts: list[job_api.StoredArtifact], inputs: ActionInputs
) -> list[job_api.StoredArtifact]:
    """Return the artifacts that the inputs select by name, id or pattern."""
    name, written_ids, pattern = map(inputs.text, ("name", "artifact-ids", "pattern"))
    if name and written_ids:
        raise StokerError("'name' and 'artifact-ids' cannot be combined", "drop one")
    if not name and not written_ids:
        return _matching(artifacts, pattern) if pattern else artifacts
    ids = _parse_ids(written_ids)
    if not (chosen := [artifact for artifact in artifacts if artifact.name == name or artifact.id in ids]):
        hint = suggest(name, (artifact.name for artifact in artifacts)) or "does this job need the one that uploads it?"
        raise StokerError(f"the run has no artifact '{name or written_ids}'", hint)
    if missing := sorted(ids - {artifact.id for artifact in chosen}):
        running.log.annotate("warning", f"The run has no artifact with the id {', '.join(map(str, missing))}")
    return chosen


def _list_available(running: RunningStep, inputs: ActionInputs) -> list[job_api.StoredArtifact]:
    """List the artifacts of the run that the step names. With a token, the real action can get those on GitHub."""
    own, token = running.job.contexts.github["repository"], inputs.text("github-token")
    if inputs.text("repository", own).lower() != own.lower() and "github-token" in inputs:
        if token:
            raise Declined("has no artifacts of another repository")
        raise StokerError("the artifacts of another repository are on GitHub", "give 'github-token' a token")
    request = job_api.ListArtifacts(inputs.number("run-id", 0) or None)
    try:
        return running.api.call(request, list[job_api.StoredArtifact])
    except StokerError as error:
        if token and request.run:
            raise Declined(f"cannot get that run's artifacts ({error.message})") from None
        raise


@contextmanager
def _downloaded(running: RunningStep, artifact: job_api.StoredArtifact, on_mismatch: str) -> Iterator[IO[bytes]]:
    """Provide an artifact's bytes as they were uploaded, after checking their digest."""
    digest = hashlib.sha256()
    with tempfile.TemporaryFile(dir=running.job.folders.root) as file:
        for chunk in running.api.chunks(artifact.blob, artifact.raw_file):
            digest.update(chunk)
            file.write(chunk)
        if digest.hexdigest() != artifact.digest:
            problem = f"artifact '{artifact.name}' has changed since it was uploaded: its digest differs"
            if on_mismatch == "error":
                raise StokerError(f"the {problem}", "upload it again, or set 'digest-mismatch: warn'")
            if on_mismatch == "warn":
                running.log.annotate("warning", f"The {problem}")
            elif on_mismatch == "info":
                running.log.say(f"The {problem}")
        file.seek(0)
        yield file


def _unpack(running: RunningStep, artifact: job_api.StoredArtifact, file: IO[bytes], target: Path, unzip: bool) -> None:
    """Put an artifact's files into `target`. A zip file is unpacked even if it was uploaded as a plain file."""
    name = artifact.file_name
    if unzip and name.lower().endswith(".zip"):
        archives.unzip(file, target, running.check)
    else:
        archives.write_file(file, target, name)


def download(running: RunningStep, inputs: ActionInputs) -> None:
    on_mismatch = inputs.choice("digest-mismatch", "error", "warn", "info", "ignore")
    unzip, job_files = not inputs.flag("skip-decompress"), running.executor.files
    default_path = inputs.required("name") if inputs.version < (2,) else ""
    folder = Path(os.path.normpath(job_files.resolve(inputs.text("path", default_path))))
    chosen = _choose(running, _list_available(running, inputs), inputs)
    together = inputs.text("name") or inputs.flag("merge-multiple") or (len(chosen) == 1 and inputs.version >= (5,))
    for artifact in chosen:
        target = folder if together else folder / artifact.name
        with (
            _downloaded(running, artifact, on_mismatch if inputs.version >= (8,) else "warn") as file,
            job_files.writing(target) as host_path,
        ):
            host_path.mkdir(parents=True, exist_ok=True)
            _unpack(running, artifact, file, host_path, unzip)
        running.log.say(f"Downloaded '{artifact.name}' to {target}")
    if not chosen:
        running.log.say("There is no artifact to download")
    running.effects.outputs["download-path"] = str(folder)


def merge(running: RunningStep, inputs: ActionInputs) -> None:
    pattern = inputs.text("pattern", "*")
    if not (chosen := _matching(running.api.call(job_api.ListArtifacts(), list[job_api.StoredArtifact]), pattern)):
        raise StokerError(
            f"the run has no artifact that fits '{pattern}'", "does this job need those that upload them?"
        )
    separate, delete = map(inputs.flag, ("separate-directories", "delete-merged"))
    with tempfile.TemporaryDirectory(dir=running.job.folders.root) as scratch:
        top = Path(scratch)
        for artifact in chosen:
            with _downloaded(running, artifact, "warn") as file:
                _unpack(running, artifact, file, top / artifact.name if separate else top, unzip=True)
        files = _find_files(globs.parse(["."], top, top), None, inputs)
        _save(running, inputs, inputs.text("name", "merged-artifacts"), files)
    if delete:
        for artifact in chosen:
            running.api.call(job_api.DeleteArtifact(artifact.id), int)
