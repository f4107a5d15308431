"""Unpacks archives. No member is written outside the target, either by its name or through an existing link."""

import os
import shutil
import tarfile
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import IO

from stoker.errors import StokerError

TAR_ERRORS = (tarfile.TarError, ArithmeticError, EOFError, LookupError, RecursionError, ValueError)
"""The exceptions that reading a forged or broken tar file can raise."""


def _prepare_path(target: Path, name: str, is_folder: bool) -> Path:
    """Check that a member stays inside `target`, and create its folder. Return its path."""
    root = Path(os.path.realpath(target))
    path = root / name
    if (
        name.startswith("/")
        or ".." in path.parts
        or (path != root and not Path(os.path.realpath(path.parent)).is_relative_to(root))
    ):
        raise StokerError(f"the archive holds {name!r}, which leads outside {root}")
    (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
    return path


def write_file(content: IO[bytes], target: Path, name: str) -> Path:
    """Write a file in place of any old one. As when it is overwritten, an executable file stays executable."""
    path = _prepare_path(target, name, is_folder=False)
    old_mode = path.stat().st_mode & 0o777 if path.is_file() and not path.is_symlink() else None
    path.unlink(missing_ok=True)
    with path.open("xb") as file:
        shutil.copyfileobj(content, file)
    if old_mode is not None:
        path.chmod(old_mode)
    return path


def add(archive: tarfile.TarFile, path: str, name: str) -> None:
    """Add one file, folder or link with its time to the nanosecond, which build tools compare."""

    def with_exact_time(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.pax_headers = {"mtime": f"{Decimal(os.lstat(path).st_mtime_ns).scaleb(-9):f}"}
        return member

    archive.inodes.clear()  # type: ignore[attr-defined]  # so that a hard link is stored as a file
    archive.add(path, name, recursive=False, filter=with_exact_time)


def set_mode_and_time(path: Path, member: tarfile.TarInfo) -> None:
    if not path.is_symlink():
        path.chmod(member.mode & 0o777)
    nanoseconds = int(Decimal(member.pax_headers.get("mtime", member.mtime)).scaleb(9))
    os.utime(path, ns=(nanoseconds, nanoseconds), follow_symlinks=False)


def extract(archive: tarfile.TarFile, member: tarfile.TarInfo, target: Path, name: str) -> None:
    """Extract one member to `name` under `target`. With an empty name, the member becomes the target itself.

    A folder does not get its mode and time, since its files are still to come.
    """
    if member.isdir():
        _prepare_path(target, name, is_folder=True)
    elif member.issym():
        if Path(name) == Path():  # later members would be written wherever the link leads
            raise StokerError(f"the archive makes a link of {target}")
        path = _prepare_path(target, name, is_folder=False)
        path.unlink(missing_ok=True)
        path.symlink_to(member.linkname)
        set_mode_and_time(path, member)
    elif content := archive.extractfile(member):
        set_mode_and_time(write_file(content, target, name), member)


def untar(file: IO[bytes], target: Path, check: Callable[[], None], has_top_folder: bool = True) -> None:
    """Unpack a tar file so that its top folder, if any, becomes `target`, which appears complete or not at all."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        with tarfile.open(fileobj=file) as archive:
            for member in archive:
                check()
                extract(archive, member, partial, member.name.partition("/")[2] if has_top_folder else member.name)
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
