"""Creates the runs that an event asks for, and cancels unapproved runs that a newer commit supersedes."""

import logging
import time

import msgspec
from msgspec.structs import replace

from stoker.engine.engine import Engine, new_run_record
from stoker.expressions.values import to_text
from stoker.server.events.workflow_run import WorkflowRunPublisher
from stoker.server.repositories.repository import Repository
from stoker.server.repositories.resolved_events import pull_number
from stoker.server.repositories.run_planner import PlannedRun
from stoker.store.history.records import RunRecord
from stoker.store.service.events import EventLog, EventOutcome, EventRecord
from stoker.store.service.served_runs import ServedRun, ServedRuns
from stoker.store.store import Store
from stoker.workflow.model import Conclusion
from stoker.workflow.triggers import TriggerEvent

log = logging.getLogger(__name__)


class RunLauncher:
    """Submits planned runs to the engine, and records them as the outcomes of their event."""

    def __init__(self, store: Store, engine: Engine, publisher: WorkflowRunPublisher) -> None:
        self._store = store
        self._events = EventLog(store.database)
        self._served_runs = ServedRuns(store.database)
        self._engine = engine
        self._publisher = publisher

    def start(
        self, repository: Repository, record: EventRecord, plans: list[PlannedRun | EventOutcome]
    ) -> list[EventOutcome]:
        """Create the planned runs, in the same transaction that marks their event as handled."""
        outcomes = []
        with self._store.database.transaction():
            for plan in plans:
                outcomes.append(
                    plan if isinstance(plan, EventOutcome) else self._submit(repository, plan, record.depth)
                )
            self._events.close(record, outcomes)
        if runs := [str(outcome.run) for outcome in outcomes if outcome.run]:
            log.info("%s: %s %s: run %s", record.repository, record.name, record.subject, ", ".join(runs))
        return outcomes

    def _submit(self, repository: Repository, plan: PlannedRun, depth: int) -> EventOutcome:
        resolved = plan.resolved
        plan = replace(plan, request=replace(plan.request, caused_by_fork=resolved.is_foreign))
        is_held = resolved.is_foreign and not self._served_runs.is_approved(repository.name, resolved.head)
        if plan.error:
            run = self._create_finished_run(plan, is_held, "failure", str(plan.error))
        elif is_held and plan.is_idle:
            run = self._create_finished_run(
                plan, is_held, "skipped", "no job's 'if' is true, so there is nothing to approve"
            )
        else:
            held = f"a maintainer's approval of the commit {resolved.head[:12]}, which comes from outside"
            run = self._engine.submit(plan.request, plan.workflow, held=held if is_held else "")
        pull = pull_number(resolved.event)
        self._served_runs.add(ServedRun(run.id, repository.name, resolved.head, pull, depth))
        if run.status != "queued" and not (plan.error or plan.is_idle):
            self._publisher.publish(replace(run, status="queued", conclusion=None))  # it advanced during `submit`
        self._publisher.publish(run)
        return EventOutcome(plan.workflow.file, run.id)

    def _create_finished_run(self, plan: PlannedRun, held: bool, conclusion: Conclusion, reason: str) -> RunRecord:
        """Store a run that ends without reaching the engine's queue."""
        request = plan.request
        run = replace(
            new_run_record(request, plan.workflow, self._engine.owner.name),
            held=held,
            status="completed",
            conclusion=conclusion,
            reason=reason,
            finished_at=time.time(),
        )
        self._store.runs.create(run, msgspec.json.encode(request))
        run.batch = str(run.id)
        self._engine.save(run)
        return run

    def cancel_superseded(self, repository: Repository, event: TriggerEvent, tip: str) -> None:
        """Cancel the runs that wait for approval on older commits of a pull request, or on a closed one.

        `tip` is the pull request's head on the remote, in case events arrive out of order.
        """
        number, head = pull_number(event), to_text(event.get("pull_request", "head", "sha"))
        for served in self._served_runs.held(repository.name):
            if served.pull == number and event.get("action") == "closed":
                self._engine.cancel(served.run, "its pull request was closed")
            elif served.pull == number and served.head not in (head, tip):
                self._engine.cancel(served.run, f"the commit {(tip or head)[:12]} superseded it")
