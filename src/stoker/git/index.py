"""Reads a checkout's index to learn which files it tracks.

It does not run git, since a job can configure its repository so that git runs any command.
"""

import os
import struct
from pathlib import Path

_STAT_SIZE = 40
"""The size in bytes of an entry's times, device, inode, mode, owner and size."""
_EXTENDED_FLAG = 0x40
_MAX_SIZE = 512 * 1024 * 1024


def _read_limited(path: Path) -> bytes:
    """Return a file's bytes, or none if it is not a regular file or is too large."""
    return path.read_bytes() if path.is_file() and path.stat().st_size < _MAX_SIZE else b""


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Decode the variable-length integer at an offset. Return it and the offset after it."""
    value = data[offset] & 0x7F
    while data[offset] & 0x80:
        offset += 1
        value = (value + 1) << 7 | data[offset] & 0x7F
    return value, offset + 1


def _parse_entries(data: bytes, id_size: int) -> dict[bytes, tuple[int, bytes]]:
    _, version, count = struct.unpack_from(">4sII", data)
    entry = struct.Struct(f">8xII{_STAT_SIZE - 16}x{id_size}sBx")
    found, offset, path = {}, 12, b""
    for _ in range(count):
        seconds, nanoseconds, blob, flags = entry.unpack_from(data, offset)
        start, prefix = offset + entry.size + (2 if flags & _EXTENDED_FLAG else 0), b""
        if version == 4:
            dropped, start = _read_varint(data, start)
            prefix = path[: len(path) - dropped]
        end = data.index(0, start)
        path = prefix + data[start:end]
        found[path] = (seconds * 1_000_000_000 + nanoseconds, blob)
        offset = end + 1 if version == 4 else offset + ((end - offset + 8) & ~7)
    return found


def read_tracked_files(root: Path) -> dict[bytes, tuple[int, bytes]]:
    """Return, for each tracked path, its modification time in nanoseconds as git last saw it, and its blob id."""
    try:
        folder = root / ".git"
        if not folder.is_dir():
            folder = root / os.fsdecode(_read_limited(folder).removeprefix(b"gitdir:").strip())
        id_size = 32 if b"objectformat = sha256" in _read_limited(folder / "config") else 20
        return _parse_entries(_read_limited(folder / "index"), id_size)
    except (OSError, ValueError, IndexError, struct.error):
        return {}


def blob_id(descriptor: int, id_size: int) -> bytes:
    """Return the id that git gives to the content of an open file."""
    import hashlib

    size = os.fstat(descriptor).st_size
    digest = hashlib.new("sha1" if id_size == 20 else "sha256", b"blob %d\0" % size, usedforsecurity=False)
    for offset in range(0, size, 1024 * 1024):
        digest.update(os.pread(descriptor, 1024 * 1024, offset))
    return digest.digest()
