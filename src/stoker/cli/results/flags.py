"""Selects the results that `blame`, `bench` and `tests` read: a project in the store, or a file."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

import click
from msgspec import Struct

from stoker.cli.options import combine_options
from stoker.cli.terminal import output
from stoker.config.files import home
from stoker.errors import StokerError, suggest
from stoker.git import worktree
from stoker.git.clone import clone_folder
from stoker.git.command import Git, GitError
from stoker.project.location import find_project, working_folder
from stoker.results.model import JobObservation
from stoker.store.service.repositories import default_branch
from stoker.store.store import Store
from stoker.wording import plural


class NumberRange(click.FloatRange):
    """A FloatRange that also rejects "nan", which click accepts although no value compares with it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


project_option = click.option(
    "--project",
    metavar="OWNER/REPO",
    help="The project whose results to use. [default: this repository, or the only project]",
)
by_hand_option = click.option(
    "--by-hand", is_flag=True, help="Only runs started by hand, which are left out if the server has runs."
)

source_options = combine_options(
    click.option(
        "--from",
        "file",
        type=click.Path(path_type=Path, readable=False, allow_dash=True),
        metavar="FILE",
        help="Read a history file instead of the store. '-' is standard input.",
    ),
    project_option,
    click.option("--days", type=NumberRange(0, 1e6), metavar="N", help="Only the last N days."),
    click.option("--branch", "branches", multiple=True, metavar="GLOB", help="Only these branches."),
    click.option("--hardware", multiple=True, metavar="GLOB", help="Only these kinds of hardware."),
    by_hand_option,
)


def match_names(names: Iterable[str], patterns: tuple[str, ...], what: str) -> set[str]:
    """Return the names that match any pattern, or all of them if there is no pattern.

    An exact name always matches, since the names of tests and benchmarks contain brackets. `what` is for the error
    message.
    """
    known, found = set(names), set[str]()
    for pattern in patterns:
        named = {pattern} & known or {name for name in known if fnmatchcase(name, pattern)}
        if known and not named:
            raise StokerError(f"no {what} matches '{pattern}'", suggest(pattern, known - {""})[:300])
        found |= named
    return found if patterns else known


def filter_by_origin(
    jobs: list[JobObservation], by_hand: bool, shared: Callable[[list[JobObservation]], list[JobObservation]]
) -> list[JobObservation]:
    """With `by_hand`, return the jobs that were started manually.

    Otherwise return those that `shared` keeps, and print how many it left out.
    """
    if by_hand:
        return [job for job in jobs if job.by_hand]
    kept = shared(jobs)
    if left_out := len(jobs) - len(kept):
        output.note(f"left out {plural(left_out, 'job')} run by hand; --by-hand takes those")
    return kept


class ResultSource(Struct, frozen=True):
    """The flags that say where results come from, and which of them to use."""

    file: Path | None
    project: str | None
    days: float | None
    branches: tuple[str, ...]
    hardware: tuple[str, ...]
    by_hand: bool

    @property
    def name(self) -> str:
        return "standard input" if str(self.file) == "-" else str(self.file)

    @property
    def since(self) -> float:
        return 0 if self.days is None else time.time() - self.days * 86_400

    @contextmanager
    def open_file(self) -> Iterator[IO[bytes]]:
        """Open the file that --from names."""
        if self.project:
            raise StokerError("--from and --project name two sources", "give one of them")
        if self.by_hand:
            raise StokerError("--by-hand chooses among stored results, and --from reads a file", "give one of them")
        try:
            with sys.stdin.buffer if str(self.file) == "-" else open(self.name, "rb") as file:
                yield file
        except OSError as error:
            raise StokerError(f"cannot read {self.name}: {error.strerror}", "check the path") from None

    @contextmanager
    def store(self) -> Iterator[tuple[Store, str]]:
        """Open the store, and yield it with the selected project."""
        with Store(home()) as store:
            yield store, choose_project(store, self.project)

    def filter_jobs(self, jobs: list[JobObservation]) -> list[JobObservation]:
        """Return the jobs that match --branch, --hardware and --days."""
        branches = match_names((job.branch for job in jobs), self.branches, "branch")
        hardware = match_names((job.hardware for job in jobs), self.hardware, "hardware")
        since = self.since
        return [job for job in jobs if job.branch in branches and job.hardware in hardware and job.time >= since]


def choose_project(store: Store, named: str | None) -> str:
    """Return the project whose results to use. A project that the user did not name may have no results yet."""
    here = find_project() if named is None else None
    if here and here.has_source:
        return here.key
    known = store.observations.projects()
    if named is None:
        if here and here.key in known:
            return here.key
        if len(known) > 1:
            raise StokerError("this folder is in no repository", f"give --project: {', '.join(known[:20])}")
        return known[0] if known else ""
    if found := [project for project in known if project in (named, named.lower())]:
        return found[0]
    raise StokerError(f"there are no results of '{named}'", suggest(named, known) or "'stoker ingest' adds some")


def _known_default_branch(tree: worktree.WorkTree) -> str:
    """Return the default branch, or an empty string if it is a guess, as in CI's checkout of one pull request."""
    is_guess = tree.has_remote and tree.default_branch == tree.branch
    return "" if is_guess and not Git(tree.root).resolve_commit("refs/remotes/origin/HEAD") else tree.default_branch


def find_repository(store: Store | None, project: str) -> tuple[Path | None, str]:
    """Return the git repository in which to look up a history's commits, if there is one, and its default branch.

    That is the service's clone of the project, unless the command runs in a checkout of it. Otherwise it is the one
    that the command runs in. `store` is None for results from a file.
    """
    root = worktree.find_root(working_folder())
    here = None
    with suppress(GitError):  # a repository that cannot be read is no reason to withhold the statistics
        here = find_project() if root else None
    stored_branch = default_branch(store.database, project, otherwise="") if store else ""
    if store and (clone := clone_folder(store.home, project)).joinpath(".git").is_dir():
        return (root if here and here.key == project else clone), stored_branch or "main"
    return (root, stored_branch or _known_default_branch(here.tree)) if here else (None, stored_branch)
