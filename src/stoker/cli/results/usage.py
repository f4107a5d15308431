"""`stoker usage`: where GPU time, waiting and money go."""

import os
from pathlib import Path
from typing import get_args

import click

from stoker.cli.results.flags import NumberRange
from stoker.cli.terminal import output
from stoker.config.files import home, load
from stoker.errors import StokerError, suggest
from stoker.project.location import find_project, find_root
from stoker.store.store import Store
from stoker.store.usage import table
from stoker.store.usage.report import MAX_JUDGED, known_projects, usage_report
from stoker.store.usage.rows import Grouping, UsageReport
from stoker.wording import one_line


def _choose_projects(store: Store, by: Grouping, named: str | None) -> list[str] | None:
    """Return the named project or else this repository's, or None for all of them."""
    if named is None:
        here = find_project()
        return [here.key] if here.has_source and by != "project" else None
    known = known_projects(store)
    if found := [project for project in known if project in (named, named.lower())]:
        return found[:1]
    raise StokerError(f"there are no jobs of '{named}'", suggest(named, known) or "'stoker import' adds some")


def _print_table(report: UsageReport) -> None:
    rows = [[output.dim(title.upper()) for title in (report.by, *table.COLUMNS)]]
    for row, place in zip(report.rows, table.places(report), strict=True):
        name = one_line(row.name) + (output.dim(f"  {one_line(place)}") if place else "")
        rows.append([name, *table.cells(row)])
    if report.rows[1:]:
        rows.append([output.styled(text, bold=True) for text in ("Total", *table.cells(report.total))])
    output.echo(output.table(rows))
    for remark in ("Used and lost time are in GPU hours.", *table.remarks(report)):
        output.echo(output.dim(one_line(remark)))
    if advice := table.packing_advice(report):
        output.echo("\n" + "\n  ".join(map(one_line, advice)))


@click.command()
@click.option(
    "--by", type=click.Choice(get_args(Grouping)), default="workflow", show_default=True, help="What a row stands for."
)
@click.option("--days", type=NumberRange(0, 1e6), metavar="N", help="Only jobs that started in the last N days.")
@click.option(
    "--project", metavar="OWNER/REPO", help="[default: this repository; all projects outside one, or with --by project]"
)
@click.option(
    "--config",
    type=click.Path(path_type=Path, readable=False),
    help="A stoker.toml with the runners' GPU counts and prices, such as the service's.",
)
@click.option(
    "--judge-all", is_flag=True, help=f"Apply the statistics to all jobs, not the newest {MAX_JUDGED:,}. Slower."
)
@output.json_option
def usage(
    by: Grouping, days: float | None, project: str | None, config: Path | None, judge_all: bool, as_json: bool
) -> None:
    """Show where GPU time, waiting and money go.

    It covers the jobs that Stoker ran, and those from `stoker import`.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # starting its threads takes longer than they could save
    settings = load(find_root(), config)
    with Store(home()) as store:
        projects = _choose_projects(store, by, project)
        report = usage_report(store, settings, by, projects, days, None if judge_all else MAX_JUDGED)
    if as_json:
        output.print_json(report)
    elif report.rows:
        _print_table(report)
    else:
        where = f" in {one_line(projects[0])}; '--by project' covers all projects" if projects else ""
        output.echo(f"No job has run{'' if days is None else ' in that time'}{where}. 'stoker import' adds GitHub's.")
