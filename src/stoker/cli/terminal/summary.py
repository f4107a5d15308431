"""Formats a run for the terminal: its opening line, how each job ended, its GPUs, and the closing summary."""

import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from stoker.cli.terminal import gpu_summary, output
from stoker.cli.terminal.output import dim, format_log_lines, styled
from stoker.engine.left_out import was_left_out
from stoker.protocol.events import Annotation
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.store import Store
from stoker.verdicts.explanations import join_names
from stoker.wording import format_duration, one_line, plural, strip_escapes

if TYPE_CHECKING:
    from stoker.verdicts.failures.findings import FailureCause

LAST_LINES = 20
MAX_DETAILED = 5
MAX_PASSED_ROWS = 20
MAX_ANNOTATIONS = 10

_WORDS = {
    "success": "passed",
    "failure": "failed",
    "cancelled": "cancelled",
    "skipped": "skipped",
    "in_progress": "running",
    "queued": "queued",
}


def status_word(record: RunRecord | JobRecord) -> str:
    return _WORDS[record.state]


def elapsed(start: float | None, end: float | None) -> str:
    return format_duration((end or time.time()) - start) if start else ""


def opening_line(run: RunRecord) -> str:
    attempt = f", attempt {run.attempt}" if run.attempt > 1 else ""
    return one_line(f"Run {run.id}{attempt}: {run.title or run.workflow} ({run.event} on {run.branch}, {run.sha[:8]})")


def _remark(job: JobRecord) -> str:
    notes = [f"waits for {job.reason}" if job.status == "queued" and job.reason else job.reason]
    if job.machine_fault:
        notes.append("(the machine's fault)")
    if job.forgiven:
        notes.append("(continue-on-error)")
    return " ".join(filter(None, notes))


def ending_line(job: JobRecord) -> str:
    text = status_word(job).title()
    if job.started_at:
        text += f" after {elapsed(job.started_at, job.finished_at)}"
    if remark := _remark(job):
        text += f": {remark}"
    if not job.current:
        text += "; trying once more"
    return text


def job_row(job: JobRecord, gpus: str = "") -> list[str]:
    name = f"{output.mark(job.state)} {one_line(job.name)}"
    remarks = [one_line(_remark(job)), dim(f"[{gpus}]") if gpus else ""]
    return [name, dim(elapsed(job.started_at, job.finished_at)), " ".join(filter(None, remarks))]


def headline(run: RunRecord, jobs: list[JobRecord]) -> str:
    words = Counter("left out" if was_left_out(job) else status_word(job) for job in jobs)
    counts = ", ".join(f"{count} {word}" for word, count in words.items())
    title = styled(f"Run {run.id} {status_word(run)}", output.MARKS[run.state][1], bold=True)
    details = filter(None, [counts, elapsed(run.created_at, run.finished_at), run.reason])
    return f"{title}: {one_line(run.title or run.workflow)} {dim('(' + '; '.join(details) + ')')}"


def _group_like_failures(jobs: list[JobRecord], causes: "Mapping[int, FailureCause]") -> list[list[JobRecord]]:
    """Group the jobs that failed in the same way, and for the same likely cause."""
    groups: dict[object, list[JobRecord]] = {}
    for job in jobs:
        key: object = job.id
        if (cause := causes.get(job.id)) and cause.log and cause.log.signature:
            key = (cause.log.signature, cause.kind, cause.machine, cause.boards, job.forgiven)
        groups.setdefault(key, []).append(job)
    return list(groups.values())


def _names(jobs: list[JobRecord]) -> str:
    return one_line(join_names([job.name for job in jobs], MAX_DETAILED))


def _failure_lines(store: Store, run: RunRecord, alike: list[JobRecord], cause: "FailureCause | None") -> Iterator[str]:
    """Yield the last log lines of the first of these jobs, its likely cause, and the commands to investigate it."""
    job = alike[0]
    step = store.runs.failed_step(job)
    yield f"\n{output.mark('failure')} {styled(one_line(job.name + (f' > {step.name}' if step else '')), bold=True)}"
    lines = format_log_lines(store.logs.tail(job, step.number if step else 0, LAST_LINES)).decode(errors="replace")
    for line in strip_escapes(lines or job.reason).splitlines():
        yield f"    {line[:500]}"
    if alike[1:]:
        yield f"  {dim(plural(len(alike), 'job') + ' failed in the same way:')} {_names(alike)}"
    if job.machine_fault:
        yield f"  {dim('Likely cause:')} the machine: {one_line(job.reason)}"
    elif cause:
        yield f"  {dim('Likely cause:')} {one_line(cause.sentence)}"
    yield f"  {dim('Whole log:')} stoker logs {run.id} --job {shlex.quote(one_line(job.name))}"
    yield f"  {dim('Repeat it:')} {strip_escapes(run.repeat_command(job))}"


