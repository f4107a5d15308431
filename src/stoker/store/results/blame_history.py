"""Analyses a project's stored failures, with all that the store knows besides their results."""

from collections.abc import Iterator
from typing import TypeVar

from msgspec.structs import replace

from stoker.results.model import ResultHistory
from stoker.results.queries import failed_tests, find_tests
from stoker.store.history.queries import PublicScope
from stoker.store.results.bisections import BisectionRecord
from stoker.store.results.causes import add_evidence, is_parent
from stoker.store.results.experiments import bisection_of
from stoker.store.results.last_pass import since_last_pass
from stoker.store.results.public_bisections import as_seen_by
from stoker.store.store import Store
from stoker.verdicts.failures.blame import blame
from stoker.verdicts.failures.findings import BlameReport, CommitFinding, UndecidedFinding

OpenFinding = TypeVar("OpenFinding", CommitFinding, UndecidedFinding)


def _with_environment(store: Store, project: str, finding: CommitFinding) -> CommitFinding:
    """Add what else changed when a commit's tests broke, and drop the bisection if only that commit can be at fault."""
    job = store.observations.find(project, finding.source)
    if job is None or not finding.last_good or finding.fixed_by:
        return finding
    since = since_last_pass(store, job)
    if since and since.changes:
        return replace(finding, sentence=f"{finding.sentence} {since.sentence}")
    if job.job_id and is_parent(store, job.run, finding.last_good, finding.commit):
        return replace(finding, bisect=None)
    return finding


def _bisected(store: Store, history: ResultHistory, finding: OpenFinding) -> Iterator[tuple[BisectionRecord, int]]:
    """Yield the bisections of the finding's failures, each with the number of its tests or jobs that it was about."""
    for job in history.observations:
        if job.commit != finding.commit or not job.job_id or job.conclusion != "failure":
            continue
        failed = {history.names[test] for test in failed_tests(history, job)} or {job.job}
        names = [name for name in finding.tests if name in failed]
        if names and (bisection := bisection_of(store, job)):
            yield bisection, len(find_tests(names, bisection.test) if bisection.test else names)


def _with_bisection(
    store: Store, history: ResultHistory, finding: OpenFinding, public: PublicScope | None
) -> OpenFinding:
    """Put first what a bisection of these failures found."""
    for found, covered in _bisected(store, history, finding):
        if not covered or not (bisection := as_seen_by(public, found)) or not (result := bisection.result):
            continue
        # A commit or an environment that broke one test explains the rest, but one flaky test does not.
        if result.verdict != "flaky" or covered == len(finding.tests):
            sentence = f"{result.sentence} Before bisection {bisection.id}, the history said: {finding.sentence}"
            finding = replace(finding, sentence=sentence, bisection=bisection.id, verdict=result.verdict)
            return replace(finding, bisect=None) if isinstance(finding, CommitFinding) else replace(finding, sweep="")
    return finding


def analyse_failures(
    store: Store, project: str, history: ResultHistory, public: PublicScope | None = None
) -> BlameReport:
    """Return the findings. An anonymous viewer's draw on no logs or recorded environments."""
    if not public:
        add_evidence(store, project, history)
    report = blame(history)
    commits = [one if public else _with_environment(store, project, one) for one in report.suspected_commits]
    return replace(
        report,
        suspected_commits=[one if one.fixed_by else _with_bisection(store, history, one, public) for one in commits],
        undecided=[_with_bisection(store, history, one, public) for one in report.undecided],
    )
