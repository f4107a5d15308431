"""`stoker bench` and `stoker bench compare`."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource
from msgspec.structs import asdict

from stoker.cli import output
from stoker.cli.output import faint, one_line, styled
from stoker.cli.sources import Amount, Command, Source, matching, shared_or_by_hand, source_options
from stoker.cli.spreadsheets import print_csv
from stoker.errors import StokerError
from stoker.results.model import Observation, Series, commit_order
from stoker.results.origins import for_benchmarks
from stoker.verdicts.sentences import short
from stoker.wording import plural

if TYPE_CHECKING:
    from stoker.verdicts.changes import Trends
    from stoker.verdicts.compare import Difference

_MOST_CHARTS = 3
_NOTHING = "There are no benchmark results. They come from 'stoker run', 'stoker ingest' and 'stoker import'."
_SERIES_COLUMNS = (
    "benchmark hardware unit better commit time branch machine boards driver throttled value adjusted level outlier"
).split()
_COMPARISON_COLUMNS = "benchmark hardware unit before after change low high verdict reason".split()
_VERDICTS = {
    "regression": ("regressions", "red"),
    "improvement": ("improvements", "green"),
    "unsure": ("unsure", "yellow"),
    "missing": ("missing", "yellow"),
    "new": ("new", None),
    "unchanged": ("unchanged", "bright_black"),
}


def _options(command: Command) -> Command:
    for option in (
        output.json_option,
        click.option("--csv", "as_csv", is_flag=True, help="Print a table for a spreadsheet."),
        click.option("--config", type=click.Path(path_type=Path, readable=False), help="A stoker.toml."),
        click.option(
            "--min-change",
            type=Amount(0, 1000),
            metavar="PERCENT",
            help="Ignore smaller changes. Default: 2.",
        ),
        click.option("--benchmark", "patterns", multiple=True, metavar="GLOB", help="Only these benchmarks."),
    ):
        command = option(command)
    return source_options(command)


class _Request:
    """The options that both commands take."""

    def __init__(
        self,
        patterns: tuple[str, ...],
        min_change: float | None,
        config: Path | None,
        as_csv: bool,
        as_json: bool,
        **source: Any,
    ) -> None:
        if as_csv and as_json:
            raise StokerError("--csv and --json both write to standard output", "give one of them")
        self.source, self.patterns, self.as_csv, self.as_json = Source(**source), patterns, as_csv, as_json
        if min_change is None:
            from stoker.config.files import load
            from stoker.project.location import find_root

            min_change = load(find_root(), config).verdicts.min_change
        self.least = min_change / 100
        # The matrices are small, and on a busy machine threads that wait for each other cost several times the work.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    def results(self) -> tuple[list[Observation], list[Series]]:
        """Only the jobs that measured something."""
        source = self.source
        if source.file:
            from stoker.verdicts.rows import read_benchmarks

            with source.opened() as file:
                jobs, series = read_benchmarks(file, source.name)
        else:
            with source.store() as (store, project):
                jobs = store.observations.latest(project, source.since)
                series = store.results.series(jobs)
        if source.file and not series:
            output.note(f"{source.name} holds no results", "warning")
        order = commit_order(jobs)
        for job in jobs:  # a commit keeps its place, even if it was benchmarked long after it was tested
            job.commit_time = order[job.commit] + 1
        names = matching((one.benchmark for one in series), self.patterns, "benchmark")
        series = [one for one in series if one.benchmark in names]
        measured = {job for one in series for job, _ in one.samples}
        jobs = source.chosen([job for job in jobs if job.id in measured])
        if unplaced := sum(not job.commit for job in jobs):
            output.note(f"left out {plural(unplaced, 'job')} with no commit; 'stoker ingest' takes one as --commit")
        return [job for job in jobs if job.commit], series


def _pictures(report: "Trends", in_full: bool) -> Iterator[str]:
    from stoker.cli import charts
    from stoker.verdicts.changes import figure

    width = shutil.get_terminal_size((100, 24)).columns
    if not in_full:
        rows = [list(map(faint, ["BENCHMARK", "HARDWARE", "LEVEL", "NOISE", "RUNS", "HISTORY"]))]
        for line in report.series:
            level = "-" if line.level is None else figure(line.level, line.unit)
            noise = "-" if line.noise is None else f"{line.noise:.1%}"
            cells = line.benchmark, line.hardware, level, noise, str(len(line.points)), charts.sparkline(line, 30)
            rows.append(list(map(one_line, cells)))
        yield output.table(rows)
        yield faint("--benchmark NAME draws one in full.")
        return
    for line in report.series:
        marks = {
            change.commit: changes is report.regressions
            for changes in (report.improvements, report.regressions)
            for change in changes
            if (change.benchmark, change.hardware, change.unit) == (line.benchmark, line.hardware, line.unit)
        }
        about = filter(None, [line.hardware, line.unit, f"{line.better} is better", plural(len(line.points), "run")])
        yield f"{styled(one_line(line.benchmark), bold=True)}  {faint(one_line(', '.join(about)))}"
        yield from charts.chart(line, marks, width)
        yield ""
    yield faint(charts.LEGEND)


def _findings(report: "Trends") -> Iterator[str]:
    for title, color, sentences in (
        ("Regressions", "red", [one.sentence for one in report.regressions]),
        ("Not yet confirmed", "yellow", [one.sentence for one in report.unconfirmed]),
        ("Changes of one machine", "yellow", [one.sentence for one in report.machine_changes]),
        ("Improvements", "green", [one.sentence for one in report.improvements]),
    ):
        if sentences:
            yield f"\n{styled(title, color, bold=True)}"
            yield from (f"  {one_line(sentence)}" for sentence in sentences)
    if not report.regressions:
        yield "\nNo regression was found."


@click.group(invoke_without_command=True)
@_options
@click.pass_context
def bench(context: click.Context, /, **options: Any) -> int:
    """Draw the benchmarks' history, and find the commits that changed them.

    Each series follows its busiest branch, unless --branch is given. The status is 1 if there is a regression.
    """
    if context.invoked_subcommand:
        return 0
    request = _Request(**options)
    jobs, series = request.results()
    jobs = shared_or_by_hand(jobs, request.source.by_hand, for_benchmarks)
    from stoker.verdicts.changes import trends
    from stoker.verdicts.series import tracks

    found = list(tracks(jobs, series, one_branch=not request.source.branches))
    if aside := len(jobs) - len({run.job.id for track in found for run in track.runs}):
        output.note(f"left out {plural(aside, 'job')} on other branches; --branch '*' takes all")
    report = trends(found, request.least)
    if request.as_json:
        output.document(report)
    elif request.as_csv:
        rows = (asdict(line) | asdict(point) for line in report.series for point in line.points)
        print_csv(_SERIES_COLUMNS, rows)
    elif report.series:
        in_full = bool(request.patterns) or len(report.series) <= _MOST_CHARTS
        output.say("\n".join([*_pictures(report, in_full), *_findings(report)]))
    else:
        output.say(_NOTHING)
    return int(bool(report.regressions))


def _commit(name: str, jobs: list[Observation], use_git: bool) -> str:
    """A commit with results: by its id, by git's name for it, by the start of its id, or as a branch's newest."""
    from stoker.git.command import Git
    from stoker.project.location import working_folder

    order = commit_order(jobs)
    if name in order:
        return name
    if (known := Git(working_folder()).commit(name) if use_git else "") in order:
        return known
    starting = [
        commit
        for commit in order
        if name and (commit.startswith(name.lower()) or (len(commit) >= 7 and (known or name).startswith(commit)))
    ]
    if on_branch := [job.commit for job in for_benchmarks([job for job in jobs if name and job.branch == name])]:
        newest = max(on_branch, key=order.__getitem__)
        if known:
            output.note(
                f"{name} is at {short(known)}, which has no results; taking {short(newest)}, its newest that has"
            )
        return newest
    if len(starting) == 1:
        return starting[0]
    if starting:
        raise StokerError(f"{len(starting)} commits with results start with '{name}'", "give more of its id")
    newest = ", ".join(map(short, list(order)[:-6:-1]))
    raise StokerError(
        f"there are no benchmark results for '{name}'",
        f"the newest are for {newest}" if order else "run or ingest some",
    )


def _comparison(a: str, b: str, groups: dict[str, list["Difference"]]) -> Iterator[str]:
    from stoker.verdicts.changes import figure, signed

    rows = [[faint(one_line(title)) for title in ("BENCHMARK", "HARDWARE", short(a), short(b), "CHANGE", "VERDICT")]]
    for one in (one for group in groups.values() for one in group):
        values = ("-" if value is None else figure(value, one.unit) for value in (one.before, one.after))
        change = "-" if one.change is None else signed(one.change)
        change += f" ({signed(one.interval[0])} to {signed(one.interval[1])})" if one.interval else ""
        verdict = styled(one.verdict, _VERDICTS[one.verdict][1]) + faint(f": {one.reason}") * bool(one.reason)
        rows.append([*map(one_line, (one.benchmark, one.hardware, *values, change)), verdict])
    yield output.table(rows)
    counts = (
        plural(len(group), key[:-1]) if key.endswith("s") else f"{len(group)} {key}"
        for key, group in groups.items()
        if group or key == "regressions"
    )
    yield f"\n{', '.join(counts)}."


@bench.command()
@click.argument("a")
@click.argument("b")
@click.option("--strict", is_flag=True, help="Also fail if a benchmark is unsure, or missing from B.")
@_options
@click.pass_context
def compare(context: click.Context, /, a: str, b: str, strict: bool, **options: Any) -> int:
    """Say whether B is worse than A.

    Each is a commit, the start of one, or a branch. The status is 1 if there is a regression.
    """
    assert context.parent
    unset = [name for name in options if context.get_parameter_source(name) is ParameterSource.DEFAULT]
    request = _Request(**options | {name: context.parent.params[name] for name in unset})
    jobs, series = request.results()
    jobs = [job for job in jobs if job.by_hand or not request.source.by_hand]
    a, b = (_commit(name, jobs, use_git=not request.source.file) for name in (a, b))
    shared = for_benchmarks(jobs)
    only_by_hand = {a, b} - {job.commit for job in shared}
    jobs = shared + [job for job in jobs if job.commit in only_by_hand]
    from stoker.verdicts.compare import compare
    from stoker.verdicts.series import tracks

    found = compare(list(tracks(jobs, series)), a, b, request.least)
    if all(one.verdict in ("missing", "new") for one in found):
        message = f"no benchmark was measured at both {short(a)} and {short(b)} on the same hardware"
        raise StokerError(message, "run the same benchmarks at both")
    groups = {key: [one for one in found if one.verdict == verdict] for verdict, (key, _) in _VERDICTS.items()}
    if request.as_json:
        output.document({"a": a, "b": b, **groups})
    elif request.as_csv:
        bounds = (dict(zip(("low", "high"), one.interval or (None, None), strict=True)) for one in found)
        print_csv(_COMPARISON_COLUMNS, (asdict(one) | more for one, more in zip(found, bounds, strict=True)))
    else:
        output.say("\n".join(_comparison(a, b, groups)))
    return int(bool(groups["regressions"] or (strict and (groups["missing"] or groups["unsure"]))))
