"""Writes the comment on a pull request.

Anybody may be able to read it, and GitHub masks no secret in it. So it gives the kind of each verdict and the names of
tests and benchmarks, but no machine, no environment, and no message from a log or a report.
"""

from collections.abc import Iterator

from stoker.config.settings import Settings
from stoker.results.model import JobObservation
from stoker.results.tally import JobTally
from stoker.server.github.content import MACHINE_VERDICT, MAX_TEXT, STATE_LABELS, format_test_counts
from stoker.server.github.markdown import code, escape, join_within
from stoker.store.diff.results import benchmark_changes
from stoker.store.history.github_runs import GitHubRunStore
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.base_branch import job_on_base
from stoker.store.results.causes import likely_causes
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store
from stoker.verdicts.explanations import short_commit
from stoker.verdicts.failures.findings import FailureCause
from stoker.verdicts.failures.verdict import OPENINGS, UNKNOWN_CAUSE
from stoker.wording import format_duration, plural

MARKER = "<!-- stoker: verdicts -->"
_MAX_JOBS = 60
_MAX_LISTED = 10
_MAX_NAME = 150
_CUT_OFF = "The rest does not fit into a comment."


def _newest_runs(store: Store, project: str, pull: int) -> list[RunRecord]:
    """Return each workflow's last run of the newest commit. GitHub's ids give the order, which no re-run changes."""
    runs = store.runs.select("project = ? AND pull_request = ? ORDER BY github_run", project, pull)
    heads = list(map(GitHubRunStore(store).head, runs))
    newest = (run for run, head in zip(runs, heads, strict=True) if head == heads[-1])
    return list({(run.file, run.event): run for run in newest}.values())


def _list(lines: list[str]) -> str:
    more = [f"and {len(lines) - _MAX_LISTED:,} more"] if lines[_MAX_LISTED:] else []
    return "\n".join(f"- {line}" for line in (*lines[:_MAX_LISTED], *more))


class _JobReport:
    """What the comment says of one job."""

    def __init__(self, store: Store, settings: Settings, run: RunRecord, job: JobRecord) -> None:
        self.job = job
        self._store = store
        self._settings = settings
        self._run = run
        self._observed = store.observations.find(run.project, source_for_job(job.id))
        self._name = escape(f"{run.workflow} / {job.name}", _MAX_NAME)

    def row(self) -> str:
        job = self.job
        result = STATE_LABELS["timed_out" if job.timed_out else job.state]
        if job.status == "completed" and job.started_at and job.finished_at:
            result += f" after {format_duration(job.finished_at - job.started_at)}"
        gpus = f"{len(job.gpus)} \N{MULTIPLICATION SIGN} {escape(job.hardware, _MAX_NAME)}" if job.gpus else ""
        tests = format_test_counts(self._store.results.tally(self._observed) if self._observed else JobTally())
        return f"| [{self._name}](<{self._run.job_url(job)}>) | {result} | {tests} | {gpus} |"

    def failure(self, cause: FailureCause | None) -> str:
        if self.job.machine_fault:
            verdict = MACHINE_VERDICT
        elif cause:
            verdict = OPENINGS[cause.kind] or UNKNOWN_CAUSE
        else:
            return ""
        if url := self._settings.server.url:
            verdict += f" [The evidence](<{url.rstrip('/')}/jobs/{self.job.id}>)"
        base = cause.base if cause and not self.job.machine_fault else None
        tests = [
            code(test) + (f", which also fails on {code(base.branch)}" if base and test in base.shared_tests else "")
            for test in (self._store.results.failed_tests(self._observed) if self._observed else ())
        ]
        return f"**{self._name}:** {verdict}\n{_list(tests)}".strip()

    def benchmarks(self) -> str:
        observed = self._observed
        if not observed or self.job.machine_fault:
            return ""
        known = GitHubRunStore(self._store).known(self._run.id)
        base = job_on_base(self._store, observed, known.base_branch, known.base_sha, folder="")
        if not (base and (changes := list(self._changes(base, observed)))):
            return ""
        return f"**{self._name}**, against {code(base.branch)} at {code(short_commit(base.commit))}:\n{_list(changes)}"

    def _changes(self, base: JobObservation, observed: JobObservation) -> Iterator[str]:
        from stoker.verdicts.benchmarks.changes import format_change, format_value

        compared = benchmark_changes(self._store, base, observed, self._settings.verdicts.min_change / 100)
        for verdict in ("regression", "improvement", "unsure"):
            for one in compared:
                if one.verdict == verdict and one.before is not None and one.after is not None and one.change:
                    before, after = (escape(format_value(value, one.unit), 50) for value in (one.before, one.after))
                    yield f"{code(one.benchmark)}: {verdict}, from {before} to {after} ({format_change(one.change)})"


def comment_text(store: Store, settings: Settings, project: str, pull: int) -> str:
    """Return the comment on the newest commit's jobs, or an empty string if no scale set wants one for any of them."""
    labels = {label for label, scale_set in settings.scale_sets.items() if scale_set.comment}
    runs = _newest_runs(store, project, pull)
    jobs = [(run, job) for run in runs for job in store.runs.jobs(run.id) if job.labels[0] in labels]
    if not jobs:
        return ""
    jobs.sort(key=lambda pair: (not pair[1].failed, pair[0].workflow, pair[1].name))
    reports = [_JobReport(store, settings, run, job) for run, job in jobs[:_MAX_JOBS]]
    causes = likely_causes(store, project, [one.job.id for one in reports if one.job.failed])
    parts = [
        f"{MARKER}\n### GPU jobs",
        f"These ran for the commit {code(short_commit(GitHubRunStore(store).head(runs[0])))}.",
        "\n".join(["| Job | Result | Tests | GPUs |", "|---|---|---|---|", *(one.row() for one in reports)]),
        f"And {plural(len(jobs) - _MAX_JOBS, 'more job')}." if jobs[_MAX_JOBS:] else "",
    ]
    failures = [one.failure(causes.get(one.job.id)) for one in reports if one.job.failed]
    for title, paragraphs in (("Failures", failures), ("Benchmarks", [one.benchmarks() for one in reports])):
        if any(paragraphs):
            parts += [f"#### {title}", *paragraphs]
    text = join_within(parts, MAX_TEXT - len(_CUT_OFF))
    return text if text == "\n\n".join(filter(None, parts)) else f"{text}\n\n{_CUT_OFF}"
