"""`stoker bench` and `stoker bench compare`."""

import os
import shutil
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource
from msgspec.structs import asdict

from stoker.cli.options import combine_options
from stoker.cli.results.flags import NumberRange, ResultSource, filter_by_origin, match_names, source_options
from stoker.cli.terminal import output
from stoker.cli.terminal.csv_output import print_csv
from stoker.cli.terminal.output import dim, styled
from stoker.errors import StokerError
from stoker.results.model import BenchmarkSamples, JobObservation, commit_order
from stoker.results.selection import select_for_bench
from stoker.verdicts.explanations import short_commit
from stoker.wording import one_line, plural

if TYPE_CHECKING:
    from stoker.verdicts.benchmarks.changes import BenchReport
    from stoker.verdicts.benchmarks.compare import BenchmarkComparison

_MAX_CHARTS = 3
_NO_RESULTS = "There are no benchmark results. They come from 'stoker run', 'stoker ingest' and 'stoker import'."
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


_bench_options = combine_options(
    source_options,
    click.option("--benchmark", "patterns", multiple=True, metavar="GLOB", help="Only these benchmarks."),
    click.option(
        "--min-change", type=NumberRange(0, 1000), metavar="PERCENT", help="Ignore smaller changes. Default: 2."
    ),
    click.option("--config", type=click.Path(path_type=Path, readable=False), help="A stoker.toml."),
    click.option("--csv", "as_csv", is_flag=True, help="Print a table for a spreadsheet."),
    output.json_option,
)


class _BenchOptions:
    """The options that `bench` and `bench compare` share, validated."""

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
        self.source, self.patterns, self.as_csv, self.as_json = ResultSource(**source), patterns, as_csv, as_json
        if min_change is None:
            from stoker.config.files import load
            from stoker.project.location import find_root

            min_change = load(find_root(), config).verdicts.min_change
        self.min_fraction = min_change / 100
        # The matrices are small, and on a busy machine threads that wait for each other cost several times the work.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    def results(self) -> tuple[list[JobObservation], list[BenchmarkSamples]]:
        """Return the selected benchmark samples, with the jobs that measured them."""
        source = self.source
        if source.file:
            from stoker.reports.history_file import read_benchmarks

            with source.open_file() as file:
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
        names = match_names((benchmark.benchmark for benchmark in series), self.patterns, "benchmark")
        series = [benchmark for benchmark in series if benchmark.benchmark in names]
        measured = {job for benchmark in series for job, _ in benchmark.samples}
        jobs = source.filter_jobs([job for job in jobs if job.id in measured])
        if without_commit := sum(not job.commit for job in jobs):
            output.note(
                f"left out {plural(without_commit, 'job')} with no commit; 'stoker ingest' takes one as --commit"
            )
        return [job for job in jobs if job.commit], series


def _chart_lines(report: "BenchReport", full_charts: bool) -> Iterator[str]:
    """Yield a table of sparklines or, with `full_charts`, a full chart for each series."""
    from stoker.cli.terminal import charts
    from stoker.verdicts.benchmarks.changes import format_value

    width = shutil.get_terminal_size((100, 24)).columns
    if not full_charts:
        rows = [list(map(dim, ["BENCHMARK", "HARDWARE", "LEVEL", "NOISE", "RUNS", "HISTORY"]))]
        for line in report.series:
            level = "-" if line.level is None else format_value(line.level, line.unit)
            noise = "-" if line.noise is None else f"{line.noise:.1%}"
            cells = line.benchmark, line.hardware, level, noise, str(len(line.points)), charts.sparkline(line, 30)
            rows.append(list(map(one_line, cells)))
        yield output.table(rows)
        yield dim("--benchmark NAME draws one in full.")
        return
    for line in report.series:
        marks = {
            change.commit: changes is report.regressions
            for changes in (report.improvements, report.regressions)
            for change in changes
            if (change.benchmark, change.hardware, change.unit) == (line.benchmark, line.hardware, line.unit)
        }
        about = filter(None, [line.hardware, line.unit, f"{line.better} is better", plural(len(line.points), "run")])
        yield f"{styled(one_line(line.benchmark), bold=True)}  {dim(one_line(', '.join(about)))}"
        yield from charts.chart(line, marks, width)
        yield ""
    yield dim(charts.LEGEND)


def _finding_lines(report: "BenchReport") -> Iterator[str]:
    for title, color, sentences in (
        ("Regressions", "red", [change.sentence for change in report.regressions]),
        ("Not yet confirmed", "yellow", [change.sentence for change in report.unconfirmed]),
        ("Changes of one machine", "yellow", [change.sentence for change in report.machine_changes]),
        ("Improvements", "green", [change.sentence for change in report.improvements]),
    ):
        if sentences:
            yield f"\n{styled(title, color, bold=True)}"
            yield from (f"  {one_line(sentence)}" for sentence in sentences)
    if not report.regressions:
        yield "\nNo regression was found."


