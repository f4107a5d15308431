"""The likely causes of a run's failed jobs."""

import time

from stoker.errors import MachineError
from stoker.server.web import questions
from stoker.server.web.site import Visit
from stoker.store.history.records import JobRecord, RunRecord
from stoker.verdicts.findings import Cause

_RENEWED = 600
"""Later jobs add evidence."""


def causes_of(visit: Visit, run: RunRecord, tries: list[JobRecord]) -> dict[int, Cause]:
    """By job. One that the machine let down already says so.

    A stranger gets none: they are drawn from all of the project's jobs, with those of `stoker run`.
    """
    failed = [job.id for job in tries if job.started_at and job.failed and not job.machine_fault]
    if not failed or visit.viewer.public:
        return {}
    try:
        return visit.ask(dict[int, Cause], questions.Causes(run.project, failed), time.time() // _RENEWED) or {}
    except MachineError as error:
        return dict.fromkeys(failed, Cause("unknown", f"It could not be worked out: {error}"))
