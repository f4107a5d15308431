"""Finds the likely causes of a run's failed jobs, and quarantines the GPUs that are at fault."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from stoker.cli.terminal import output
from stoker.config.files import home
from stoker.config.settings import Settings
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.store import Store

if TYPE_CHECKING:
    from stoker.verdicts.failures.findings import FailureCause


def causes(store: Store, run: RunRecord, jobs: Sequence[JobRecord]) -> "dict[int, FailureCause]":
    """Return the likely cause of each failed job, by job id. A job with a machine fault already has its cause."""
    failed = [job.id for job in jobs if job.started_at and job.failed and not job.machine_fault]
    if not failed:
        return {}
    from stoker.store.results.causes import likely_causes

    return likely_causes(store, run.project, failed)


def quarantine(settings: Settings, machine: str, boards: Sequence[str], why: str) -> None:
    """Quarantine these physical GPUs, or all of the machine's if none is given, if `[verdicts]` enables that."""
    if not settings.verdicts.quarantine:
        return
    import asyncio

    from stoker.pools.auto_quarantine import quarantine_on_machine

    for message in asyncio.run(quarantine_on_machine(settings, home(), machine, boards, why)):
        output.note(message, "warning")
