"""Unpacks and starts Stoker on another machine.

This file is sent as text to a machine that has only Python, so it may use only the standard library.
"""

import os
import sys
import time

UNUSED_DAYS = 30


def platform() -> str:
    """Return this machine's platform, such as 'cp312-x86_64-glibc2.35'."""
    try:
        libc = (os.confstr("CS_GNU_LIBC_VERSION") or "").replace(" ", "")
    except (OSError, ValueError):
        libc = ""
    system = (libc or "musl") if sys.platform == "linux" else sys.platform
    return f"cp3{sys.version_info.minor}-{os.uname().machine}-{system}"


def folder(version: str) -> str:
    """Return a version's folder. It names the platform, since different machines may share a home directory."""
    data = os.environ.get("XDG_DATA_HOME", "").strip() or "~/.local/share"
    home = os.path.expanduser(os.environ.get("STOKER_HOME") or f"{data}/stoker")
    return os.path.abspath(f"{home}/versions/{version}-{platform()}")


def is_installed(version: str) -> bool:
    return os.path.exists(f"{folder(version)}/__main__.py")


def remove_unused(versions: str) -> None:
    """Remove the entries of a folder that have long been unused. Whoever uses one updates its time."""
    import shutil
    from contextlib import suppress

    for entry in os.scandir(versions):
        with suppress(OSError):
            if entry.stat().st_mtime < time.time() - UNUSED_DAYS * 86_400:
                shutil.rmtree(entry.path)


def install(version: str, archive: bytes) -> None:
    """Unpack an archive atomically, even if other processes do the same. Remove versions that have long been unused."""
    import io
    import shutil
    import tempfile
    import zipfile

    target = folder(version)
    versions = os.path.dirname(target)
    os.makedirs(os.path.dirname(versions), 0o700, exist_ok=True)
    os.makedirs(versions, exist_ok=True)
    remove_unused(versions)
    draft = tempfile.mkdtemp(dir=versions, prefix="draft-")
    try:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(draft)
        os.rename(draft, target)
    except OSError:
        if not is_installed(version):
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def start(version: str, module: str, *args: str) -> None:
    """Replace this process with `python -m MODULE ARGS` of that version, which sees no other packages."""
    os.utime(folder(version))
    os.execv(sys.executable, [sys.executable, "-IS", folder(version), module, *args])


def install_and_start(version: str, module: str, *args: str) -> None:
    """Start a version, after asking for its archive over standard input and output if it is not installed.

    Each message begins on a new line, since a login script may have printed something before it.
    """
    try:
        if not is_installed(version):
            print(f"\nstoker-needs {platform()}", flush=True)
            size = int(sys.stdin.buffer.readline() or sys.exit(1))
            install(version, sys.stdin.buffer.read(size))
        print("\nstoker-starts", flush=True)
        start(version, module, *args)
    except OSError as error:
        sys.exit(f"cannot install Stoker in {os.path.dirname(folder(version))}: {error.strerror}")