def format_annotation(annotation: Annotation) -> str:
    place = f"{annotation.file}:{annotation.line}" if annotation.file and annotation.line else annotation.file
    color = {"error": "red", "warning": "yellow", "notice": "cyan"}[annotation.level]
    text = ": ".join(filter(None, [place, annotation.title, annotation.message]))
    return f"{styled(annotation.level + ':', color)} {one_line(text)}"


def _annotation_lines(store: Store, jobs: list[JobRecord]) -> Iterator[str]:
    """Yield each distinct annotation once, however many legs made it.

    A failed job's plain errors are left out, since they are shown in its last log lines. So is all of a void try.
    """
    found: dict[str, None] = {}
    for job in jobs:
        for annotation in () if job.is_void else store.runs.annotations(job.id):
            if annotation.level != "error" or job.conclusion == "success" or annotation.file or annotation.step == 0:
                found[f"  {format_annotation(annotation)}"[:400]] = None
    yield from list(found)[:MAX_ANNOTATIONS]
    if len(found) > MAX_ANNOTATIONS:
        yield dim(f"  and {len(found) - MAX_ANNOTATIONS} more, which 'stoker show' lists")


def with_retried(store: Store, run: RunRecord, jobs: list[JobRecord]) -> list[JobRecord]:
    """Return the jobs, each preceded by its tries in this attempt that were repeated automatically."""
    retried = defaultdict(list)
    for job in store.runs.retried_jobs(run):
        retried[job.key].append(job)
    return [record for job in jobs for record in (*retried[job.key], job)]


def _job_lines(store: Store, jobs: list[JobRecord]) -> Iterator[str]:
    """Yield a row for each job and, if few jobs used GPUs, the GPU usage of each step."""
    few = sum(bool(job.gpus) for job in jobs) <= MAX_DETAILED
    health = {job.id: store.gpu_health.summarize_job(job.id) for job in jobs if job.gpus}
    rows = [job_row(job, gpu_summary.overview(job, health[job.id]) if job.gpus else "") for job in jobs]
    for job, line in zip(jobs, output.table(rows, "  ").splitlines(), strict=True):
        yield line
        if job.gpus and few:
            yield output.table(list(gpu_summary.step_rows(health[job.id], store.runs.steps(job.id))), "      ")


def closing_summary(store: Store, run: RunRecord, jobs: list[JobRecord], causes: "Mapping[int, FailureCause]") -> str:
    """Return the summary that is printed when a run ends. `causes` holds the likely cause of failed jobs, by id."""
    hide_passed = sum(job.conclusion == "success" for job in jobs) > MAX_PASSED_ROWS
    tries = with_retried(store, run, jobs)
    listed = [job for job in tries if not hide_passed or job.conclusion != "success"]
    lines = [headline(run, jobs), *_job_lines(store, listed), *_annotation_lines(store, tries)]
    if artifacts := store.artifacts.list_current(run.id):
        names = ", ".join(one_line(artifact.name) for artifact in artifacts[:8])
        if len(artifacts) > 8:
            names += ", ..."
        lines.append(f"  {dim('Artifacts:')} {names} {dim(f'(stoker artifacts {run.id} --to FOLDER)')}")
    failed = sorted((job for job in jobs if job.started_at and job.failed), key=lambda job: job.forgiven)
    groups = _group_like_failures(failed, causes)
    for alike in groups[:MAX_DETAILED]:
        lines += _failure_lines(store, run, alike, causes.get(alike[0].id))
    if others := groups[MAX_DETAILED:]:
        lines += (
            f"{output.mark('failure')} {_names(alike)}: {one_line(causes[alike[0].id].sentence)}"
            for alike in others
            if alike[0].id in causes
        )
        lines.append(f"\n{sum(map(len, others))} more failed: stoker logs {run.id} --failed")
    return "\n".join(filter(None, lines))
