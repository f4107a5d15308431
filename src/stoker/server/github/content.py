"""Writes the title, summary and annotations of a report to GitHub."""

import logging
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from stoker.engine.left_out import was_left_out
from stoker.protocol.events import Annotation
from stoker.results.tally import JobTally
from stoker.server.github.markdown import block, clip, code, escape, join_within
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.causes import likely_causes
from stoker.store.results.observations import source_for_job
from stoker.store.service.outbox import OutboxEntry
from stoker.store.store import Store
from stoker.wording import format_duration, one_line, plural

MAX_TEXT = 65_535
MAX_ANNOTATIONS = 500
MACHINE_VERDICT = "The machine's fault, not the code's."
_SHOWN_FAILURES = 25
_LAST_LINES = 30
_MAX_VERDICT = 4000
STATE_LABELS = {
    "queued": "Queued",
    "in_progress": "Running",
    "success": "Passed",
    "failure": "Failed",
    "cancelled": "Cancelled",
    "skipped": "Skipped",
    "timed_out": "Timed out",
    "action_required": "Waits for a maintainer's approval",
}

log = logging.getLogger(__name__)


class ReportContent(Struct, frozen=True, kw_only=True):
    """What a check run or a commit status says."""

    state: str
    """A check run's status or, at the end, its conclusion."""
    title: str
    url: str
    summary: str
    text: str = ""
    annotations: list[Annotation] = []
    started_at: float | None = None
    finished_at: float | None = None
    machine_fault: bool = False
    left_out: bool = False

    @property
    def is_over(self) -> bool:
        return self.state not in ("queued", "in_progress")


def _summary(entry: OutboxEntry, run: RunRecord, url: str, parts: list[str]) -> str:
    name = f"Run {run.id}, attempt {entry.attempt}" if entry.attempt > 1 else f"Run {run.id}"
    note = f"> {escape(entry.note)}" if entry.note else ""
    return join_within([f"[{name} in Stoker](<{url}>)", note, *parts], MAX_TEXT)


def _run_content(entry: OutboxEntry, run: RunRecord, base_url: str) -> ReportContent:
    url, title, parts = f"{base_url}/runs/{run.id}", STATE_LABELS[entry.state], []
    if entry.kind == "approval":
        parts = [f"This code comes from a fork. **Approve** runs {code(run.file)} on commit {entry.sha}, and no other."]
    elif run.attempt == entry.attempt and run.reason:
        title, parts = f"{title}: {one_line(run.reason)}", [block(run.reason, 20_000)]
    return ReportContent(state=entry.state, title=title, url=url, summary=_summary(entry, run, url, parts))


def format_test_counts(tally: JobTally) -> str:
    failed = sum(not tally.passes[test] for test in tally.failures)
    numbers = {
        "failed": failed,
        "both failed and passed": len(tally.failures) - failed,
        "passed": len(tally.seconds) - len(tally.failures),
        "skipped": len(tally.skipped),
    }
    return ", ".join(f"{number:,} {word}" for word, number in numbers.items() if number)


def _failed_tests(tally: JobTally, names: list[str]) -> Iterator[str]:
    failed = sorted(tally.failures, key=lambda test: (tally.passes[test] > 0, names[test]))
    for test in failed[:_SHOWN_FAILURES]:
        message = one_line(tally.messages.get(test, ""))
        yield f"- {code(names[test])}: {code(message)}" if message else f"- {code(names[test])}"
    if len(failed) > _SHOWN_FAILURES:
        yield f"- and {len(failed) - _SHOWN_FAILURES:,} more"


def _log_excerpt(store: Store, job: JobRecord) -> str:
    step = store.runs.failed_step(job)
    lines = store.logs.tail(job, step.number if step else 0, _LAST_LINES).decode(errors="replace").split("\n")
    shown = "\n".join(clip(line, 500) for line in lines if not line.startswith(("##[group]", "##[endgroup]")))
    return f"The end of {code(step.name if step else job.name)}:\n\n{block(shown, 16_000)}" if shown.strip() else ""


def _verdict(store: Store, run: RunRecord, job: JobRecord, url: str) -> str:
    """Return the job's verdict as Markdown, with a link to the line that it quotes."""
    if job.machine_fault:
        return MACHINE_VERDICT
    cause = likely_causes(store, run.project, [job.id]).get(job.id)
    if cause is None:
        return ""
    verdict = escape(cause.sentence, _MAX_VERDICT)
    if cause.log and (number := cause.log.line_number):
        verdict += (
            f"\n\n[Line {number} of the log](<{url}?step={cause.log.step}&line={number}#L{cause.log.step}-{number}>)"
        )
    return verdict


