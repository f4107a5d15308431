"""Makes the runs that events ask for, and takes approvals: of a fork's commit, and of a job's environment."""

import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from stoker.engine.request import RunRequest
from stoker.errors import StokerError
from stoker.expressions.values import to_text
from stoker.server import chains
from stoker.server.occasions import pull_number
from stoker.server.repository import Repository
from stoker.server.starts import Start
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.service.events import EventRecord, Outcome
from stoker.store.service.served_runs import ServedRun
from stoker.workflow.model import Conclusion
from stoker.workflow.triggers import Event

if TYPE_CHECKING:
    from stoker.server.service import Service

log = logging.getLogger(__name__)


class ServedRuns:
    def __init__(self, service: "Service") -> None:
        self._service = service
        self._store = service.store
        self._served = service.served

    def request(self, run_id: int) -> RunRequest:
        return msgspec.json.decode(self._store.runs.request(run_id), type=RunRequest)

    def start(self, repository: Repository, record: EventRecord, decided: list[Start | Outcome]) -> list[Outcome]:
        """The runs come to be in the transaction that marks their event as handled."""
        with self._store.database.transaction():
            outcomes = [
                one if isinstance(one, Outcome) else self._start(repository, one, record.depth) for one in decided
            ]
            self._service.events.close(record, outcomes)
        if runs := [str(one.run) for one in outcomes if one.run]:
            log.info("%s: %s %s: run %s", record.repository, record.name, record.subject, ", ".join(runs))
        return outcomes

    def _start(self, repository: Repository, start: Start, depth: int) -> Outcome:
        occasion = start.occasion
        start = replace(start, request=replace(start.request, caused_by_fork=occasion.is_foreign))
        is_held = occasion.is_foreign and not self._served.is_approved(repository.name, occasion.head)
        if start.error:
            run = self._end_at_once(start, is_held, "failure", str(start.error))
        elif is_held and start.is_idle:
            run = self._end_at_once(start, is_held, "skipped", "no job's 'if' holds, so there is nothing to approve")
        else:
            held = f"a maintainer's approval of the commit {occasion.head[:12]}, which comes from outside"
            run = self._service.engine.submit(start.request, start.workflow, held=held if is_held else "")
        pull = pull_number(occasion.event)
        self._served.add(ServedRun(run.id, repository.name, occasion.head, pull, depth))
        if run.status != "queued" and not (start.error or start.is_idle):
            self.announce(replace(run, status="queued", conclusion=None))  # it went further while it was submitted
        self.announce(run)
        return Outcome(start.workflow.file, run.id)

    def _end_at_once(self, start: Start, held: bool, conclusion: Conclusion, reason: str) -> RunRecord:
        request, owner = start.request, self._service.engine.owner.name
        run = RunRecord(
            project=request.project,
            file=start.workflow.file,
            workflow=start.workflow.name,
            event=request.event.name,
            ref=request.event.ref,
            branch=request.branch,
            sha=request.sha,
            actor=to_text(request.event.get("sender", "login")),
            owner=owner,
            origin=request.origin,
            held=held,
            status="completed",
            conclusion=conclusion,
            reason=reason,
            finished_at=time.time(),
        )
        self._store.runs.create(run, msgspec.json.encode(request))
        run.batch = str(run.id)
        self._service.engine.save(run)
        return run

    def announce(self, run: RunRecord) -> None:
        """Tells the workflows that wait for this one. What was never approved starts nothing."""
        repository = self._service.repositories.get(run.project)
        if not repository or (repository.survey and not repository.workflows("workflow_run")):
            return
        delivery = f"stoker:run:{run.id}:{run.attempt}:{run.status}"
        if (run.status == "queued" and run.attempt > 1) or self._service.events.has(delivery):
            return
        if not run.held and (served := self._served.get(run.id)):
            payload = chains.payload_of(run, served, self.request(run.id), f"{self._service.url}/runs/{run.id}")
            self._service.receive(delivery, "workflow_run", msgspec.json.encode(payload), served.depth + 1)

    def supersede(self, repository: Repository, event: Event, tip: str) -> None:
        """Ends the wait of a pull request's older commits. `tip` is its head on the remote, in case events cross."""
        number, head = pull_number(event), to_text(event.get("pull_request", "head", "sha"))
        for served in self._served.held(repository.name):
            if served.pull == number and event.get("action") == "closed":
                self._service.engine.cancel(served.run, "its pull request was closed")
            elif served.pull == number and served.head not in (head, tip):
                self._service.engine.cancel(served.run, f"the commit {(tip or head)[:12]} superseded it")

    def commit_to_approve(self, run_id: int) -> str:
        served = self._served.get(run_id)
        return served.head if served and (self._service.awaits_approval(run_id) or self._waiting(run_id)) else ""

    def _waiting(self, run_id: int) -> list[JobRecord]:
        return [job for job in self._store.runs.jobs(run_id) if job.awaits_approval]

    def approve(self, run_id: int, sha: str, actor: str, jobs: Sequence[int] | None = None) -> list[int]:
        """Approves what the run waits for, and returns the runs that go on.

        `jobs` names the waiting jobs that the approver has seen, and is empty for a fork's commit. With it, an approval
        that comes twice or late cannot reach a job that began to wait since.
        """
        run, head = self._store.runs.get(run_id), self.commit_to_approve(run_id)
        if not head:
            ended = f": it has ended, since {run.reason}" if run.conclusion == "cancelled" and run.reason else ""
            raise StokerError(f"run {run.id} waits for no approval{ended}", "'stoker runs --all' lists those that do")
        if len(sha) < 7 or not head.startswith(sha.lower()):
            raise StokerError(f"run {run.id} is of the commit {head}, not of '{sha[:64]}'", "review that commit first")
        if run.held and not jobs:
            return self._approve_commit(run, head, actor)
        chosen = [job for job in self._waiting(run.id) if jobs is None or job.id in jobs]
        if not chosen:
            raise StokerError(f"run {run.id} now waits for another approval", f"see 'stoker show {run.id}'")
        self._service.engine.approve(run.id, {job.id for job in chosen}, actor)
        for job in chosen:
            log.info("%s: %s approved job %d for the environment %r", run.project, actor, job.id, job.environment)
        return [run.id]

    def _approve_commit(self, run: RunRecord, head: str, actor: str) -> list[int]:
        """Lets every run of that commit go, now and later."""
        released = [one.run for one in self._served.held(run.project) if one.head == head]
        with self._store.database.transaction():
            self._served.approve(run.project, head, actor)
            for number in released:
                self._service.engine.release(number)
        log.info("%s: %s approved the commit %s", run.project, actor, head)
        return released
