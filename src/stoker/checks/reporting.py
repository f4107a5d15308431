"""Turns the findings of the rules into the warnings that are shown."""

from collections.abc import Iterable
from itertools import chain, islice

from stoker.checks import suppression
from stoker.checks.findings import Findings, RuleFinding
from stoker.workflow.diagnostics import Diagnostic, DiagnosticCollector
from stoker.workflow.model import Workflow

MAX_FINDINGS = 500


def _distinct(findings: Iterable[RuleFinding]) -> Findings:
    """Yield one finding for each rule and place, however many legs led there."""
    seen = set()
    for finding in findings:
        if (key := (finding.rule, finding.file, finding.at, finding.within)) not in seen:
            seen.add(key)
            yield finding


def locate_warnings(
    sources: dict[str, str], findings: Iterable[RuleFinding], others: Iterable[Diagnostic] = ()
) -> list[Diagnostic]:
    """Locate the findings in their files, add the `others`, and drop those that a comment silences."""
    reports = {file: DiagnosticCollector(file, source) for file, source in sources.items()}
    for finding in islice(_distinct(findings), MAX_FINDINGS):
        report = reports[finding.file]
        at = report.locate(finding.at, *finding.within) if finding.within else finding.at
        report.warn(at, finding.message, finding.hint, finding.rule)
    for problem in others:
        reports[problem.file].warnings.append(problem)
    return sorted(
        warning
        for file, report in reports.items()
        for warning in suppression.apply(file, sources[file], report.warnings)
    )


def workflow_warnings(workflow: Workflow, findings: Iterable[RuleFinding]) -> list[Diagnostic]:
    """Return the warnings of a workflow and of those that it calls.

    These include the ones that need no rule: keys that GitHub ignores, and features that Stoker does not support.
    """
    family = workflow.with_callees()
    message = "'snapshot' is not supported: the job runs, and no image is made"
    unsupported = [
        RuleFinding("unsupported", member.file, job.snapshot.at, message, "remove it, or run this job on GitHub")
        for member in family
        for job in member.jobs.values()
        if job.snapshot
    ]
    loading = [problem for member in family for problem in member.warnings]
    return locate_warnings({member.file: member.source for member in family}, chain(unsupported, findings), loading)
