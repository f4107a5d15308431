"""Work on the files that a job has uploaded. These calls wait for the disk, so the engine makes them in threads."""

import os
from pathlib import Path

from stoker.errors import StokerError
from stoker.protocol.job_api import ByteSpan


def arrange(path: Path, spans: list[ByteSpan]) -> int:
    """Rewrite the file so that it holds only these parts, in this order. Return its new size."""
    size = sum(span.size for span in spans)
    if [0, *(span.end for span in spans)] == [*(span.offset for span in spans), size]:
        os.truncate(path, size)
        return size
    with path.open("rb") as source:
        path.unlink()
        with path.open("wb") as target:
            for span in spans:
                offset = span.offset
                while offset < span.end:
                    if not (copied := os.sendfile(target.fileno(), source.fileno(), offset, span.end - offset)):
                        raise StokerError(f"the upload ends before byte {span.end:,}")
                    offset += copied
    return size


def _digest(path: Path) -> str:
    import hashlib

    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_artifact(path: Path, name: str, expected: str, is_zip: bool) -> str:
    """Turn an upload into a zip file that is safe to unpack with any tool, and return the upload's digest."""
    import zipfile

    digest = _digest(path)
    if expected and digest != expected:
        raise StokerError(f"the upload has the checksum {digest}, not {expected[:64]}", "upload it again")
    if not is_zip:
        plain = path.with_suffix(".plain")
        plain.unlink(missing_ok=True)  # a crash may have left a link to this very file, and renaming would do nothing
        path.rename(plain)
        try:
            with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
                archive.write(plain, name)
        finally:
            plain.unlink()
        return digest
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise StokerError(f"the artifact '{name}' is not a zip file: {error}") from None
    if outside := next((member for member in members if ".." in member.split("/")), None):
        raise StokerError(f"the artifact '{name}' holds {outside!r}, which leads outside its folder")
    return digest


def find_raw_file(path: Path) -> ByteSpan:
    """Return where `make_artifact` has put an upload that was no zip file. It is not compressed."""
    import zipfile

    with zipfile.ZipFile(path) as archive:
        size = archive.infolist()[0].file_size
        return ByteSpan(archive.start_dir - size, size)