@click.group(invoke_without_command=True)
@_bench_options
@click.pass_context
def bench(context: click.Context, /, **options: Any) -> int:
    """Draw the benchmarks' history, and find the commits that changed them.

    Each series uses its most active branch, unless --branch is given. The status is 1 if there is a regression.
    """
    if context.invoked_subcommand:
        return 0
    request = _BenchOptions(**options)
    jobs, series = request.results()
    jobs = filter_by_origin(jobs, request.source.by_hand, select_for_bench)
    from stoker.verdicts.benchmarks.changes import find_changes
    from stoker.verdicts.benchmarks.series import build_series

    found = list(build_series(jobs, series, one_branch=not request.source.branches))
    if off_branch := len(jobs) - len({run.job.id for track in found for run in track.runs}):
        output.note(f"left out {plural(off_branch, 'job')} on other branches; --branch '*' takes all")
    report = find_changes(found, request.min_fraction)
    if request.as_json:
        output.print_json(report)
    elif request.as_csv:
        rows = (asdict(line) | asdict(point) for line in report.series for point in line.points)
        print_csv(_SERIES_COLUMNS, rows)
    elif report.series:
        full_charts = bool(request.patterns) or len(report.series) <= _MAX_CHARTS
        output.echo("\n".join([*_chart_lines(report, full_charts), *_finding_lines(report)]))
    else:
        output.echo(_NO_RESULTS)
    return int(bool(report.regressions))


def _resolve_commit(name: str, jobs: list[JobObservation], use_git: bool) -> str:
    """Return the commit with results that `name` refers to.

    It may be a full id, any name that git knows, a prefix of an id, or a branch, whose newest results are used.
    """
    from stoker.git.command import Git
    from stoker.project.location import working_folder

    order = commit_order(jobs)
    if name in order:
        return name
    if (known := Git(working_folder()).resolve_commit(name) if use_git else "") in order:
        return known
    prefix_matches = [
        commit
        for commit in order
        if name and (commit.startswith(name.lower()) or (len(commit) >= 7 and (known or name).startswith(commit)))
    ]
    if on_branch := [job.commit for job in select_for_bench([job for job in jobs if name and job.branch == name])]:
        newest = max(on_branch, key=order.__getitem__)
        if known:
            missing = f"{name} is at {short_commit(known)}, which has no results"
            output.note(f"{missing}; using {short_commit(newest)}, its newest commit with results")
        return newest
    if len(prefix_matches) == 1:
        return prefix_matches[0]
    if prefix_matches:
        raise StokerError(f"{len(prefix_matches)} commits with results start with '{name}'", "give more of its id")
    newest = ", ".join(map(short_commit, list(order)[:-6:-1]))
    raise StokerError(
        f"there are no benchmark results for '{name}'",
        f"the newest are for {newest}" if order else "run or ingest some",
    )


def _comparison_lines(a: str, b: str, groups: dict[str, list["BenchmarkComparison"]]) -> Iterator[str]:
    from stoker.verdicts.benchmarks.changes import format_change, format_value

    rows = [
        [
            dim(one_line(title))
            for title in ("BENCHMARK", "HARDWARE", short_commit(a), short_commit(b), "CHANGE", "VERDICT")
        ]
    ]
    for result in chain.from_iterable(groups.values()):
        values = ("-" if value is None else format_value(value, result.unit) for value in (result.before, result.after))
        change = "-" if result.change is None else format_change(result.change)
        change += (
            f" ({format_change(result.interval[0])} to {format_change(result.interval[1])})" if result.interval else ""
        )
        verdict = styled(result.verdict, _VERDICTS[result.verdict][1])
        if result.reason:
            verdict += dim(f": {result.reason}")
        rows.append([*map(one_line, (result.benchmark, result.hardware, *values, change)), verdict])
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
@_bench_options
@click.pass_context
def compare(context: click.Context, /, a: str, b: str, strict: bool, **options: Any) -> int:
    """Compare the benchmarks of commit B with those of commit A.

    A and B are commits, prefixes of commit ids, or branches. The status is 1 if there is a regression.
    """
    assert context.parent
    unset = [name for name in options if context.get_parameter_source(name) is ParameterSource.DEFAULT]
    request = _BenchOptions(**options | {name: context.parent.params[name] for name in unset})
    jobs, series = request.results()
    jobs = [job for job in jobs if job.by_hand or not request.source.by_hand]
    a, b = (_resolve_commit(name, jobs, use_git=not request.source.file) for name in (a, b))
    shared = select_for_bench(jobs)
    only_by_hand = {a, b} - {job.commit for job in shared}
    jobs = shared + [job for job in jobs if job.commit in only_by_hand]
    from stoker.verdicts.benchmarks.compare import compare_commits
    from stoker.verdicts.benchmarks.series import build_series

    found = compare_commits(list(build_series(jobs, series)), a, b, request.min_fraction)
    if all(result.verdict in ("missing", "new") for result in found):
        message = f"no benchmark was measured at both {short_commit(a)} and {short_commit(b)} on the same hardware"
        raise StokerError(message, "run the same benchmarks at both")
    groups = {key: [result for result in found if result.verdict == verdict] for verdict, (key, _) in _VERDICTS.items()}
    if request.as_json:
        output.print_json({"a": a, "b": b, **groups})
    elif request.as_csv:
        bounds = (dict(zip(("low", "high"), result.interval or (None, None), strict=True)) for result in found)
        print_csv(_COMPARISON_COLUMNS, (asdict(result) | more for result, more in zip(found, bounds, strict=True)))
    else:
        output.echo("\n".join(_comparison_lines(a, b, groups)))
    return int(bool(groups["regressions"] or (strict and (groups["missing"] or groups["unsure"]))))
