"""Turns the report of `stoker blame` into the findings of the tests page."""

from collections.abc import Sequence

from msgspec.structs import replace

from stoker.results.model import EnvironmentBreak, ResultHistory
from stoker.server.web.views.findings import MAX_PARTS, Finding
from stoker.server.web.views.labels import distinct_labels
from stoker.server.web.views.links import Link, ResultLinks
from stoker.verdicts.explanations import short_commit
from stoker.verdicts.failures.findings import (
    BlameReport,
    CommitFinding,
    FlakyFinding,
    HardwareFinding,
    UndecidedFinding,
)
from stoker.verdicts.logs.groups import FailureGroup

_CONFIRMED = {
    "commit": ("broken, confirmed", "failure"),
    "environment": ("environment, confirmed", "machine"),
    "flaky": ("flaky, confirmed", "warning"),
}
_LONG_NAME = 200
_MAX_MACHINES = 5


def _with_confirmation(finding: Finding, found: CommitFinding | UndecidedFinding) -> Finding:
    if not found.verdict:
        return finding
    label, tone = _CONFIRMED[found.verdict]
    return replace(finding, label=label, tone=tone, bisection=found.bisection)


class FindingWriter:
    """Links each finding to its jobs and tests."""

    def __init__(self, history: ResultHistory, links: ResultLinks) -> None:
        self._history = history
        self._links = links
        failed = {test for job in history.tests.values() for test in job.tallies}
        self._numbers = {history.names[test]: test for test in failed}
        self._by_source = {job.source: job for job in history.observations}
        self._job_names = {job.job for job in history.observations}

    def _address_of(self, name: str, **filters: object) -> str:
        """A finding names a test, or else a job that failed as a whole."""
        if name in self._numbers:
            return self._links.test(self._numbers[name], **filters)
        return self._links.jobs(job=name if name in self._job_names else "", **filters)

    def _about(self, names: Sequence[str], finding: Finding, **filters: object) -> Finding:
        """Add the tests and jobs that a finding is about."""
        labels = distinct_labels(names[:MAX_PARTS])
        finding.parts = [Link(label, self._address_of(name, **filters)) for name, label in labels.items()]
        finding.part_count = len(names)
        finding.tests = frozenset(self._numbers[name] for name in names if name in self._numbers)
        finding.part_noun = "test" if finding.tests else "job"
        for name in sorted((name for name in labels if len(name) > _LONG_NAME), key=len, reverse=True):
            finding.sentence = finding.sentence.replace(name, labels[name])
        return finding

    def _commit_link(self, words: str, commit: str | None, bisection: int | None = None) -> list[Link]:
        links = self._links.with_tries() if bisection else self._links
        return [Link(f"{words} {short_commit(commit)}", links.jobs(commit=commit))] if commit else []

    def _machine_links(self, machines: Sequence[str]) -> list[Link]:
        shown = machines[:_MAX_MACHINES]
        return [Link(f"Failures on {machine}", self._links.jobs(machine=machine, failed=True)) for machine in shown]

    def _hardware(self, found: HardwareFinding, label: str, tone: str) -> Finding:
        links = self._machine_links([found.machine])
        for board in found.boards:
            address = self._links.jobs(machine=found.machine, board=board, failed=True)
            links.append(Link(f"Failures on {board}", address))
        links += self._commit_link("First at", found.since) + self._commit_link("Last at", found.until)
        finding = Finding(label=label, tone=tone, sentence=found.sentence, command=found.sweep or "", links=links)
        return self._about(found.tests, finding, machine=found.machine)

    def _commit(self, found: CommitFinding) -> Finding:
        first = self._by_source[found.source]
        links = [
            Link("First failure", f"/results/{first.id}"),
            *self._commit_link("Jobs at", found.commit, found.bisection),
            *self._commit_link("Last good:", found.last_good, found.bisection),
            *self._commit_link("Fixed by", found.fixed_by),
        ]
        if found.fixed_by:
            finding = Finding(label="fixed", tone="success", sentence=found.sentence, links=links)
            return self._about(found.tests, finding)
        label = "broken, suspected" if found.last_good else "broken"
        finding = Finding(label=label, tone="failure", sentence=found.sentence, command=found.bisect or "", links=links)
        return self._about(found.tests, _with_confirmation(finding, found))

    def _environment(self, found: EnvironmentBreak) -> Finding:
        links = [
            Link("First failure", f"/results/{found.observations[0]}"),
            *self._commit_link("Jobs at", found.commit),
        ]
        label = f"environment, {'confirmed' if found.bisection else 'suspected'}"
        tone = "" if found.has_ended else "machine"
        finding = Finding(label=label, tone=tone, sentence=found.sentence, bisection=found.bisection, links=links)
        return self._about(found.tests or [found.job], finding)

    def _flaky(self, found: FlakyFinding) -> Finding:
        links = [Link("Its failures", self._address_of(found.test, failed=True))]
        return self._about([found.test], Finding(label="flaky", tone="warning", sentence=found.sentence, links=links))

    def _undecided(self, found: UndecidedFinding) -> Finding:
        links = self._commit_link("Jobs at", found.commit, found.bisection) + self._machine_links(found.machines)
        label = "undecided" if found.sweep else "fix or run again"
        finding = Finding(label=label, tone="", sentence=found.sentence, command=found.sweep, links=links)
        return self._about(found.tests, _with_confirmation(finding, found))

    def _group(self, found: FailureGroup) -> Finding:
        links = [Link("These jobs", self._links.jobs(signature=found.signature)), *self._machine_links(found.machines)]
        return Finding(label="same failure", tone="", sentence=f"{found.sentence} {found.advice}".strip(), links=links)

    def sections(self, report: BlameReport) -> dict[str, list[Finding]]:
        """Return the findings of each kind, the most urgent kind first."""
        return {
            "bad machines": [self._hardware(found, "bad machine", "machine") for found in report.bad_machines],
            "bad GPUs": [self._hardware(found, "bad GPU", "machine") for found in report.bad_boards],
            "broken": [self._commit(found) for found in report.suspected_commits if not found.fixed_by],
            "broken by the environment": list(map(self._environment, reversed(report.environment_breaks))),
            "flaky": list(map(self._flaky, report.flaky_tests)),
            "undecided": [
                *(self._hardware(found, "undecided", "") for found in report.suspects),
                *map(self._undecided, report.undecided),
            ],
            "repeated failures": list(map(self._group, report.failure_groups)),
            "fixed": [self._commit(found) for found in report.suspected_commits if found.fixed_by],
            "recovered": [self._hardware(found, "recovered", "success") for found in report.recovered],
        }
