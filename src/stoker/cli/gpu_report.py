"""What a job's GPUs went through, in words."""

from collections.abc import Iterator

from stoker.cli.output import faint, one_line
from stoker.store.history.gpu_health import JobHealth
from stoker.store.history.records import JobRecord, StepRecord
from stoker.wording import plural


def overview(job: JobRecord, health: JobHealth) -> str:
    """A GPU that could not be checked is shown as neither a pass nor a fault."""
    results = [one.result for one in health.checkups if one.gpu in job.gpus]
    unchecked = results.count("unchecked")
    state = (
        "checked"
        if not unchecked
        else "not fully checked"
        if unchecked == len(results)
        else f"{unchecked} not fully checked"
    )
    gpus = f"{plural(len(job.gpus), 'GPU')}, {state}" if results else ""
    return "; ".join(filter(None, [gpus, health.total.describe()]))


def step_rows(health: JobHealth, steps: list[StepRecord]) -> Iterator[list[str]]:
    """A step too short to have been sampled has none."""
    for step in steps:
        if (usage := health.by_step.get(step.number)) and usage.describe():
            yield [faint(one_line(step.name)[:60]), faint(usage.describe())]


def details(job: JobRecord, health: JobHealth) -> Iterator[str]:
    for gpu in job.identity.gpus if job.identity else ():
        versions = [f"VBIOS {gpu.vbios}" * bool(gpu.vbios), f"driver {gpu.driver}" * bool(gpu.driver)]
        board = f"board {gpu.board}" * (gpu.board != gpu.id)
        yield faint(one_line(", ".join(filter(None, [f"{gpu.id}: {gpu.model}", gpu.arch, board, *versions]))))
    unknown = (one.message for checkup in health.checkups for one in checkup.findings if one.level == "unknown")
    yield from (faint(f"Could not check: {one_line(message)}") for message in dict.fromkeys(unknown))
