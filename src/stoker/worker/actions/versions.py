"""Works out which version of a built-in action a step asks for."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

NEWEST = sys.maxsize
"""Stands for a number that the ref leaves open: `v4` is the newest release of version 4."""

_NUMBERS = re.compile(r"(?:releases?/)?v?([0-9]{1,4})(?:\.([0-9]{1,4}))?(?:\.([0-9]{1,4}))?(?:[-.].*)?")
_COMMIT = re.compile(r"[0-9a-fA-F]{40}")
_RELEASES = Path(__file__).with_name("releases.txt")
"""scripts/record-action-releases writes this file."""


class ActionVersion(NamedTuple):
    """A release of an action. Compare it with a tuple, as in `version >= (4, 2)` or `version < (5,)`."""

    major: int = NEWEST
    minor: int = NEWEST
    patch: int = NEWEST


def _release_at(repository: str, commit: str) -> str:
    """Return the tag of the release that was made at a commit, or an empty string."""
    start = f"{repository} {commit[:12]} ".lower()
    return next((line.removeprefix(start) for line in _RELEASES.read_text().splitlines() if line.startswith(start)), "")


def find_version(repository: str, ref: str) -> tuple[ActionVersion, str]:
    """Return the version that a tag, branch or commit stands for, and a note for the log if the ref does not say."""
    tag = _release_at(repository, ref) if _COMMIT.fullmatch(ref) else ref
    if match := _NUMBERS.fullmatch(tag):
        version = ActionVersion(*(int(number) for number in match.groups() if number))
        return version, "" if tag == ref else f"The commit {ref[:12]} is {repository} {tag}"
    return ActionVersion(), f"Stoker knows no release of {repository} at '{ref}', so it behaves as the newest one"
