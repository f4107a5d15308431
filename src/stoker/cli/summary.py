"""A run in words: how it opens, how each job ended, and the closing summary."""

import shlex
import time
from collections import Counter
from collections.abc import Iterator

from stoker.cli import gpu_report, output
from stoker.cli.output import faint, one_line, readable, styled
from stoker.protocol.events import Annotation
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.store import Store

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


def state(record: RunRecord | JobRecord) -> str:
    return record.conclusion or record.status


def word(record: RunRecord | JobRecord) -> str:
    return _WORDS[state(record)]


def elapsed(start: float | None, end: float | None) -> str:
    return output.duration((end or time.time()) - start) if start else ""


def opening(run: RunRecord) -> str:
    attempt = f", attempt {run.attempt}" * (run.attempt > 1)
    return one_line(f"Run {run.id}{attempt}: {run.title or run.workflow} ({run.event} on {run.branch}, {run.sha[:8]})")


def _remark(job: JobRecord) -> str:
    notes = [f"waits for {job.reason}" if job.status == "queued" and job.reason else job.reason]
    notes += ["(the machine's fault)" * job.machine_fault, "(continue-on-error)" * job.forgiven]
    return " ".join(filter(None, notes))


def ending(job: JobRecord) -> str:
    took = f" after {elapsed(job.started_at, job.finished_at)}" * bool(job.started_at)
    again = "; trying once more" * (not job.current)
    return f"{word(job).title()}{took}" + f": {_remark(job)}" * bool(_remark(job)) + again


def job_row(job: JobRecord, gpus: str = "") -> list[str]:
    name = f"{output.mark(state(job))} {one_line(job.name)}"
    remarks = [one_line(_remark(job)), faint(f"[{gpus}]") * bool(gpus)]
    return [name, faint(elapsed(job.started_at, job.finished_at)), " ".join(filter(None, remarks))]


def headline(run: RunRecord, jobs: list[JobRecord]) -> str:
    counts = ", ".join(f"{count} {name}" for name, count in Counter(map(word, jobs)).items())
    title = styled(f"Run {run.id} {word(run)}", output.MARKS[state(run)][1], bold=True)
    details = filter(None, [counts, elapsed(run.created_at, run.finished_at), run.reason])
    return f"{title}: {one_line(run.title or run.workflow)} {faint('(' + '; '.join(details) + ')')}"


def repeat_command(run: RunRecord, job: JobRecord) -> str:
    matrix = (word for value in job.selector for word in ("--matrix", value))
    return output.plain(shlex.join(["stoker", "run", *run.command, "--job", job.path, *matrix]))


def _failure(store: Store, run: RunRecord, job: JobRecord, cause: str) -> Iterator[str]:
    steps = store.runs.steps(job.id)
    step = next((one for one in steps if one.conclusion == ("cancelled" if job.timed_out else "failure")), None)
    yield f"\n{output.mark('failure')} {styled(one_line(job.name + (f' > {step.name}' if step else '')), bold=True)}"
    lines = readable(store.logs.tail(job, step.number if step else 0, LAST_LINES)).decode(errors="replace")
    for line in output.plain(lines or job.reason).splitlines():
        yield f"    {line[:500]}"
    if cause := f"the machine: {job.reason}" if job.machine_fault else cause:
        yield f"  {faint('Likely cause:')} {one_line(cause)}"
    yield f"  {faint('Whole log:')} stoker logs {run.id} --job {shlex.quote(one_line(job.name))}"
    yield f"  {faint('Repeat it:')} {repeat_command(run, job)}"


def annotation(one: Annotation) -> str:
    place = one.file + f":{one.line}" * bool(one.line) if one.file else ""
    color = {"error": "red", "warning": "yellow", "notice": "cyan"}[one.level]
    return f"{styled(one.level + ':', color)} {one_line(': '.join(filter(None, [place, one.title, one.message])))}"


def _annotations(store: Store, jobs: list[JobRecord]) -> Iterator[str]:
    """Each once, however many legs gave it. A failed job's errors are in its last lines."""
    found: dict[str, None] = {}
    for job in jobs:
        for one in store.runs.annotations(job.id):
            if one.level != "error" or job.conclusion == "success" or one.file or one.step == 0:
                found[f"  {annotation(one)}"[:400]] = None
    yield from list(found)[:MAX_ANNOTATIONS]
    if len(found) > MAX_ANNOTATIONS:
        yield faint(f"  and {len(found) - MAX_ANNOTATIONS} more, which 'stoker show' lists")


def with_retried(store: Store, run: RunRecord, jobs: list[JobRecord]) -> list[JobRecord]:
    """Before each job, the try of this attempt that the machine spoiled."""
    retried = {job.key: job for job in store.runs.retried(run)}
    return [one for job in jobs for one in (retried.get(job.key), job) if one]


def _job_lines(store: Store, jobs: list[JobRecord]) -> Iterator[str]:
    """With few GPU jobs, what each step made of its GPUs."""
    few = sum(bool(job.gpus) for job in jobs) <= MAX_DETAILED
    health = {job.id: store.health.of_job(job.id) for job in jobs if job.gpus}
    rows = [job_row(job, gpu_report.overview(job, health[job.id]) if job.gpus else "") for job in jobs]
    for job, line in zip(jobs, output.table(rows, "  ").splitlines(), strict=True):
        yield line
        if job.gpus and few:
            yield output.table(list(gpu_report.step_rows(health[job.id], store.runs.steps(job.id))), "      ")


def closing(store: Store, run: RunRecord, jobs: list[JobRecord], causes: dict[int, str]) -> str:
    many = sum(job.conclusion == "success" for job in jobs) > MAX_PASSED_ROWS
    tries = with_retried(store, run, jobs)
    listed = [job for job in tries if not many or job.conclusion != "success"]
    lines = [headline(run, jobs), *_job_lines(store, listed), *_annotations(store, tries)]
    if artifacts := store.artifacts.of_run(run.id):
        names = ", ".join(one_line(one.name) for one in artifacts[:8]) + ", ..." * (len(artifacts) > 8)
        lines.append(f"  {faint('Artifacts:')} {names} {faint(f'(stoker artifacts {run.id} --to FOLDER)')}")
    failed = [job for job in jobs if job.started_at and job.failed]
    for job in sorted(failed, key=lambda job: job.forgiven)[:MAX_DETAILED]:
        lines += _failure(store, run, job, causes.get(job.id, ""))
    if len(failed) > MAX_DETAILED:
        rest = sorted(failed, key=lambda job: job.forgiven)[MAX_DETAILED:]
        lines += (
            f"{output.mark('failure')} {one_line(job.name)}: {one_line(causes[job.id])}"
            for job in rest
            if job.id in causes
        )
        lines.append(f"\n{len(failed) - MAX_DETAILED} more failed: stoker logs {run.id} --failed")
    return "\n".join(filter(None, lines))