def _job_content(store: Store, entry: OutboxEntry, run: RunRecord, base_url: str) -> ReportContent:
    (job,) = (job for job in store.runs.jobs(run.id, replaced=True) if job.id == entry.job)
    url, state = f"{base_url}/jobs/{job.id}", "timed_out" if job.timed_out else job.state
    if entry.kind == "approval":
        request = f"**Approve** lets this job use the environment {code(job.environment)} on {code(run.ref)}."
        return ReportContent(
            state=entry.state, title=STATE_LABELS[entry.state], url=url, summary=_summary(entry, run, url, [request])
        )
    title = STATE_LABELS[state]
    parts = []
    if job.started_at:
        gpus = f" with {plural(len(job.gpus), 'GPU')} ({code(job.hardware)})" if job.gpus else ""
        parts.append(f"On {code(job.machine)}{gpus}.")
    if job.status != "completed":
        summary = _summary(entry, run, url, parts)
        return ReportContent(state=state, title=title, url=url, summary=summary, started_at=job.started_at)
    if job.is_void:  # its errors must not be marked in the code
        summary = _summary(entry, run, url, [*parts, escape(job.reason), "It runs again alone, with a new check."])
        return ReportContent(
            state=state,
            title="Runs again alone, since it shared its GPUs",
            url=url,
            summary=summary,
            started_at=job.started_at,
            finished_at=job.finished_at,
        )
    steps, annotations = store.runs.steps(job.id), store.runs.annotations(job.id)
    observation = store.observations.find(run.project, source_for_job(job.id))
    tally = store.results.tally(observation) if observation else JobTally()
    if job.started_at and job.finished_at:
        title += f" after {format_duration(job.finished_at - job.started_at)}"
    if job.machine_fault:
        title += " (the machine's fault)"
    if job.forgiven:
        title += " (continue-on-error)"
    tests = format_test_counts(tally)
    if tally.failures or (tests and not job.reason):
        title += f"; tests: {tests}"
    elif one_line(job.reason) and not job.timed_out:
        title += f"; {one_line(job.reason)}"
    parts.append(escape(job.reason))
    if job.failed and (verdict := _verdict(store, run, job, url)):
        parts.append(f"**Verdict:** {verdict}")
    for bisection in store.bisections.about(run, job):
        if (result := bisection.result) and bisection.served and (bisection.benchmark or result.verdict == "unsure"):
            link = f"[Bisection {bisection.id}]({base_url}/bisections/{bisection.id})"
            parts.append(f"**{link}:** {escape(result.sentence, _MAX_VERDICT)}")
    if tests:
        parts.append(f"**Tests:** {tests}")
    if tally.failures:
        parts.append("\n".join(_failed_tests(tally, store.results.names(run.project))))
    if job.failed:
        parts.append(_log_excerpt(store, job))
    if (extra := len(annotations) - MAX_ANNOTATIONS) > 0:
        parts.append(f"The job's page has {plural(extra, 'more annotation')}.")
    return ReportContent(
        state=state,
        title=title,
        url=url,
        summary=_summary(entry, run, url, parts),
        text=clip("\n\n".join(step.summary for step in steps if step.summary), MAX_TEXT),
        annotations=sorted(annotations, key=lambda annotation: annotation.level != "error")[:MAX_ANNOTATIONS],
        started_at=job.started_at,
        finished_at=job.finished_at,
        machine_fault=job.machine_fault,
        left_out=was_left_out(job),
    )


def minimal_content(entry: OutboxEntry, state: str, base_url: str, reason: str) -> ReportContent:
    """Return a report with only the state and a link, for when the full one cannot be built or sent."""
    url = f"{base_url}/jobs/{entry.job}" if entry.job else f"{base_url}/runs/{entry.run}"
    return ReportContent(
        state=state, title=STATE_LABELS[state], url=url, summary=escape(f"See Stoker for the details. {reason}")
    )


def build_content(home: Path, entry: OutboxEntry, base_url: str) -> ReportContent:
    """Build an entry's report.

    A verdict takes time, so this runs in a thread and opens its own connection to the store.
    """
    with Store(home) as store:
        run = store.runs.get(entry.run)
        try:
            return _job_content(store, entry, run, base_url) if entry.job else _run_content(entry, run, base_url)
        except Exception:  # one bad report must not stop the service, now or after a restart
            log.exception("%s: cannot describe '%s' of run %d", entry.repository, entry.name, entry.run)
            return minimal_content(entry, entry.state, base_url, "They could not be read.")
