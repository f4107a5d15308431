"""Where `blame` and `bench` take their results from: the store, or a file."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any, TypeVar

import click
from msgspec import Struct

from stoker.cli import output
from stoker.cli.projects import choose_project, project_option
from stoker.config.files import home
from stoker.errors import StokerError, suggest
from stoker.results.model import Observation
from stoker.store.store import Store
from stoker.wording import plural

Command = TypeVar("Command", bound=Callable[..., Any])


class Amount(click.FloatRange):
    """Click's range lets "nan" through, and no result would compare with it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


by_hand_option = click.option(
    "--by-hand", is_flag=True, help="Only runs started by hand, which are left out where there are served ones."
)

_OPTIONS = [
    click.option(
        "--from",
        "file",
        type=click.Path(path_type=Path, readable=False, allow_dash=True),
        metavar="FILE",
        help="Read JSON Lines, and leave the store alone. '-' is standard input.",
    ),
    project_option,
    click.option("--days", type=Amount(0, 1e6), metavar="N", help="Only the last N days."),
    click.option("--branch", "branches", multiple=True, metavar="GLOB", help="Only these branches."),
    click.option("--hardware", multiple=True, metavar="GLOB", help="Only these kinds of hardware."),
    by_hand_option,
]


def source_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def matching(names: Iterable[str], patterns: tuple[str, ...], what: str) -> set[str]:
    """A name matches itself too, since the names of tests and benchmarks hold brackets. No pattern matches all."""
    known, found = set(names), set[str]()
    for pattern in patterns:
        if not (named := {pattern} & known or {name for name in known if fnmatchcase(name, pattern)}) and known:
            raise StokerError(f"no {what} matches '{pattern}'", suggest(pattern, known - {""})[:300])
        found |= named
    return found if patterns else known


def shared_or_by_hand(
    jobs: list[Observation], by_hand: bool, shared: Callable[[list[Observation]], list[Observation]]
) -> list[Observation]:
    """The jobs that were run by hand, or else those that `shared` keeps. The user is told of any that it leaves out."""
    if by_hand:
        return [job for job in jobs if job.by_hand]
    kept = shared(jobs)
    if left_out := len(jobs) - len(kept):
        output.note(f"left out {plural(left_out, 'job')} run by hand; --by-hand takes those")
    return kept


class Source(Struct, frozen=True):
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
    def opened(self) -> Iterator[IO[bytes]]:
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
        with Store(home()) as store:
            yield store, choose_project(store, self.project)

    def chosen(self, jobs: list[Observation]) -> list[Observation]:
        branches = matching((job.branch for job in jobs), self.branches, "branch")
        hardware = matching((job.hardware for job in jobs), self.hardware, "hardware")
        since = self.since
        return [job for job in jobs if job.branch in branches and job.hardware in hardware and job.time >= since]
