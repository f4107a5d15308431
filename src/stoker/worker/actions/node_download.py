"""Fetches Node into the tool cache, laid out as actions/setup-node does."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from stoker.errors import MachineError
from stoker.git.credentials import without_credentials
from stoker.worker.files.archives import untar
from stoker.worker.files.downloads import UnavailableError, download, locked


def install(mirror: str, major: int, build: str, folder: Path, check: Callable[[], None]) -> Path:
    """Install the newest release of `major`, and return its `node`. `build` is, for example, x64, arm64 or x64-musl."""
    mirror = mirror.rstrip("/")
    with tempfile.TemporaryFile() as listing:
        download(f"{mirror}/latest-v{major}.x/SHASUMS256.txt", listing, check)
        entry = rf"^([0-9a-f]{{64}}) [ *](node-v({major}\.\d+\.\d+)-linux-{re.escape(build)}\.tar\.gz)\r?$"
        match = re.search(entry, listing.read(1 << 20).decode(errors="replace"), re.M)
    if not match:
        raise UnavailableError(f"{without_credentials(mirror)} lists no Node {major} for linux-{build}")
    expected, name, version = match.groups()
    target, complete = folder / version / build, folder / version / f"{build}.complete"
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / f".{major}.lock", check), tempfile.TemporaryFile(dir=folder) as archive:
        if not (complete.exists() and (target / "bin/node").exists()):
            download(f"{mirror}/v{version}/{name}", archive, check)
            if (actual := hashlib.file_digest(archive, "sha256").hexdigest()) != expected:
                hint = "run the job again, and if that fails too, check 'node_mirror' under [actions]"
                raise MachineError(f"{name} has the checksum {actual}, not the published {expected}", hint)
            archive.seek(0)
            shutil.rmtree(target, ignore_errors=True)
            untar(archive, target, check)
            complete.touch()
    return target / "bin/node"
