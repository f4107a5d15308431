"""Decides which changes of runs and jobs are reported to GitHub, and under which check names."""

import re
import secrets
from itertools import count
from typing import Literal

import msgspec
from msgspec import Struct

from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.service.outbox import Outbox, OutboxEntry
from stoker.store.store import Store
from stoker.wording import one_line
from stoker.workflow.triggers import TriggerEvent

_MAX_NAME_LENGTH = 200
_PRE_MERGE_EVENTS = ("pull_request", "merge_group")
"""A required check must have the same name in both of these events."""
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class _StoredRequest(Struct):
    event: TriggerEvent


def status_text(text: str) -> str:
    """Return the text as one line, without the four-byte characters that commit statuses reject."""
    return one_line(re.sub("[^\0-\uffff]", "", text))


def _check_name(run: RunRecord, job: JobRecord | None) -> str:
    name = status_text(f"{run.workflow} / {job.name}" if job else run.workflow)[
        :_MAX_NAME_LENGTH
    ].strip() or status_text(run.file)
    return name if run.event in _PRE_MERGE_EVENTS else f"{name} ({run.event})"


class ReportRecorder:
    """Writes the outbox entries for changes of runs and jobs."""

    def __init__(self, store: Store, outbox: Outbox) -> None:
        self._runs = store.runs
        self._outbox = outbox

    def record_job(self, job: JobRecord) -> None:
        """Record a job's state.

        Its check becomes its request for approval, and since GitHub reopens none, a new check follows.
        """
        kind: Literal["job", "approval"] = "approval" if job.awaits_approval else "job"
        state = "action_required" if job.awaits_approval else job.conclusion or job.status
        if entry := self._outbox.find(job.run, job.attempt, job.id, "job"):
            if job.awaits_approval:
                self._outbox.change(entry, kind=kind)
            self._revise(entry, state)
        elif not (job.awaits_approval and self._outbox.find(job.run, job.attempt, job.id, kind)):
            self._add(*self._new_entry(self._runs.get(job.run), job, kind, state))

    def record_new_verdict(self, job: JobRecord) -> None:
        """Have a finished job's check sent again."""
        if entry := self._outbox.find(job.run, job.attempt, job.id, "job"):
            self._outbox.revise(entry, state=entry.state)

    def record_run(self, run: RunRecord, is_held: bool) -> None:
        """Record a run's state.

        It has its own check only while no job's check shows that state, or to replace such a check.
        """
        kind: Literal["run", "approval"] = "approval" if is_held else "run"
        state = "action_required" if is_held else run.state
        if entry := self._outbox.find(run.id, run.attempt, 0, kind):
            self._revise(entry, state)
            return
        entry, older = self._new_entry(run, None, kind, state)
        if older or is_held or (run.status == "queued" and run.reason) or self._failed_without_failed_job(run):
            self._add(entry, older)

    def _failed_without_failed_job(self, run: RunRecord) -> bool:
        if run.conclusion not in ("failure", "cancelled"):
            return False
        return not any(job.conclusion in ("failure", "cancelled") for job in self._runs.jobs(run.id))

    def _revise(self, entry: OutboxEntry, state: str) -> None:
        if entry.state != state:
            self._outbox.revise(entry, state=state)

    def _add(self, entry: OutboxEntry, older: OutboxEntry | None) -> None:
        """Add an entry, unless it is a skipped check that would hide an earlier run's.

        GitHub counts a skipped check as passed, so adding any label could otherwise turn a failure green, or hide the
        Approve button.
        """
        would_hide = entry.state == "skipped" and older and older.run != entry.run
        if _COMMIT.fullmatch(entry.sha) and not would_hide:
            self._outbox.add(entry)

    def _reported_commit(self, run: RunRecord) -> str:
        """Return the commit that gets the checks.

        A pull request runs its merge commit, but shows the checks of its head.
        """
        if not run.event.startswith("pull_request"):
            return run.sha
        event = msgspec.json.decode(self._runs.request(run.id), type=_StoredRequest).event
        return str(event.get("pull_request", "head", "sha") or run.sha)

    def _new_entry(
        self, run: RunRecord, job: JobRecord | None, kind: Literal["job", "run", "approval"], state: str
    ) -> tuple[OutboxEntry, OutboxEntry | None]:
        """Return a new entry, and the older one that it would replace.

        Different jobs with the same name are numbered, or one would hide the other.
        """
        sha, base_name = self._reported_commit(run), _check_name(run, job)
        subject = f"{run.file}#{job.key.replace('[]', '[0]') if job else ''}"
        for number in count(1):
            name = f"{base_name} #{number}" if number > 1 else base_name
            if not (older := self._outbox.newest(run.project, sha, name)) or older.subject == subject:
                break
        entry = OutboxEntry(
            run=run.id,
            attempt=run.attempt,
            job=job.id if job else 0,
            kind=kind,
            subject=subject,
            repository=run.project,
            sha=sha,
            name=name,
            mark=secrets.token_hex(12),
            state=state,
        )
        return entry, older
