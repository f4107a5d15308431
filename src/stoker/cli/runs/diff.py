"""`stoker diff`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import click

from stoker.cli.terminal import output
from stoker.cli.terminal.output import dim, styled
from stoker.config.files import home, load
from stoker.errors import StokerError
from stoker.project.location import find_root
from stoker.store.diff.results import CaseChangeKind
from stoker.store.diff.runs import ComparedJob, ComparedStep, RunAttempt, RunDiff, compare_runs, find_attempt
from stoker.store.store import Store
from stoker.wording import format_duration, one_line

_RUN = re.compile(r"([0-9]{1,18})(?:\.([0-9]{1,9}))?")
_MAX_ROWS = 20
_NOTABLE_SECONDS, _NOTABLE_SHARE = 1.0, 0.1
"""A step is listed if its time changed by more than both."""
_COLORS = {"newly_failing": "red", "regression": "red", "fixed": "green", "improvement": "green"}

Rows = list[list[str]]


def _find_side(store: Store, word: str) -> RunAttempt:
    if not (match := _RUN.fullmatch(word)):
        raise StokerError(f"'{word}' is not a run", "give its id from 'stoker runs', or ID.ATTEMPT, such as 12.1")
    return find_attempt(store, int(match[1]), int(match[2]) if match[2] else None)


def _find_sides(store: Store, first: str, second: str) -> tuple[RunAttempt, RunAttempt]:
    """A run that is named twice, with no attempt, stands for its last two attempts."""
    before, after = _find_side(store, first), _find_side(store, second)
    if before.name == after.name and before.attempt > 1 and "." not in first + second:
        return RunAttempt(before.run, before.attempt - 1), after
    return before, after


def _label(word: str) -> str:
    return styled(word.replace("_", " "), _COLORS.get(word))


def _commit_rows(found: RunDiff) -> Rows:
    signs = {"added": "+", "removed": "-"}
    return [
        [signs[commit.change], commit.sha[:12], f"{one_line(commit.subject)}  {dim(one_line(commit.author))}"]
        for commit in found.commits
    ]


def _environment_rows(found: RunDiff) -> Rows:
    """A change that several jobs share is one row."""
    jobs: dict[str, list[str]] = {}
    for change in found.environment:
        jobs.setdefault(change.description, []).append(one_line(change.job))
    return [[names[0] if len(names) == 1 else f"{len(names)} jobs", change] for change, names in jobs.items()]


def _test_rows(found: RunDiff) -> Rows:
    ordered = sorted(found.tests, key=lambda test: get_args(CaseChangeKind).index(test.change))
    return [
        [one_line(test.job), _label(test.change), f"{one_line(test.test)}  {dim(one_line(test.message)[:100])}"]
        for test in ordered
    ]


def _benchmark_row(result: dict[str, Any]) -> list[str]:
    from stoker.verdicts.benchmarks.changes import format_change, format_value

    values = (
        "-" if result[side] is None else format_value(result[side], result["unit"]) for side in ("before", "after")
    )
    change = "" if result["change"] is None else format_change(result["change"])
    verdict = _label(result["verdict"]) + (dim(f": {result['reason']}") if result["reason"] else "")
    return [*map(one_line, (result["job"], result["benchmark"], " -> ".join(values))), change, verdict]


def _benchmark_rows(found: RunDiff, shows_all: bool) -> Rows:
    results = [result for result in found.benchmarks if shows_all or result["verdict"] != "unchanged"]
    return [_benchmark_row(result) for result in sorted(results, key=lambda result: result["verdict"] != "regression")]


def _outcome_cell(side: ComparedJob | ComparedStep | None) -> str:
    if side is None:
        return dim("absent")
    state = side.conclusion if isinstance(side, ComparedJob) else side.outcome
    return f"{output.mark(state or 'in_progress')} {'' if side.seconds is None else format_duration(side.seconds)}"


def _is_notable(before: ComparedStep | None, after: ComparedStep | None) -> bool:
    if not before or not after or before.outcome != after.outcome:
        return True
    old, new = before.seconds or 0, after.seconds or 0
    return abs(new - old) > max(_NOTABLE_SECONDS, _NOTABLE_SHARE * old)


def _job_rows(found: RunDiff, shows_all: bool) -> Rows:
    steps: dict[str, Rows] = {}
    for step in found.steps:
        if shows_all or _is_notable(step.before, step.after):
            row = [f"  {one_line(step.step)[:60]}", _outcome_cell(step.before), "->", _outcome_cell(step.after)]
            steps.setdefault(step.job, []).append(row)
    rows = []
    for job in found.jobs:
        rows.append([one_line(job.job), _outcome_cell(job.before), "->", _outcome_cell(job.after)])
        rows += steps.pop(job.job, ())
    return rows


def _section(title: str, rows: Sequence[list[str]], limit: int | None) -> Iterator[str]:
    yield f"\n{styled(title, bold=True)}"
    yield output.table(rows[:limit], "  ") if rows else dim("  No change was found.")
    if limit and len(rows) > limit:
        yield dim(f"  and {len(rows) - limit} more; --all lists them")


def _lines(before: RunAttempt, after: RunAttempt, found: RunDiff, shows_all: bool) -> Iterator[str]:
    for word, side in (("From", before), ("to  ", after)):
        yield f"{word} run {side.name}  {dim(one_line(f'{side.run.file} on {side.run.branch} at {side.run.sha[:12]}'))}"
    limit = None if shows_all else _MAX_ROWS
    yield from _section("Commits", _commit_rows(found), limit)
    yield from _section("Environment", _environment_rows(found), limit)
    yield from _section("Tests", _test_rows(found), limit)
    yield from _section("Benchmarks", _benchmark_rows(found, shows_all), limit)
    yield from _section("Jobs and steps", _job_rows(found, shows_all), None)


@click.command()
@click.argument("first", metavar="RUN")
@click.argument("second", metavar="RUN")
@click.option("--all", "shows_all", is_flag=True, help="List every change, step and benchmark.")
@output.json_option
def diff(first: str, second: str, shows_all: bool, as_json: bool) -> None:
    """Show what differs between two runs.

    It compares their commits, environments, tests, benchmarks and times. RUN is a run's id, or ID.ATTEMPT for an
    earlier attempt.
    """
    min_change = load(find_root(), None).verdicts.min_change / 100
    with Store(home()) as store:
        before, after = _find_sides(store, first, second)
        found = compare_runs(store, before, after, min_change)
    if as_json:
        output.print_json(found)
        return
    output.echo("\n".join(_lines(before, after, found, shows_all)))
    for note in found.notes:
        output.note(one_line(note))
