"""Exports commits as a git pack, which is how source code reaches a worker wherever it runs."""

from collections.abc import Collection, Iterable
from typing import IO

from stoker.git.command import Git


def _lines(rows: Iterable[str]) -> str:
    return "".join(f"{row}\n" for row in rows)


def walk_history(git: Git, tips: Collection[str], depth: int) -> tuple[set[str], set[str]]:
    """Return the commits that `git fetch --depth` would get for the tips, and those of them that it marks shallow.

    These are the commits at exactly that depth, even if they have no parents, or if their parents are fetched too.
    """
    found: set[str] = set()
    level: set[str] = set()
    for _ in range(depth):
        rows = git("rev-list", "--no-walk", "--parents", "--stdin", data=_lines(tips)).splitlines()
        parents = {sha: others for sha, *others in map(str.split, rows)}
        level = set(parents)
        found |= level
        tips = {parent for others in parents.values() for parent in others} - found
        if not level:
            break
    return found, level


def _folders(ref: str) -> list[str]:
    return [ref[:index] for index, letter in enumerate(ref) if letter == "/"]


def colliding_refs(refs: Iterable[str], others: Collection[str]) -> set[str]:
    """Return the refs that git cannot store beside the others, as it cannot store `a/b` beside `a`."""
    taken = {folder for other in others for folder in _folders(other)}
    return {ref for ref in refs if ref in taken or any(folder in others for folder in _folders(ref))}


def shallow_commits(git: Git) -> set[str]:
    """Return the commits at which the repository's own history is cut off."""
    path = git.folder / git("rev-parse", "--git-path", "shallow")
    return set(path.read_text().split()) if path.exists() else set()


def write_pack(git: Git, tips: Iterable[str], shallow: Iterable[str], into: IO[bytes]) -> None:
    """Write a pack of the tips and their history, down to the shallow commits."""
    git.output(
        "pack-objects",
        "--revs",
        "--shallow",
        "--stdout",
        "-q",
        "--delta-base-offset",
        "--window=0",  # reuse existing deltas; searching data files for new ones is slow and finds none
        data=_lines([*(f"--shallow {sha}" for sha in shallow), *tips]).encode(),
        into=into,
    )
