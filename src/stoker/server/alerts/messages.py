"""What each kind of alert says, and where it links to. No I/O."""

from collections.abc import Iterator, Sequence
from urllib.parse import quote, urlencode

from stoker.bisection.questions import Question
from stoker.fleet.documents import Machine
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.service.alerts import Alert
from stoker.wording import format_duration, one_line, plural

_MAX_MESSAGE = 1000
_MAX_NAMES = 3


def _alert(event: str, subject: str, message: str, path: str, **details: object) -> Alert:
    return Alert(event=event, subject=subject, message=one_line(message)[:_MAX_MESSAGE], path=path, details=details)


def _some_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more


def machine_key(pool: str, name: str) -> str:
    """Return the start of the subject of each alert about a machine."""
    return f"{pool}\n{name}\n"


def _machine_alert(event: str, machine: Machine, subject: str, message: str, **details: object) -> Alert:
    subject, path = machine_key(machine.pool, machine.name) + subject, f"/fleet#machine-{quote(machine.name)}"
    return _alert(event, subject, message, path, machine=machine.name, pool=machine.pool, **details)


def unreachable(machine: Machine) -> Alert:
    return _machine_alert("unreachable", machine, "", f"{machine.name} is unreachable: {machine.reason}")


def unreachable_pool(pool: str, reason: str) -> Alert:
    message = f"The pool '{pool}' is unreachable: {reason}"
    return _alert("unreachable", machine_key(pool, ""), message, "/fleet", machine=None, pool=pool)


def quarantines(machine: Machine) -> Iterator[Alert]:
    """Yield an alert for each quarantine. One covers all partitions of a GPU, or all GPUs of a cluster's node."""
    records = {gpu.quarantine.quarantined_at: gpu.quarantine for gpu in machine.gpus if gpu.quarantine}
    for since, record in records.items():
        gpus = [gpu.id for gpu in machine.gpus if gpu.quarantine and gpu.quarantine.quarantined_at == since]
        source = f"found in '{record.job}'" if record.job else f"by {record.user}"
        message = f"Quarantined on {machine.name}: {_some_names(gpus)}, {source}: {record.reason}"
        yield _machine_alert("quarantine", machine, since, message, gpus=gpus)


def long_queue(oldest: JobRecord, run: RunRecord, seconds: float, count: int) -> Alert:
    message = (
        f"'{oldest.name}' of {run.project} has waited {format_duration(seconds)} for {oldest.reason or 'its turn'}"
    )
    message += f". The queue has {plural(count, 'job')}"
    return _alert("queue", "", message, "/fleet#queue", repository=run.project, run=run.id, waiting=count)


def default_branch_failure(run: RunRecord, failed: Sequence[JobRecord]) -> Alert:
    causes = _some_names([job.name + (" (the machine's fault)" if job.machine_fault else "") for job in failed])
    message = f"{run.workflow} failed on {run.branch} of {run.project}, at {run.sha[:8]}: {causes or run.reason}"
    details = {"repository": run.project, "run": run.id, "commit": run.sha, "jobs": [job.name for job in failed]}
    return _alert("default-branch-failure", f"{run.id}.{run.attempt}", message, f"/runs/{run.id}", **details)


def regression(run: RunRecord, question: Question) -> Alert:
    message = f"A regression is suspected on {run.branch} of {run.project}. {question.finding}"
    subject, path = f"{run.project}\n{run.file}\n{question.good}", f"/benchmarks?{urlencode({'project': run.project})}"
    details = {"repository": run.project, "run": question.job.run, "benchmark": question.benchmark}
    return _alert("regression", subject, message, path, **details)
