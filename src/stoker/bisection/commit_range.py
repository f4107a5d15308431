"""The commits between a good and a bad one."""

from textwrap import shorten

from stoker.errors import StokerError
from stoker.git.command import Git
from stoker.verdicts.explanations import short_commit
from stoker.wording import one_line

MAX_COMMITS = 4000


class Commits:
    """The good commit, and then all between it and the bad one. Parents come before their children.

    A merged branch that began before the good commit is left out, since it may have a fault that was fixed by then.
    """

    def __init__(self, git: Git, good: str, bad: str, first_parent: bool) -> None:
        _require_ancestor(git, good, bad)
        options = ["--topo-order", "--reverse", f"--max-count={MAX_COMMITS + 1}", "--format=%H %P%x00%s"]
        options += ["--first-parent" if first_parent else "--ancestry-path"]
        printed = git.output("log", "--no-show-signature", *options, f"{good}..{bad}", "--").decode(errors="replace")
        rows = [row.split("\0", 1) for row in printed.split("\n") if row]
        if len(rows) > MAX_COMMITS:
            hint = "name a later good commit, or add --first-parent"
            raise StokerError(f"there are more than {MAX_COMMITS:,} commits to search", hint)
        self.shas = [good, *(ids.split()[0] for ids, _ in rows)]
        self.positions = {sha: position for position, sha in enumerate(self.shas)}
        self.parents = [[], *([self.positions.get(parent, 0) for parent in ids.split()[1:]] for ids, _ in rows)]
        """By position. A parent outside the range counts as the good commit."""
        self._subjects = ["", *(subject for _, subject in rows)]

    def describe(self, position: int) -> str:
        """Return the commit's short id, with the first line of its message."""
        subject = shorten(one_line(self._subjects[position]), 80)
        return short_commit(self.shas[position]) + (f' ("{subject}")' if subject else "")


def left_out_branch(git: Git, good: str, merge: str) -> tuple[str, str] | None:
    """Return the start and the end of a branch that a commit merged, if `Commits` left that branch out."""
    for parent in git("rev-parse", f"{merge}^@").split():
        if (start := git.try_run("merge-base", good, parent)) not in ("", good, parent):
            return start, parent
    return None


def _require_ancestor(git: Git, good: str, bad: str) -> None:
    if good == bad:
        hint = "name an earlier commit as the good one; 'stoker sweep' repeats a single commit"
        raise StokerError(f"the good and the bad commit are both {short_commit(good)}", hint)
    base = git.try_run("merge-base", good, bad)
    if base == good:
        return
    hint = (
        f"try --good {short_commit(base)}, where they part" if base else "in a shallow clone, 'git fetch --unshallow'"
    )
    raise StokerError(
        f"the good commit {short_commit(good)} is not in the history of the bad commit {short_commit(bad)}",
        "the good commit must be the earlier one" if base == bad else hint,
    )
