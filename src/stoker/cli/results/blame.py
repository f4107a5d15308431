"""`stoker blame`: attributes failures to commits, tests and hardware."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from stoker.cli.results.flags import ResultSource, filter_by_origin, source_options
from stoker.cli.terminal import output
from stoker.cli.terminal.output import dim, styled
from stoker.results.model import ResultHistory
from stoker.results.selection import select_for_blame
from stoker.verdicts.failures.findings import BlameReport, BrokenFinding
from stoker.wording import one_line, plural

_MAX_JOBS = 100_000
_MAX_SHOWN = 10


def _load_history(source: ResultSource) -> ResultHistory:
    """Load the test history from the file or the store."""
    if source.file:
        from stoker.reports.history_file import read_tests

        with source.open_file() as file:
            history = read_tests(file, source.name)
        if not history.observations:
            output.note(f"{source.name} holds no results", "warning")
    else:
        with source.store() as (store, project):
            history = store.results.history(project, source.since, _MAX_JOBS + 1)
        if history.observations[_MAX_JOBS:]:
            output.note(f"only the newest {_MAX_JOBS:,} jobs are analyzed")
        history.observations = filter_by_origin(history.observations, source.by_hand, select_for_blame)
    return ResultHistory(source.filter_jobs(history.observations), history.tests, history.names)


def _sentences_by_commit(broken: Sequence[BrokenFinding]) -> list[str]:
    """Return one sentence for each breaking commit, newest first, since one commit can break thousands of tests."""
    groups: dict[tuple[str, str | None], list[BrokenFinding]] = {}
    for finding in reversed(broken):
        groups.setdefault((finding.commit, finding.fixed_by), []).append(finding)
    sentences = []
    for group in groups.values():
        others = f" So did {len(group) - 1} more." if len(group) > 1 else ""
        sentences.append(group[-1].sentence + others)
    return sentences


def _broken_sentences(broken: Sequence[BrokenFinding], everything: bool) -> list[str]:
    return [finding.sentence for finding in reversed(broken)] if everything else _sentences_by_commit(broken)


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
    broken = _broken_sentences([finding for finding in report.broken if not finding.fixed_by], everything)
    fixed = _broken_sentences([finding for finding in report.broken if finding.fixed_by], everything)
    open_questions = [(finding.sentence, finding.sweep) for finding in report.suspects]
    open_questions += [(finding.sentence, finding.sweep) for finding in report.undecided]
    sections = [
        ("Bad machines", "red", [finding.sentence for finding in report.bad_machines]),
        ("Bad GPUs", "red", [finding.sentence for finding in report.bad_boards]),
        ("Broken", "red", broken),
        ("Flaky", "yellow", [finding.sentence for finding in report.flaky_tests]),
        ("Too little evidence", "cyan", [f"{sentence} To settle it: {sweep}" for sentence, sweep in open_questions]),
        ("Broken, and fixed since", "green", fixed),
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

    The status is 1 if a machine or GPU is bad, or a test is flaky or broken.
    """
    history = _load_history(ResultSource(file, project, days, branches, hardware, by_hand))
    from stoker.verdicts.failures.blame import blame

    report = blame(history)
    if as_json:
        output.print_json(report)
    elif report.jobs:
        output.echo("\n".join(_report_lines(report, everything)))
    else:
        output.echo(
            "There are no results to analyze. They come from 'stoker run', 'stoker ingest' and 'stoker import'."
        )
    return int(report.has_findings)
