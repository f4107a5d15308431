"""`stoker bench compare`."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource
from msgspec.structs import asdict

from stoker.cli.results.bench_options import BenchOptions, bench_options
from stoker.cli.terminal import output
from stoker.cli.terminal.csv_output import print_csv
from stoker.cli.terminal.output import dim, styled
from stoker.errors import StokerError
from stoker.results.model import JobObservation, commit_order
from stoker.results.selection import select_for_bench
from stoker.verdicts.explanations import short_commit
from stoker.wording import one_line, plural

if TYPE_CHECKING:
    from stoker.verdicts.benchmarks.compare import BenchmarkComparison

_COMPARISON_COLUMNS = "benchmark hardware unit before after change low high verdict reason".split()
_VERDICTS = {
    "regression": ("regressions", "red"),
    "improvement": ("improvements", "green"),
    "unsure": ("unsure", "yellow"),
    "missing": ("missing", "yellow"),
    "new": ("new", None),
    "unchanged": ("unchanged", "bright_black"),
}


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


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--strict", is_flag=True, help="Also fail if a benchmark is unsure, or missing from B.")
@bench_options
@click.pass_context
def compare(context: click.Context, /, a: str, b: str, strict: bool, **options: Any) -> int:
    """Compare the benchmarks of commit B with those of commit A.

    A and B are commits, prefixes of commit ids, or branches. The status is 1 if there is a regression.
    """
    assert context.parent
    unset = [name for name in options if context.get_parameter_source(name) is ParameterSource.DEFAULT]
    request = BenchOptions(**options | {name: context.parent.params[name] for name in unset})
    jobs, series, names = request.results()
    series = [benchmark for benchmark in series if benchmark.benchmark in names]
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
