"""Exports a commit as a git pack, which is how source code reaches a worker wherever it runs."""

from collections.abc import Iterable
from typing import IO

from stoker.git.command import Git


def _history(git: Git, commit: str, depth: int) -> dict[str, list[str]]:
    """Return the commits within `depth` of `commit`, each with its parents."""
    found: dict[str, list[str]] = {}
    frontier = [commit]
    for _ in range(depth):
        rows = git("rev-list", "--no-walk", "--parents", "--stdin", data="\n".join(frontier) + "\n").splitlines()
        found |= {sha: parents for sha, *parents in map(str.split, rows)}
        frontier = list({parent for sha in frontier for parent in found[sha]} - found.keys())
        if not frontier:
            break
    return found


def write_pack(git: Git, commit: str, depth: int, others: Iterable[str], into: IO[bytes]) -> list[str]:
    """Write a pack of the last `depth` commits, or with 0 of the whole history of `commit` and `others`.

    Return the shallow commits: those at which the history is cut off.
    """
    shallow_file = git.folder / git("rev-parse", "--git-path", "shallow")
    shallow = shallow_file.read_text().split() if shallow_file.exists() else []
    if depth:
        history = _history(git, commit, depth)
        shallow = [sha for sha, parents in history.items() if sha in shallow or not history.keys() >= set(parents)]
    revisions = [*(f"--shallow {sha}" for sha in shallow), commit]
    if not depth:
        revisions += others
    git.output(
        "pack-objects",
        "--revs",
        "--shallow",
        "--stdout",
        "-q",
        "--delta-base-offset",
        "--window=0",  # reuse existing deltas; searching data files for new ones is slow and finds none
        data="".join(f"{line}\n" for line in revisions).encode(),
        into=into,
    )
    return shallow
