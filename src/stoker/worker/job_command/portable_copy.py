"""Keeps a copy of Stoker in the tool cache, with a Python that runs in any image."""

import io
import os
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from stoker.errors import MachineError
from stoker.remote_install import bundle, installer, portable
from stoker.worker.workspace import JobFolders


class PortableCopy(Struct, frozen=True):
    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "runtime/run"

    @property
    def code(self) -> Path:
        """Python runs this folder with the name of a module, and then that module's arguments."""
        return self.folder / "code"


def _fill(copy: PortableCopy, home: Path) -> None:
    if not (python := portable.tool_files("runtime")):
        raise MachineError("this machine's Python cannot be copied, since 'ldd' is not installed")
    portable.write_files(python, copy.folder)
    zipfile.ZipFile(io.BytesIO(bundle.archive(installer.platform(), home))).extractall(copy.code)


def portable_copy(folders: JobFolders) -> PortableCopy:
    """Return the copy of this version. The first job that needs it makes it, and removes those long unused."""
    copies = folders.tools / "stoker"
    copy = PortableCopy(copies / f"{bundle.version()}-{installer.platform()}-{int(os.stat(sys.executable).st_mtime)}")
    if not copy.folder.exists():
        copies.mkdir(exist_ok=True)
        installer.remove_unused(str(copies))
        with tempfile.TemporaryDirectory(dir=copies) as scratch:
            _fill(draft := PortableCopy(Path(scratch, "draft")), folders.store)
            with suppress(OSError):  # another job was first
                draft.folder.rename(copy.folder)
    os.utime(copy.folder)
    return copy
