"""Lets a cache of absolute paths pass between jobs, whose folders differ.

The toolkit's `version` is a hash of the paths as they were written, so `$GITHUB_WORKSPACE/.ccache` would be found only
by a job in the same folder. Its archives are relative to the workspace, and fit any job. So where the hashed text can
be recovered, the entry is stored under that text, with a placeholder for the job's folder. Each guess at the text is
checked against the hash.
"""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from stoker.worker.cache_roots import replace_root
from stoker.worker.workspace import JobFolders

PREFIX = "paths:"

_JOB = "<job>"
_ENDINGS = ("|zstd-without-long|1.0", "|gzip|1.0", "|zstd|1.0", "|1.0")
_MAX_PATHS = 50
_MAX_GUESSES = 4096


def _hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _spellings(relative: str, folders: JobFolders) -> list[str]:
    """Return the ways in which a workflow may have written a path."""
    path = os.path.normpath(folders.workspace / relative)
    return [
        path,
        path.replace(str(folders.home), "~", 1) if path.startswith(str(folders.home)) else relative,
        f"{path}/",
    ]


def _guesses(folders: JobFolders) -> Iterator[str]:
    """Yield candidates for the hashed text, from the list of paths that the toolkit keeps beside its archive while it
    saves.
    """
    for archive in folders.temp.glob("*/cache.t*"):
        with suppress(OSError, UnicodeError), archive.with_name("manifest.txt").open(encoding="utf-8") as manifest:
            choices = [_spellings(line.rstrip("\n"), folders) for line in itertools.islice(manifest, _MAX_PATHS)]
            for paths in itertools.islice(itertools.product(*choices), _MAX_GUESSES):
                yield from ("|".join(paths) + ending for ending in _ENDINGS)


def for_saving(version: str, folders: JobFolders) -> str:
    """Return the version under which to store an entry."""
    text = next((text for text in _guesses(folders) if _hash(text) == version), "")
    portable = replace_root(text, folders, _JOB)
    return PREFIX + portable if portable != text else version


def for_finding(version: str, stored: Iterable[str], folders: JobFolders) -> list[str]:
    """Return the stored versions that are equivalent to `version`, followed by `version` itself."""
    same = (other for other in stored if _hash(other.removeprefix(PREFIX).replace(_JOB, str(folders.root))) == version)
    return [*same, version]
