"""A commit as a pack, which is how source reaches a worker wherever it runs."""

from collections.abc import Iterable
from typing import IO

from stoker.git.command import Git


def _history(git: Git, commit: str, depth: int) -> dict[str, list[str]]:
    """The commits within `depth` of `commit`, each with its parents."""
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
    """Packs `depth` commits, or with 0 all history and that of `others`. Gives the commits where history is cut."""
    shallow_file = git.folder / git("rev-parse", "--git-path", "shallow")
    cut = shallow_file.read_text().split() if shallow_file.exists() else []
    if depth:
        history = _history(git, commit, depth)
        cut = [sha for sha, parents in history.items() if sha in cut or not history.keys() >= set(parents)]
    wanted = [*(f"--shallow {sha}" for sha in cut), commit, *(() if depth else others), ""]
    git.output(
        "pack-objects",
        "--revs",
        "--shallow",
        "--stdout",
        "-q",
        "--delta-base-offset",
        "--window=0",  # deltas that git has are kept; seeking new ones among data files takes long, and finds none
        data="\n".join(wanted).encode(),
        into=into,
    )
    return cut
