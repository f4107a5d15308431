"""Glob patterns as actions and `hashFiles()` read them: a folder includes everything below it, and `!` excludes."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from msgspec import Struct

from stoker.errors import StokerError

PathResolver: TypeAlias = Callable[[Path], Path]
"""Returns the host's path for a path in a container."""

_SPECIAL = re.compile(r"\\.|\[[!^]?[^\]/]+\]|\*+|\?|.", re.S)


class GlobPattern(Struct, frozen=True):
    """One parsed line of a list of patterns."""

    root: Path
    """The part before any wildcard."""
    regex: re.Pattern[str]
    negated: bool
    depth: float
    """How many levels below the root a match can begin."""


def _translate(segment: str) -> tuple[str, str | None]:
    """Return a segment's regular expression, and its literal name if it has no wildcard."""
    regex, literal = "", ""
    wild = False
    for piece in _SPECIAL.findall(segment):
        if piece[0] in "*?":
            regex, wild = regex + ("[^/]" if piece == "?" else "[^/]*"), True
        elif piece[0] == "[" and len(piece) > 1:
            body = re.escape(piece[1:-1].lstrip("!^")).replace("\\-", "-")
            regex, wild = regex + f"[{'^/' if piece[1] in '!^' else ''}{body}]", True
        else:
            regex, literal = regex + re.escape(piece[-1]), literal + piece[-1]
    return regex, None if wild else literal


def name_matches(pattern: str, name: str) -> bool:
    """Return whether an artifact's name matches a pattern, in which `{a,b}` also works."""
    if braces := re.search(r"\{([^{}]*,[^{}]*)\}", pattern):
        before, after = pattern[: braces.start()], pattern[braces.end() :]
        return any(name_matches(before + option + after, name) for option in braces[1].split(","))
    return bool(_compile(_translate(pattern.removeprefix("!"))[0], pattern).fullmatch(name)) != pattern.startswith("!")


def _compile(regex: str, written: str) -> re.Pattern[str]:
    try:
        return re.compile(regex, re.S)
    except re.error as error:
        raise StokerError(f"invalid pattern '{written}': {error.msg}") from None


def parse(lines: Iterable[str], workspace: Path, home: Path) -> list[GlobPattern]:
    """Parse one pattern from each line. Relative patterns start at `workspace`, and `~` means `home`."""
    patterns = []
    for line in map(str.strip, lines):
        if not line or line.startswith("#"):
            continue
        text = line.lstrip("! ")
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
                regex, depth = f"{regex}/{part}", depth + 1
        whole = re.escape(str(root).rstrip("/")) + regex + ("/.*" if text.endswith("/") and regex else "(?:/.*)?")
        patterns.append(GlobPattern(root, _compile(whole, line), line.startswith("!"), depth))
    return patterns


def roots(patterns: list[GlobPattern]) -> list[Path]:
    """Return the paths at which a search starts. None of them is inside another."""
    found = list(dict.fromkeys(pattern.root for pattern in patterns if not pattern.negated))
    return [root for root in found if not any(other in root.parents for other in found)]


def selects(patterns: list[GlobPattern], path: Path) -> bool:
    """Return whether the patterns include a path. The last pattern that matches decides."""
    return next((not pattern.negated for pattern in reversed(patterns) if pattern.regex.fullmatch(str(path))), False)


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
        if selects(patterns, path):
            yield path, host_path
        if (
            host_path.is_dir()
            and (follow or path == root or not host_path.is_symlink())
            and _may_hold_matches(patterns, path)
        ):
            real = os.path.realpath(host_path)
            if real not in ancestors:
                names = sorted(os.listdir(host_path), reverse=True)
                stack += ((path / name, host_path / name, (*ancestors, real)) for name in names)


def hash_files(patterns: list[GlobPattern], workspace: Path, follow: bool, resolve: PathResolver | None = None) -> str:
    """Return the SHA-256 over the matching files in the workspace, or an empty string if there are none."""
    import hashlib

    digests = []
    for root in roots(patterns):
        start = workspace if root in workspace.parents else root
        if not start.is_relative_to(workspace):
            continue
        for _, host_path in search(patterns, start, follow, resolve=resolve):
            if host_path.is_file():
                with host_path.open("rb") as file:
                    digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(digests)).hexdigest() if digests else ""
