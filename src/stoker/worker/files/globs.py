"""Glob patterns as actions and `hashFiles()` read them: a folder includes everything below it, and `!` excludes."""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from msgspec import Struct

from stoker.errors import StokerError
from stoker.worker.files.wildcards import next_piece

PathResolver: TypeAlias = Callable[[Path], Path]
"""Returns the host's path for a path in a container."""


class GlobPattern(Struct, frozen=True):
    """One parsed line of a list of patterns."""

    root: Path
    """The part before any wildcard."""
    regex: re.Pattern[str]
    """Matches the paths that the pattern names, and all that is below them. A folder's path ends with a slash."""
    without_contents: re.Pattern[str]
    """Matches only the paths that the pattern itself names."""
    negated: bool
    depth: float
    """How many levels below the root a match can begin."""


def _translate(segment: str) -> tuple[str, str | None]:
    """Return a segment's regular expression, and its literal name if it has no wildcard."""
    pieces, index = [], 0
    while index < len(segment):
        regex, letter, index = next_piece(segment, index)
        pieces.append((regex, letter))
    letters = [letter for _, letter in pieces if letter]
    return "".join(regex for regex, _ in pieces), "".join(letters) if len(letters) == len(pieces) else None


def refuse_relative_parts(lines: Iterable[str]) -> None:
    """Raise StokerError for a pattern that GitHub refuses: one with `..`, or with `.` anywhere but at its start."""
    for line in map(str.strip, lines):
        segments = line.lstrip("! ").split("/")
        if not line.startswith("#") and (".." in segments or "." in segments[1:]):
            raise StokerError(f"GitHub allows no '.' or '..' in the pattern '{line}'", "write the path without it")


def parse(lines: Iterable[str], workspace: Path, home: Path) -> list[GlobPattern]:
    """Parse one pattern from each line. Relative patterns start at `workspace`, and `~` means `home`."""
    patterns = []
    for line in map(str.strip, lines):
        if not line or line.startswith("#"):
            continue
        text = line.lstrip("! ")
        negated = line.removesuffix(text).count("!") % 2 == 1
        base, text = (home, text[2:]) if text == "~" or text.startswith("~/") else (workspace, text)
        root = Path("/") if text.startswith("/") else base
        regex, depth = "", 0.0
        for segment in (segment for segment in text.split("/") if segment not in ("", ".")):
            part, literal = _translate(segment)
            if literal is not None and not regex:
                root = root.parent if literal == ".." else root / literal
            elif segment == "**":
                regex, depth = regex + "(?:/[^/]+)*", float("inf")
            else:
                regex, depth = f"{regex}/(?=[^/]){part}", depth + 1
        own = re.escape(str(root).rstrip("/")) + regex + ("/" if line.endswith("/") else r"(?:/|\Z)")
        patterns.append(GlobPattern(root, re.compile(f"{own}.*", re.S), re.compile(own, re.S), negated, depth))
    return patterns


def roots(patterns: list[GlobPattern]) -> list[Path]:
    """Return the paths at which a search starts. None of them is inside another."""
    found = list(dict.fromkeys(pattern.root for pattern in patterns if not pattern.negated))
    return [root for root in found if not any(other in root.parents for other in found)]


def selects(patterns: list[GlobPattern], path: Path | str) -> bool:
    """Return whether the patterns include a path. The last pattern that matches decides."""
    return next((not pattern.negated for pattern in reversed(patterns) if pattern.regex.fullmatch(str(path))), False)


def selects_whole_folders(patterns: list[GlobPattern], path: Path, is_folder: bool) -> bool:
    """Return whether the patterns name the path or a folder above it. Nothing can be excluded from such a folder."""

    def is_named(text: str) -> bool:
        return next((not item.negated for item in reversed(patterns) if item.without_contents.fullmatch(text)), False)

    return is_named(f"{path}/" if is_folder else str(path)) or any(is_named(f"{folder}/") for folder in path.parents)


def _may_hold_matches(patterns: list[GlobPattern], folder: Path) -> bool:
    return any(
        pattern.regex.fullmatch(f"{folder}/") or len(folder.parts) - len(pattern.root.parts) < pattern.depth
        for pattern in patterns
        if not pattern.negated and (folder.is_relative_to(pattern.root) or pattern.root.is_relative_to(folder))
    )


def search(
    patterns: list[GlobPattern], root: Path, follow: bool, hidden: bool = True, resolve: PathResolver | None = None
) -> Iterator[tuple[Path, Path]]:
    """Yield the matching files, folders and links under one root, in order. The root itself is always followed.

    Each is yielded as two paths: as the patterns name it, and as this process can open it.
    """
    stack: list[tuple[Path, Path, tuple[str, ...]]] = [(root, resolve(root) if resolve else root, ())]
    while stack:
        path, host_path, ancestors = stack.pop()
        if not hidden and path.name.startswith("."):
            continue
        if (
            resolve
            and follow
            and host_path.is_symlink()
            and (host_path.readlink().is_absolute() or not host_path.exists())
        ):
            host_path = resolve(path.parent / host_path.readlink())
        if not (os.path.exists if follow else os.path.lexists)(host_path):
            continue
        is_folder = host_path.is_dir()
        if selects(patterns, f"{path}/" if is_folder else path):
            yield path, host_path
        if is_folder and (follow or path == root or not host_path.is_symlink()) and _may_hold_matches(patterns, path):
            real = os.path.realpath(host_path)
            if real not in ancestors:
                names = sorted(os.listdir(host_path), reverse=True)
                stack += ((path / name, host_path / name, (*ancestors, real)) for name in names)


def hash_files(patterns: list[GlobPattern], workspace: Path, follow: bool, resolve: PathResolver | None = None) -> str:
    """Return the SHA-256 over the matching files in the workspace, or an empty string if there are none.

    Without `follow`, a link to a file is still read, a broken one is an error, and no link to a folder is entered.
    """
    import hashlib

    digests = []
    for root in roots(patterns):
        start = workspace if root in workspace.parents else root
        if not start.is_relative_to(workspace):
            continue
        if not (follow or resolve or start == workspace) and start.is_symlink() and start.is_dir():
            continue
        for _, host_path in search(patterns, start, follow, resolve=resolve):
            if stat.S_ISREG(host_path.stat().st_mode):
                with host_path.open("rb") as file:
                    digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(digests)).hexdigest() if digests else ""
