"""Chooses the runs that styfle/cancel-workflow-action cancels."""

import os

from stoker.protocol.job_api import CancelRuns
from stoker.store.history.records import RunRecord


def superseded(own: RunRecord, unfinished: list[RunRecord], request: CancelRuns) -> list[RunRecord]:
    names = request.workflows or (os.path.basename(own.file),)
    by_file: dict[str, list[RunRecord]] = {}
    for run in filter(own.may_cancel, unfinished):
        if (run.project, run.branch) == (own.project, own.branch) and {"all", os.path.basename(run.file)} & {*names}:
            by_file.setdefault(run.file, []).append(run)
    chosen: list[RunRecord] = []
    for runs in by_file.values():
        limit = max(run.id for run in runs) if request.all_but_latest else own.id
        older = (run for run in runs if run.id < limit and request.only_status in ("", run.status))
        chosen += (run for run in older if run.sha != own.sha or request.ignore_sha or run.id == own.id)
    return chosen
