"""Unpacks archives. No member is written outside the target, either by its name or through an existing link."""

import os
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from stoker.errors import StokerError

TAR_ERRORS = (tarfile.TarError, EOFError, LookupError, OverflowError, RecursionError, ValueError)
"""The exceptions that reading a forged or broken tar file can raise."""


def _prepare_path(target: Path, name: str, is_folder: bool) -> Path:
    """Check that a member stays inside `target`, create its folder and remove any old file. Return its path."""
    root = Path(os.path.realpath(target))
    path = root / name
    if (
        name.startswith("/")
        or ".." in path.parts
        or (path != root and not Path(os.path.realpath(path.parent)).is_relative_to(root))
    ):
        raise StokerError(f"the archive holds {name!r}, which leads outside {root}")
    (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
    if not is_folder:
        path.unlink(missing_ok=True)
    return path


def write_file(content: IO[bytes], target: Path, name: str) -> Path:
    path = _prepare_path(target, name, is_folder=False)
    with path.open("xb") as file:
        shutil.copyfileobj(content, file)
    return path


def extract(archive: tarfile.TarFile, member: tarfile.TarInfo, target: Path, name: str) -> None:
    """Extract one member to `name` under `target`. With an empty name, the member becomes the target itself."""
    if member.isdir():
        _prepare_path(target, name, is_folder=True)
    elif member.issym():
        if Path(name) == Path():  # later members would be written wherever the link leads
            raise StokerError(f"the archive makes a link of {target}")
        _prepare_path(target, name, is_folder=False).symlink_to(member.linkname)
    elif content := archive.extractfile(member):
        path = write_file(content, target, name)
        path.chmod(member.mode & 0o777)
        os.utime(path, (member.mtime, member.mtime))


def untar(file: IO[bytes], target: Path, check: Callable[[], None]) -> None:
    """Unpack a tar file so that its top folder becomes `target`, which appears complete or not at all."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        with tarfile.open(fileobj=file) as archive:
            for member in archive:
                check()
                extract(archive, member, partial, member.name.partition("/")[2])
    except TAR_ERRORS as error:
        raise StokerError(f"the archive for {target} is damaged: {error}") from None
    partial.rename(target)


def unzip(file: IO[bytes], target: Path, check: Callable[[], None]) -> None:
    """Unpack a zip file. As on GitHub, file modes are lost and no link is created."""
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                check()
                name = member.filename.lstrip("/")
                if member.is_dir():
                    _prepare_path(target, name, is_folder=True)
                else:
                    with archive.open(member) as content:
                        write_file(content, target, name)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise StokerError(f"the archive cannot be unpacked: {error}", "upload it again") from None
