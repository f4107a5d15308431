"""`stoker blame`: attributes failures to commits, tests and hardware."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from msgspec.structs import replace

from stoker.cli.results.flags import ResultSource, filter_by_origin, source_options
from stoker.cli.terminal import output
from stoker.cli.terminal.output import dim, styled
from stoker.results.selection import select_for_blame
from stoker.verdicts.failures.findings import BlameReport
from stoker.wording import one_line, plural

_MAX_JOBS = 100_000
_MAX_SHOWN = 10


def _analyze_file(source: ResultSource) -> BlameReport:
    from stoker.reports.history_file import read_tests
    from stoker.verdicts.failures.blame import blame

    with source.open_file() as file:
        history = read_tests(file, source.name)
    if not history.observations:
        output.note(f"{source.name} holds no results", "warning")
    return blame(replace(history, observations=source.filter_jobs(history.observations)))


def _analyze_store(source: ResultSource) -> BlameReport:
    from stoker.store.results.blame_history import analyse_failures

    with source.store() as (store, project):
        history = store.results.history(project, source.since, _MAX_JOBS + 1)
        if history.observations[_MAX_JOBS:]:
            output.note(f"only the newest {_MAX_JOBS:,} jobs are analyzed")
        history.observations = filter_by_origin(history.observations, source.by_hand, select_for_blame)
        history.observations = source.filter_jobs(history.observations)
        return analyse_failures(store, project, history)


def _with_command(sentence: str, command: str | None) -> str:
    return f"{sentence} To settle it: {command}" if command else sentence


def _commit_sentences(report: BlameReport, fixed: bool, everything: bool) -> list[str]:
    """Return a sentence for each suspected commit. With `everything`, its other tests follow it."""
    by_commit: dict[tuple[str, str | None, str], str] = {
        (finding.commit, finding.fixed_by, finding.test): finding.sentence for finding in report.broken
    }
    sentences = []
    for finding in report.suspected_commits:
        if bool(finding.fixed_by) == fixed:
            sentences.append(_with_command(finding.sentence, finding.bisect))
            if everything:
                sentences += (by_commit[finding.commit, finding.fixed_by, test] for test in finding.tests[1:])
    return sentences


def _section(title: str, color: str, sentences: Sequence[str], everything: bool) -> Iterator[str]:
    if sentences:
        yield f"\n{styled(title, color, bold=True)}"
        for sentence in sentences if everything else sentences[:_MAX_SHOWN]:
            yield f"  {one_line(sentence)}"
        if sentences[_MAX_SHOWN:] and not everything:
            yield dim(f"  and {len(sentences) - _MAX_SHOWN} more; --all lists them")


def _report_lines(report: BlameReport, everything: bool) -> Iterator[str]:
    where = f" on {plural(report.machines, 'machine')}" if report.machines else ""
    yield f"Analyzed {plural(report.jobs, 'job')} at {plural(report.commits, 'commit')}{where}."
    open_questions = [_with_command(finding.sentence, finding.sweep) for finding in report.suspects]
    open_questions += [_with_command(finding.sentence, finding.sweep) for finding in report.undecided if finding.sweep]
    sections = [
        ("Bad machines", "red", [finding.sentence for finding in report.bad_machines]),
        ("Bad GPUs", "red", [finding.sentence for finding in report.bad_boards]),
        ("Broken", "red", _commit_sentences(report, fixed=False, everything=everything)),
        ("Broken by the environment", "red", [found.sentence for found in report.environment_breaks]),
        ("Settled by a bisection", "red", [finding.sentence for finding in report.undecided if finding.bisection]),
        ("To fix or run again", "red", [one.sentence for one in report.undecided if not (one.sweep or one.bisection)]),
        ("Flaky", "yellow", [finding.sentence for finding in report.flaky_tests]),
        ("Too little evidence", "cyan", open_questions),
        ("Failed in the same way", "cyan", [group.sentence for group in report.failure_groups]),
        ("Broken, and fixed since", "green", _commit_sentences(report, fixed=True, everything=everything)),
        ("Bad, and recovered since", "green", [finding.sentence for finding in report.recovered]),
    ]
    for section in sections:
        yield from _section(*section, everything)
    if not any(sentences for _, _, sentences in sections):
        yield "No machine stands out, and no test is flaky or broken."
    if report.notes:
        yield ""
        yield from (dim(one_line(note)) for note in report.notes)


@click.command()
@source_options
@click.option("--all", "everything", is_flag=True, help="List every finding, not the first ten of each kind.")
@output.json_option
def blame(
    file: Path | None,
    project: str | None,
    days: float | None,
    branches: tuple[str, ...],
    hardware: tuple[str, ...],
    by_hand: bool,
    everything: bool,
    as_json: bool,
) -> int:
    """Attribute failures to a commit, a flaky test or a machine.

    The status is 1 if a machine or GPU is bad, or a test is flaky or broken, by a commit or by the environment.
    """
    source = ResultSource(file, project, days, branches, hardware, by_hand)
    report = _analyze_file(source) if file else _analyze_store(source)
    if as_json:
        output.print_json(report)
    elif report.jobs:
        output.echo("\n".join(_report_lines(report, everything)))
    else:
        output.echo(
            "There are no results to analyze. They come from 'stoker run', 'stoker ingest' and 'stoker import'."
        )
    return int(report.has_findings)
