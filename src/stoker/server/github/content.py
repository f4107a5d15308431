"""What a report says."""

import logging
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from stoker.protocol.events import Annotation
from stoker.results.tally import Tally
from stoker.server.github.markdown import block, clip, code, joined, words
from stoker.store.history.records import JobRecord, RunRecord, StepRecord
from stoker.store.results.causes import likely_causes
from stoker.store.results.observations import own_source
from stoker.store.service.outbox import Entry
from stoker.store.store import Store
from stoker.wording import duration, one_line, plural

MAX_TEXT = 65_535
MAX_ANNOTATIONS = 500
_SHOWN_FAILURES = 25
_LAST_LINES = 30
_WORDS = {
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


class Content(Struct, frozen=True, kw_only=True):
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

    @property
    def is_over(self) -> bool:
        return self.state not in ("queued", "in_progress")


def _summary(entry: Entry, run: RunRecord, url: str, parts: list[str]) -> str:
    link = f"[Run {run.id}{f', attempt {entry.attempt}' * (entry.attempt > 1)} in Stoker](<{url}>)"
    return joined([link, f"> {words(entry.note)}" * bool(entry.note), *parts], MAX_TEXT)


def _of_run(entry: Entry, run: RunRecord, pages: str) -> Content:
    url, title, parts = f"{pages}/runs/{run.id}", _WORDS[entry.state], []
    if entry.kind == "approval":
        parts = [f"This code comes from a fork. **Approve** runs {code(run.file)} on commit {entry.sha}, and no other."]
    elif run.attempt == entry.attempt and run.reason:
        title, parts = f"{title}: {one_line(run.reason)}", [block(run.reason, 20_000)]
    return Content(state=entry.state, title=title, url=url, summary=_summary(entry, run, url, parts))


def _counts(tally: Tally) -> str:
    failed = sum(not tally.passes[test] for test in tally.failures)
    numbers = {
        "failed": failed,
        "both failed and passed": len(tally.failures) - failed,
        "passed": len(tally.seconds) - len(tally.failures),
        "skipped": len(tally.skipped),
    }
    return ", ".join(f"{number:,} {word}" for word, number in numbers.items() if number)


def _failed_tests(tally: Tally, names: list[str]) -> Iterator[str]:
    failed = sorted(tally.failures, key=lambda test: (tally.passes[test] > 0, names[test]))
    for test in failed[:_SHOWN_FAILURES]:
        message = one_line(tally.messages.get(test, ""))
        yield f"- {code(names[test])}" + f": {code(message)}" * bool(message)
    if len(failed) > _SHOWN_FAILURES:
        yield f"- and {len(failed) - _SHOWN_FAILURES:,} more"


def _last_lines(store: Store, job: JobRecord, steps: list[StepRecord]) -> str:
    step = next((one for one in steps if one.conclusion == ("cancelled" if job.timed_out else "failure")), None)
    lines = store.logs.tail(job, step.number if step else 0, _LAST_LINES).decode(errors="replace").split("\n")
    shown = "\n".join(clip(line, 500) for line in lines if not line.startswith(("##[group]", "##[endgroup]")))
    return f"The end of {code(step.name if step else job.name)}:\n\n{block(shown, 16_000)}" if shown.strip() else ""


def _verdict(store: Store, run: RunRecord, job: JobRecord) -> str:
    if job.machine_fault:
        return "The machine's fault, not the code's."
    cause = likely_causes(store, run.project, [job.id]).get(job.id)
    return cause.sentence if cause else ""


def _of_job(store: Store, entry: Entry, run: RunRecord, pages: str) -> Content:
    (job,) = (one for one in store.runs.jobs(run.id, replaced=True) if one.id == entry.job)
    url, state = f"{pages}/jobs/{job.id}", "timed_out" if job.timed_out else job.conclusion or job.status
    if entry.kind == "approval":
        asks = f"**Approve** lets this job use the environment {code(job.environment)} on {code(run.ref)}."
        return Content(state=entry.state, title=_WORDS[entry.state], url=url, summary=_summary(entry, run, url, [asks]))
    gpus = f" with {plural(len(job.gpus), 'GPU')} ({code(job.hardware)})" * bool(job.gpus)
    title, parts = _WORDS[state], [f"On {code(job.machine)}{gpus}." * bool(job.started_at)]
    if job.status != "completed":
        summary = _summary(entry, run, url, parts)
        return Content(state=state, title=title, url=url, summary=summary, started_at=job.started_at)
    steps, annotations = store.runs.steps(job.id), store.runs.annotations(job.id)
    seen = store.observations.find(run.project, own_source(job.id))
    tally = store.results.tally(seen) if seen else Tally()
    if job.started_at and job.finished_at:
        title += f" after {duration(job.finished_at - job.started_at)}"
    title += " (the machine's fault)" * job.machine_fault + " (continue-on-error)" * job.forgiven
    tests = _counts(tally)
    if (
        detail := f"tests: {tests}"
        if tally.failures or (tests and not job.reason)
        else one_line(job.reason) * (not job.timed_out)
    ):
        title += f"; {detail}"
    parts.append(words(job.reason))
    if job.failed and (verdict := _verdict(store, run, job)):
        parts.append(f"**Verdict:** {words(verdict)}")
    parts.append(f"**Tests:** {tests}" * bool(tests))
    if tally.failures:
        parts.append("\n".join(_failed_tests(tally, store.results.names(run.project))))
    if job.failed:
        parts.append(_last_lines(store, job, steps))
    if (extra := len(annotations) - MAX_ANNOTATIONS) > 0:
        parts.append(f"The job's page has {plural(extra, 'more annotation')}.")
    return Content(
        state=state,
        title=title,
        url=url,
        summary=_summary(entry, run, url, parts),
        text=clip("\n\n".join(step.summary for step in steps if step.summary), MAX_TEXT),
        annotations=sorted(annotations, key=lambda one: one.level != "error")[:MAX_ANNOTATIONS],
        started_at=job.started_at,
        finished_at=job.finished_at,
        machine_fault=job.machine_fault,
    )


def bare(entry: Entry, state: str, pages: str, why: str) -> Content:
    url = f"{pages}/jobs/{entry.job}" if entry.job else f"{pages}/runs/{entry.run}"
    return Content(state=state, title=_WORDS[state], url=url, summary=words(f"The details are in Stoker alone. {why}"))


def content_of(home: Path, entry: Entry, pages: str) -> Content:
    """For a thread, since a verdict takes time; and so with a store of its own."""
    with Store(home) as store:
        run = store.runs.get(entry.run)
        try:
            return _of_job(store, entry, run, pages) if entry.job else _of_run(entry, run, pages)
        except Exception:  # one report must not stop the service, now and after every restart
            log.exception("%s: cannot describe '%s' of run %d", entry.repository, entry.name, entry.run)
            return bare(entry, entry.state, pages, "They could not be read.")
