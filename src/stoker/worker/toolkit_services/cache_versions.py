"""Lets a cache of absolute paths pass between jobs, whose folders differ.

The toolkit's `version` is a hash of the paths as they were written, so `$GITHUB_WORKSPACE/.ccache` would be found only
by a job in the same folder. Its archives are relative to the workspace, and fit any. So where the hashed text can be
recovered, the entry is stored under that text, with the job's folder left open. Each guess is checked against the hash.
"""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from stoker.worker.workspace import JobFolders

PREFIX = "paths:"

_JOB = "<job>"
_ENDINGS = ("|zstd-without-long|1.0", "|gzip|1.0", "|zstd|1.0", "|1.0")
_MAX_PATHS = 50
_MAX_GUESSES = 4096


def _hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _spellings(relative: str, folders: JobFolders) -> list[str]:
    path = os.path.normpath(folders.workspace / relative)
    return [
        path,
        path.replace(str(folders.home), "~", 1) if path.startswith(str(folders.home)) else relative,
        f"{path}/",
    ]


def _guesses(folders: JobFolders) -> Iterator[str]:
    """While it saves, the toolkit keeps the list of paths beside its archive."""
    for archive in folders.temp.glob("*/cache.t*"):
        with suppress(OSError, UnicodeError), archive.with_name("manifest.txt").open(encoding="utf-8") as manifest:
            choices = [_spellings(line.rstrip("\n"), folders) for line in itertools.islice(manifest, _MAX_PATHS)]
            for paths in itertools.islice(itertools.product(*choices), _MAX_GUESSES):
                yield from ("|".join(paths) + ending for ending in _ENDINGS)


def for_saving(version: str, folders: JobFolders) -> str:
    text = next((text for text in _guesses(folders) if _hash(text) == version), "")
    return PREFIX + text.replace(str(folders.root), _JOB) if str(folders.root) in text else version


def for_finding(version: str, stored: Iterable[str], folders: JobFolders) -> list[str]:
    """The stored versions that mean the same, and the version itself."""
    same = (one for one in stored if _hash(one.removeprefix(PREFIX).replace(_JOB, str(folders.root))) == version)
    return [*same, version]
