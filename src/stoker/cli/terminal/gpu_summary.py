"""What a job's GPUs went through, in words."""

from collections.abc import Iterator

from stoker.cli.terminal.output import dim
from stoker.gpu.health.records import checks_not_made
from stoker.store.history.gpu_health import JobGpuHealth
from stoker.store.history.records import JobRecord, StepRecord
from stoker.wording import one_line, plural


def overview(job: JobRecord, health: JobGpuHealth) -> str:
    """Summarize a job's GPU checks and usage. A GPU that could not be checked counts as neither a pass nor a fault."""
    results = [checkup.result for checkup in health.checkups if checkup.gpu in job.gpus]
    unchecked = results.count("unchecked")
    if not unchecked:
        checked = "checked"
    elif unchecked == len(results):
        checked = "not fully checked"
    else:
        checked = f"{unchecked} not fully checked"
    gpus = f"{plural(len(job.gpus), 'shared GPU' if job.shared_gpus else 'GPU')}, {checked}" if results else ""
    return "; ".join(filter(None, [gpus, health.total.describe()]))


def step_rows(health: JobGpuHealth, steps: list[StepRecord]) -> Iterator[list[str]]:
    """Yield a table row with each step's GPU usage. A step that was too short to be sampled gets no row."""
    for step in steps:
        if (usage := health.by_step.get(step.number)) and usage.describe():
            yield [dim(one_line(step.name)[:60]), dim(usage.describe())]


def details(job: JobRecord, health: JobGpuHealth) -> Iterator[str]:
    """Yield a line that identifies each of the job's GPUs, and one for each check that could not be made."""
    for gpu in job.identity.gpus if job.identity else ():
        yield dim(one_line(f"{gpu.id}: {gpu.describe()}"))
    for message in checks_not_made(health.checkups):
        yield dim(f"Could not check: {one_line(message)}")
