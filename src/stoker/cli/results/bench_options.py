"""The options that `stoker bench` and `stoker bench compare` share, and the results that they select."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stoker.cli.options import combine_options
from stoker.cli.results.flags import NumberRange, ResultSource, match_names, source_options
from stoker.cli.terminal import output
from stoker.config.files import load
from stoker.errors import StokerError
from stoker.project.location import find_root
from stoker.results.model import BenchmarkSamples, JobObservation, commit_order
from stoker.wording import plural

if TYPE_CHECKING:
    pass


bench_options = combine_options(
    source_options,
    click.option("--benchmark", "patterns", multiple=True, metavar="GLOB", help="Only these benchmarks."),
    click.option(
        "--min-change", type=NumberRange(0, 1000), metavar="PERCENT", help="Ignore smaller changes. Default: 2."
    ),
    click.option("--config", type=click.Path(path_type=Path, readable=False), help="A stoker.toml."),
    click.option("--csv", "as_csv", is_flag=True, help="Print a table for a spreadsheet."),
    output.json_option,
)


class BenchOptions:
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
        self.settings = load(find_root(), config).verdicts
        self.min_fraction = (self.settings.min_change if min_change is None else min_change) / 100
        # The matrices are small, and on a busy machine threads that wait for each other cost several times the work.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    def results(self) -> tuple[list[JobObservation], list[BenchmarkSamples], set[str]]:
        """Return the jobs that measured a selected benchmark, all samples, and the selected benchmarks' names."""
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
        measured = {job for benchmark in series if benchmark.benchmark in names for job, _ in benchmark.samples}
        jobs = source.filter_jobs([job for job in jobs if job.id in measured])
        if without_commit := sum(not job.commit for job in jobs):
            output.note(
                f"left out {plural(without_commit, 'job')} with no commit; 'stoker ingest' takes one as --commit"
            )
        return [job for job in jobs if job.commit], series, names
