"""`stoker bench`."""

import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import asdict

from stoker.cli.results.bench_compare import compare
from stoker.cli.results.bench_options import BenchOptions, bench_options
from stoker.cli.results.flags import filter_by_origin, find_repository
from stoker.cli.terminal import output
from stoker.cli.terminal.csv_output import print_csv
from stoker.cli.terminal.output import dim, styled
from stoker.results.model import JobObservation
from stoker.results.selection import follow_branch, select_for_bench
from stoker.wording import one_line, plural

if TYPE_CHECKING:
    from stoker.verdicts.benchmarks.changes import BenchReport, Incident

_MAX_CHARTS = 3
_MAX_LISTED = 5
_NO_RESULTS = "There are no benchmark results. They come from 'stoker run', 'stoker ingest' and 'stoker import'."
_SERIES_COLUMNS = (
    "benchmark hardware unit better commit time branch machine boards driver throttled value adjusted level outlier"
).split()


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


def _change_lines(incident: "Incident") -> Iterator[str]:
    yield from (f"    {one_line(change.sentence)}" for change in incident.benchmarks[:_MAX_LISTED])
    if rest := incident.benchmarks[_MAX_LISTED:]:
        yield dim(f"    and {plural(len(rest), 'more benchmark')}, which --json lists")


def _finding_lines(report: "BenchReport", edits: set[str]) -> Iterator[str]:
    from stoker.verdicts.benchmarks.incidents import command_to_show

    for title, color, incidents in (
        ("Regressions", "red", [found for found in report.incidents if found.cause == "commit"]),
        ("Environment changes", "yellow", [found for found in report.incidents if found.cause == "environment"]),
        ("Too new to tell", "yellow", report.too_new),
    ):
        if incidents:
            yield f"\n{styled(title, color, bold=True)}"
        for incident in incidents:
            yield f"  {one_line(incident.sentence)}"
            if incidents is not report.too_new:
                yield from _change_lines(incident)
            if command := command_to_show(incident, edits):
                yield f"    To confirm it: {one_line(command)}"
    for title, color, sentences in (
        ("Changes of one machine", "yellow", [change.sentence for change in report.machine_changes]),
        ("Improvements", "green", [change.sentence for change in report.improvements]),
    ):
        if sentences:
            yield f"\n{styled(title, color, bold=True)}"
            yield from (f"  {one_line(sentence)}" for sentence in sentences)
    if not (report.regressions or report.too_new) and report.has_long_series:
        yield "\nNo regression was found."
    yield from (f"\n{one_line(note)}" for note in report.notes)


def _follow_one_branch(jobs: list[JobObservation], default_branch: str) -> tuple[str, list[JobObservation]]:
    """Keep the jobs of one branch, and say which it is."""
    branch, kept = follow_branch(jobs, default_branch)
    if branch:
        message = f"following the branch {one_line(branch)}"
        if default_branch and branch != default_branch:
            message += f", since {one_line(default_branch)} has no benchmark results"
        if left_out := len(jobs) - len(kept):
            message += f"; left out {plural(left_out, 'job')} on other branches, which --branch selects"
        output.note(message)
    return branch, kept


def _analyse(request: BenchOptions) -> tuple["BenchReport", set[str]]:
    """Return the report, and which of its commits are snapshots of uncommitted work."""
    from stoker.store.results.bench_evidence import collect_evidence
    from stoker.verdicts.benchmarks.analysis import find_changes
    from stoker.verdicts.benchmarks.series import build_series

    source = request.source
    jobs, series, names = request.results()
    jobs = filter_by_origin(jobs, source.by_hand, select_for_bench)
    with nullcontext((None, "")) if source.file else source.store() as (store, project):
        repository, default_branch = find_repository(store, project)
        branch, jobs = ("", jobs) if source.branches else _follow_one_branch(jobs, default_branch)
        evidence = collect_evidence(store, repository, request.settings)
        report = find_changes(build_series(jobs, series), request.min_fraction, evidence, names)
    report.branch = branch
    return report, {job.commit for job in jobs if job.uncommitted}


@click.group(invoke_without_command=True)
@bench_options
@click.pass_context
def bench(context: click.Context, /, **options: Any) -> int:
    """Draw the benchmarks' history, and find the commits that changed them.

    It follows the default branch, unless --branch is given. The status is 1 if there is a regression. A change that
    the environment caused is reported, and is not a regression.
    """
    if context.invoked_subcommand:
        return 0
    request = BenchOptions(**options)
    report, edits = _analyse(request)
    if request.as_json:
        output.print_json(report)
    elif request.as_csv:
        rows = (asdict(line) | asdict(point) for line in report.series for point in line.points)
        print_csv(_SERIES_COLUMNS, rows)
    elif report.series:
        full_charts = bool(request.patterns) or len(report.series) <= _MAX_CHARTS
        output.echo("\n".join([*_chart_lines(report, full_charts), *_finding_lines(report, edits)]))
    else:
        output.echo(_NO_RESULTS)
    return int(bool(report.regressions))


bench.add_command(compare)
