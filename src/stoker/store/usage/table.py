"""Puts the rows of a usage report into words, for the terminal and the page alike."""

import os

from stoker.store.rentals import format_dollars
from stoker.store.usage.rows import UsageReport, UsageRow
from stoker.wording import format_duration, plural

COLUMNS = ("Jobs", "GPU hours", "Used", "Idle", "Wait p50", "Wait p95", "Cost", "Lost to flaky", "Lost to machines")
UNKNOWN = "-"
_NAMED_GAINS = 8


def format_hours(hours: float) -> str:
    if 0 < hours < 0.005:
        return "<0.01"
    return f"{hours:,.0f}" if hours >= 100 or not hours else f"{hours:.2f}"


def _lost(jobs: int, gpu_hours: float) -> str:
    return f"{format_hours(gpu_hours)} ({plural(jobs, 'job')})" if jobs else "0"


def cells(row: UsageRow) -> list[str]:
    """Return a text for each of `COLUMNS`."""
    return [
        f"{row.jobs:,}",
        format_hours(row.gpu_hours),
        UNKNOWN if row.used_gpu_hours is None else format_hours(row.used_gpu_hours),
        UNKNOWN if row.idle_share is None else f"{row.idle_share:.0%}",
        *(UNKNOWN if wait is None else format_duration(wait) for wait in (row.wait_p50, row.wait_p95)),
        UNKNOWN if row.cost is None else format_dollars(row.cost),
        _lost(row.flaky_jobs, row.flaky_gpu_hours),
        _lost(row.bad_machine_jobs, row.bad_machine_gpu_hours),
    ]


def places(report: UsageReport) -> list[str]:
    """Return for each row what its name leaves out: a job's workflow, and the project if there are several."""
    has_several = report.by != "project" and len({row.project for row in report.rows}) > 1
    found = []
    for row in report.rows:
        workflow = os.path.basename(row.workflow or "") if report.by == "job" else None
        found.append(" ".join(filter(None, (row.project if has_several else None, workflow))))
    return found


def _describe_saving(saved: float, held: float) -> str:
    return f"{format_hours(saved)} of {format_hours(held)} GPU hours ({saved / held:.0%})"


def packing_advice(report: UsageReport) -> list[str]:
    """Return a sentence on what sharing GPUs would save, and a line for each job that gains most. It may be empty."""
    if not report.packing:
        return []
    saving = _describe_saving(report.total.packable_gpu_hours, report.total.gpu_hours)
    lines = [f"With 'pack = true' on their runners, {plural(len(report.packing), 'job')} could save {saving}:"]
    for gain in report.packing[:_NAMED_GAINS]:
        saving = _describe_saving(gain.packable_gpu_hours, gain.gpu_hours)
        lines.append(f"{gain.name}, in {os.path.basename(gain.workflow)} on {gain.runner}: {saving}")
    if others := report.packing[_NAMED_GAINS:]:
        lines.append(f"and {len(others):,} more, which the JSON lists")
    return lines


def remarks(report: UsageReport) -> list[str]:
    """Return the sentences that go below the table."""
    total = report.total
    if 0 < total.measured_gpu_hours < 0.99 * total.gpu_hours:
        measured = format_hours(total.measured_gpu_hours)
        return [f"Used and idle time cover only the {measured} GPU hours that have samples.", *report.notes]
    return report.notes
