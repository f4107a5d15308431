"""Decides which changes of runs and jobs GitHub is to hear of, and under which names."""

import re
import secrets
from itertools import count
from typing import Literal

import msgspec
from msgspec import Struct

from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.service.outbox import Entry, Outbox
from stoker.store.store import Store
from stoker.wording import one_line
from stoker.workflow.triggers import Event

_LONGEST_NAME = 200
_BEFORE_MERGING = ("pull_request", "merge_group")
"""A required check must have one name in both."""
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class _Request(Struct):
    event: Event


def narrow(text: str) -> str:
    """One line, without the four-byte characters that commit statuses refuse."""
    return one_line(re.sub("[^\0-\uffff]", "", text))


def _name(run: RunRecord, job: JobRecord | None) -> str:
    name = narrow(f"{run.workflow} / {job.name}" if job else run.workflow)[:_LONGEST_NAME].strip() or narrow(run.file)
    return name if run.event in _BEFORE_MERGING else f"{name} ({run.event})"


class Noter:
    def __init__(self, store: Store, outbox: Outbox) -> None:
        self._runs = store.runs
        self._outbox = outbox

    def job(self, job: JobRecord) -> None:
        """A job's check becomes its request for approval. GitHub reopens no check, so a new one follows that."""
        kind: Literal["job", "approval"] = "approval" if job.awaits_approval else "job"
        state = "action_required" if job.awaits_approval else job.conclusion or job.status
        if entry := self._outbox.find(job.run, job.attempt, job.id, "job"):
            if job.awaits_approval:
                self._outbox.change(entry, kind=kind)
            self._revise(entry, state)
        elif not (job.awaits_approval and self._outbox.find(job.run, job.attempt, job.id, kind)):
            self._add(*self._draft(self._runs.get(job.run), job, kind, state))

    def run(self, run: RunRecord, is_held: bool) -> None:
        """A run has a check of its own only while its jobs cannot speak for it, or to replace such a check."""
        kind: Literal["run", "approval"] = "approval" if is_held else "run"
        state = "action_required" if is_held else run.conclusion or run.status
        if entry := self._outbox.find(run.id, run.attempt, 0, kind):
            self._revise(entry, state)
            return
        entry, older = self._draft(run, None, kind, state)
        if older or is_held or (run.status == "queued" and run.reason) or self._ended_unseen(run):
            self._add(entry, older)

    def _ended_unseen(self, run: RunRecord) -> bool:
        if run.conclusion not in ("failure", "cancelled"):
            return False
        return not any(job.conclusion in ("failure", "cancelled") for job in self._runs.jobs(run.id))

    def _revise(self, entry: Entry, state: str) -> None:
        if entry.state != state:
            self._outbox.revise(entry, state=state)

    def _add(self, entry: Entry, older: Entry | None) -> None:
        """A skipped check counts as passed: any label must not turn a failure green, or hide the Approve button."""
        would_hide = entry.state == "skipped" and older and older.run != entry.run
        if _COMMIT.fullmatch(entry.sha) and not would_hide:
            self._outbox.add(entry)

    def _commit(self, run: RunRecord) -> str:
        """A pull request runs its merge commit, and shows the checks of its head."""
        if not run.event.startswith("pull_request"):
            return run.sha
        event = msgspec.json.decode(self._runs.request(run.id), type=_Request).event
        return str(event.get("pull_request", "head", "sha") or run.sha)

    def _draft(
        self, run: RunRecord, job: JobRecord | None, kind: Literal["job", "run", "approval"], state: str
    ) -> tuple[Entry, Entry | None]:
        """With the one that it would replace. Different jobs of one name get numbers, or one would hide the other."""
        sha, plain = self._commit(run), _name(run, job)
        subject = f"{run.file}#{job.key.replace('[]', '[0]') if job else ''}"
        for number in count(1):
            name = f"{plain} #{number}" if number > 1 else plain
            if not (older := self._outbox.newest(run.project, sha, name)) or older.subject == subject:
                break
        entry = Entry(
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
