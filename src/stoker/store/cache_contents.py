"""Searches a cache entry for the paths of a job's folders.

The whole archive is searched as one stream, which covers the files, binary or not, and the targets of links.
"""

import gzip
import os
import re
import subprocess
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from stoker.protocol.job_api import CONTAINER_ROOT, SEEN_FROM_CONTAINER

OLD_ROOT = "a job folder of an earlier release"
"""Stands for a root that is not known in full. No job has it."""
_BESIDE = "beside:"
"""The prefix for the parent of a root. An entry names that if it has files outside the root, by relative names."""

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_PIECE = 1024 * 1024
_OVERLAP = 8192
_MAX_EXPANSION = 2000
"""An archive that unpacks to more than this many times its size, and a GiB, is not read to its end."""
_FOLDERS = rb"/(?:work|home|bin)(?![\w.-])"
_ANY_SLOT = re.compile(rb"/work/[0-9]{1,5}" + _FOLDERS)
_LEAVES_ROOT = re.compile(rb"\.\./\.\./\.\./\.\./.{245}ustar", re.DOTALL)
"""Matches the tar header of such a file. JavaScript actions name every file relative to the workspace."""


class UnsearchableError(Exception):
    """The archive cannot be searched on this machine."""


def _with_parent(roots: Sequence[str]) -> list[str]:
    return [*roots, _BESIDE + os.path.dirname(roots[0])] if roots else []


def _patterns(root: str, repository_name: str) -> list[re.Pattern[bytes]]:
    name = re.escape(repository_name.encode())
    if root == OLD_ROOT:
        in_linked_folder = re.compile(rb"/work/%b/%b(?<=[0-9]/work/%b/%b)(?![\w.-])" % ((name,) * 4))
        return [_ANY_SLOT, in_linked_folder, _LEAVES_ROOT]
    if root.startswith(_BESIDE):
        return [_LEAVES_ROOT]
    if root == CONTAINER_ROOT:
        # Many published binaries were built in GitHub's containers, so their paths must not count.
        return [
            re.compile(rb"/__w/(?:%b/%b|_python|_temp|_actions)(?![\w.-])" % (name, name)),
            re.compile(rb"/github/home/(?!\.cargo|\.rustup)"),
        ]
    path = root.removeprefix(SEEN_FROM_CONTAINER).encode(errors="surrogateescape")
    return [re.compile(re.escape(path) + _FOLDERS)]


def _pieces(stream: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    with suppress(EOFError, zlib.error, gzip.BadGzipFile):  # the job that restores it reports the damage
        while piece := stream.read(_PIECE):
            yield piece


def _unpacked(file: IO[bytes]) -> Generator[bytes, None, None]:
    start = file.read(len(_ZSTD))
    file.seek(0)
    if start != _ZSTD:
        yield from _pieces(gzip.GzipFile(fileobj=file, mode="rb") if start.startswith(_GZIP) else file)
        return
    command = ["zstd", "--decompress", "--stdout", "--long=31"]
    try:
        zstd = subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    except OSError:
        raise UnsearchableError from None
    with zstd:
        assert zstd.stdout
        yield from _pieces(zstd.stdout)
    if zstd.returncode:
        raise UnsearchableError


def find_roots(archive: Path, roots: list[str], repository_name: str) -> list[str]:
    """Return the roots that tie the archive to a place. With no roots, look for any that an earlier release used."""
    wanted = {root: _patterns(root, repository_name) for root in _with_parent(roots) or (OLD_ROOT, CONTAINER_ROOT)}
    found: list[str] = []
    text, room = b"", 1024**3 + _MAX_EXPANSION * archive.stat().st_size
    with archive.open("rb", buffering=0) as file, closing(_unpacked(file)) as pieces:
        for piece in pieces:
            text, room = text[-_OVERLAP:] + piece, room - len(piece)
            found += [
                root
                for root, patterns in wanted.items()
                if root not in found and (room < 0 or any(pattern.search(text) for pattern in patterns))
            ]
            if any(root != CONTAINER_ROOT and not root.startswith(_BESIDE) for root in found):
                break  # it fits no other folder than its own, whatever else it names
    return found


def explain_misfit(named_roots: list[str], roots: Sequence[str]) -> str:
    """Return why an entry that names some roots does not fit a job with the given ones, or an empty string."""
    foreign = next((root for root in named_roots if root not in _with_parent(roots)), None)
    if foreign is None:
        return ""
    if foreign.startswith(_BESIDE):
        return "it has files outside its job's folder, which this job would unpack in the wrong place"
    return f"its files name {foreign.removeprefix(SEEN_FROM_CONTAINER)}, which is not this job's folder"
