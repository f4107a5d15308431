"""Analyses a project's stored failures, with all that the store knows besides their results."""

from typing import TypeVar

from msgspec.structs import replace

from stoker.results.model import ResultHistory
from stoker.results.queries import find_tests
from stoker.store.history.queries import PublicScope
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


def _with_bisection(store: Store, project: str, finding: OpenFinding, public: PublicScope | None) -> OpenFinding:
    """Put first what the latest bisection of these failures found."""
    job = store.observations.find(project, finding.source)
    found = bisection_of(store, job) if job else None
    if not found or not (bisection := as_seen_by(public, found)) or not (result := bisection.result):
        return finding
    matches = len(find_tests(finding.tests, bisection.test)) if bisection.test else len(finding.tests)
    # A commit or an environment that broke one test explains the rest, but one flaky test does not.
    if not matches or (result.verdict == "flaky" and matches < len(finding.tests)):
        return finding
    sentence = f"{result.sentence} Before bisection {bisection.id}, the history said: {finding.sentence}"
    finding = replace(finding, sentence=sentence, bisection=bisection.id, verdict=result.verdict)
    return replace(finding, bisect=None) if isinstance(finding, CommitFinding) else replace(finding, sweep="")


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
        suspected_commits=[one if one.fixed_by else _with_bisection(store, project, one, public) for one in commits],
        undecided=[_with_bisection(store, project, one, public) for one in report.undecided],
    )
