"""`stoker blame`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from stoker.cli import output
from stoker.cli.output import faint, one_line, styled
from stoker.cli.sources import Source, shared_or_by_hand, source_options
from stoker.results.model import History
from stoker.results.origins import for_verdicts
from stoker.verdicts.findings import Broken, Report
from stoker.wording import plural

_MOST_JOBS = 100_000
_SHOWN = 10


def _history(source: Source) -> History:
    if source.file:
        from stoker.verdicts.rows import read_tests

        with source.opened() as file:
            history = read_tests(file, source.name)
        if not history.observations:
            output.note(f"{source.name} holds no results", "warning")
    else:
        with source.store() as (store, project):
            history = store.results.history(project, source.since, _MOST_JOBS + 1)
        if history.observations[_MOST_JOBS:]:
            output.note(f"only the newest {_MOST_JOBS:,} jobs are weighed")
        history.observations = shared_or_by_hand(history.observations, source.by_hand, for_verdicts)
    return History(source.chosen(history.observations), history.tests, history.names)


def _by_commit(broken: Sequence[Broken]) -> list[str]:
    """Newest first. One commit can break thousands of tests."""
    groups: dict[tuple[str, str | None], list[Broken]] = {}
    for one in reversed(broken):
        groups.setdefault((one.commit, one.fixed_by), []).append(one)
    return [f"{group[-1].sentence}{f' So did {len(group) - 1} more.' * bool(group[1:])}" for group in groups.values()]


def _section(title: str, color: str, sentences: Sequence[str], everything: bool) -> Iterator[str]:
    if sentences:
        yield f"\n{styled(title, color, bold=True)}"
        for sentence in sentences if everything else sentences[:_SHOWN]:
            yield f"  {one_line(sentence)}"
        if sentences[_SHOWN:] and not everything:
            yield faint(f"  and {len(sentences) - _SHOWN} more; --all lists them")


def _lines(report: Report, everything: bool) -> Iterator[str]:
    where = f" on {plural(report.machines, 'machine')}" * bool(report.machines)
    yield f"Weighed {plural(report.jobs, 'job')} at {plural(report.commits, 'commit')}{where}."
    lasting, mended = ([one for one in report.broken if bool(one.fixed_by) == over] for over in (False, True))
    broken, fixed = (
        [one.sentence for one in some[::-1]] if everything else _by_commit(some) for some in (lasting, mended)
    )
    open_questions = [(one.sentence, one.sweep) for one in report.suspects] + [
        (one.sentence, one.sweep) for one in report.undecided
    ]
    sections = [
        ("Bad machines", "red", [one.sentence for one in report.bad_machines]),
        ("Bad boards", "red", [one.sentence for one in report.bad_boards]),
        ("Broken", "red", broken),
        ("Flaky", "yellow", [one.sentence for one in report.flaky_tests]),
        ("Too little evidence", "cyan", [f"{sentence} To settle it: {sweep}" for sentence, sweep in open_questions]),
        ("Broken, and fixed since", "green", fixed),
        ("Bad, and sound since", "green", [one.sentence for one in report.recovered]),
    ]
    for section in sections:
        yield from _section(*section, everything)
    if not any(sentences for _, _, sentences in sections):
        yield "No machine stands out, and no test is flaky or broken."
    if report.notes:
        yield ""
        yield from (faint(one_line(note)) for note in report.notes)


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
    """Say whether failures are the commit's, the test's or the machine's.

    The status is 1 if a machine or board is bad, or a test is flaky or broke.
    """
    history = _history(Source(file, project, days, branches, hardware, by_hand))
    from stoker.verdicts.blame import blame

    report = blame(history)
    if as_json:
        output.document(report)
    elif report.jobs:
        output.say("\n".join(_lines(report, everything)))
    else:
        output.say("There are no results to weigh. They come from 'stoker run', 'stoker ingest' and 'stoker import'.")
    return int(report.has_findings)
