"""Turns the report of `stoker bench` into the findings of the benchmarks page."""

from msgspec.structs import replace

from stoker.server.web.views.findings import MAX_PARTS, Finding
from stoker.server.web.views.labels import distinct_labels
from stoker.server.web.views.links import Link, ResultLinks
from stoker.verdicts.benchmarks.changes import (
    BenchmarkChange,
    BenchReport,
    Incident,
    UnattributedChange,
    format_change,
    format_value,
)
from stoker.verdicts.benchmarks.incidents import command_to_show
from stoker.verdicts.explanations import short_commit
from stoker.wording import plural


def _describe_change(change: BenchmarkChange) -> str:
    values = f"from {format_value(change.before, change.unit)} to {format_value(change.after, change.unit)}"
    undone = f"undone by {short_commit(change.undone_by)}" if change.undone_by else ""
    return ", ".join(filter(None, [format_change(change.change), values, change.hardware, undone]))


def _with_changes(finding: Finding, changes: list[BenchmarkChange], links: ResultLinks) -> Finding:
    """Add the benchmarks, each linked to its values on both sides of the change."""
    shown = changes[:MAX_PARTS]
    labels = distinct_labels(change.benchmark for change in shown)
    finding.parts = [
        Link(
            labels[change.benchmark],
            links.jobs(benchmark=change.benchmark, commit=change.commit, previous=change.previous),
            _describe_change(change),
        )
        for change in shown
    ]
    finding.part_count, finding.part_noun = len(changes), "benchmark"
    finding.links = [
        Link(f"{words} {short_commit(commit)}", links.jobs(commit=commit))
        for words, commit in (("Jobs at", changes[0].commit), ("Before it:", changes[0].previous))
    ]
    return finding


def _incident(incident: Incident, links: ResultLinks, edits: set[str]) -> Finding:
    is_commit = incident.cause == "commit"
    finding = Finding(
        label=f"{'regression' if is_commit else 'environment'}, {incident.status}",
        tone="failure" if is_commit else "machine",
        sentence=incident.sentence,
        command=command_to_show(incident, edits),
        bisection=incident.bisection,
    )
    if _is_undone(incident):
        finding.tone, finding.sentence = "", f"{incident.sentence} It has been undone since."
    return _with_changes(finding, incident.benchmarks, links.with_tries() if incident.bisection else links)


def _too_new(incident: Incident, links: ResultLinks, edits: set[str]) -> Finding:
    return replace(_incident(incident, links, edits), label="too new to tell", tone="warning")


def _is_undone(incident: Incident) -> bool:
    return all(change.undone_by for change in incident.benchmarks)


def _improvements(changes: list[BenchmarkChange], links: ResultLinks) -> Finding:
    sentence = f"{plural(len(changes), 'benchmark')} improved at {short_commit(changes[0].commit)}."
    finding = Finding(label="improvement", tone="success", sentence=sentence if changes[1:] else changes[0].sentence)
    return _with_changes(finding, changes, links)


def _machine_change(change: UnattributedChange, links: ResultLinks) -> Finding:
    evidence = [
        Link("Its values", links.jobs(benchmark=change.benchmark, hardware=change.hardware, machine=change.machine)),
        Link(f"Jobs at {short_commit(change.commit)}", links.jobs(commit=change.commit)),
    ]
    return Finding(label="machine", tone="machine", sentence=change.sentence, links=evidence)


def benchmark_findings(report: BenchReport, links: ResultLinks, edits: set[str]) -> dict[str, list[Finding]]:
    """Return the findings of each kind, the most urgent kind first. A commit's benchmarks are one finding.

    `edits` are the snapshots of uncommitted work, which cannot be bisected.
    """
    improved: dict[str, list[BenchmarkChange]] = {}
    for change in report.improvements:
        improved.setdefault(change.commit, []).append(change)
    lasting_first = sorted(report.incidents, key=_is_undone)
    return {
        "regressions": [_incident(found, links, edits) for found in lasting_first if found.cause == "commit"],
        "environment changes": [
            _incident(found, links, edits) for found in lasting_first if found.cause == "environment"
        ],
        "too new to tell": [_too_new(found, links, edits) for found in report.too_new],
        "changes of one machine": [_machine_change(change, links) for change in report.machine_changes],
        "improvements": [_improvements(changes, links) for changes in improved.values()],
    }
