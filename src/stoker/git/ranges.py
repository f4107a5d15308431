"""Reads what changed between pairs of commits, with a fixed number of git calls however many pairs there are."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from stoker.git.command import Git, GitError

CommitRange = tuple[str, str]
"""An earlier and a later commit."""

_COMMIT_ID = re.compile(r"[0-9a-fA-F]{7,64}")


class RangeReader:
    """Reads a repository that may lack some of the commits, as a shallow clone does. It never fetches."""

    def __init__(self, folder: Path) -> None:
        self._git = Git(folder, {"GIT_NO_LAZY_FETCH": "1", "GIT_LITERAL_PATHSPECS": "1"})

    def _full_ids(self, commits: Iterable[str]) -> dict[str, str]:
        """Return the full id of each commit that is here."""
        names = [commit for commit in set(commits) if _COMMIT_ID.fullmatch(commit)]
        if not names:
            return {}
        asked = "".join(f"{name}^{{commit}}\n" for name in names)
        rows = self._git("cat-file", "--batch-check=%(objectname)", data=asked).split("\n")
        return {name: row for name, row in zip(names, rows, strict=True) if _COMMIT_ID.fullmatch(row)}

    def changed_paths(self, ranges: Iterable[CommitRange]) -> dict[CommitRange, list[str]]:
        """Return the paths that differ between the ends of each range. A range that cannot be read is left out."""
        ranges = list(ranges)
        with suppress(GitError):
            ids = self._full_ids(commit for ends in ranges for commit in ends)
            if known := [(old, new) for old, new in ranges if old in ids and new in ids]:
                asked = "".join(f"{ids[new]} {ids[old]}\n" for old, new in known)
                options = "--stdin", "--always", "-r", "-z", "--raw", "--no-renames", "--ignore-submodules=none"
                return dict(zip(known, _parse_diffs(self._git("diff-tree", *options, data=asked)), strict=True))
        return {}

    def files_under(self, commit: str, folders: Sequence[str]) -> list[str]:
        """Return the paths of a commit's files in these folders."""
        return self._git.try_run("ls-tree", "-r", "-z", "--name-only", commit, "--", *folders).split("\0")[:-1]

    def mentions(self, commits: CommitRange, paths: Sequence[str], texts: Iterable[str]) -> bool:
        """Return whether a file at or under `paths` holds one of the texts, in any case, at either end of the range."""
        patterns = [f"-e{text}" for text in texts]
        return bool(self._git.try_run("grep", "-l", "-i", "-I", "-F", *patterns, *commits, "--", *paths))


def _parse_diffs(output: str) -> list[list[str]]:
    """Split the output of `git diff-tree --stdin`: a commit's id, and then a status and a path for each file."""
    diffs: list[list[str]] = []
    fields = iter(output.split("\0")[:-1])
    for field in fields:
        if field.startswith(":"):
            diffs[-1].append(next(fields))
        else:
            diffs.append([])
    return diffs
