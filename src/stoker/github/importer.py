"""Copies a repository's history into the store, newest first. A run is marked as read only once it is stored."""

import time
from datetime import UTC, datetime

from msgspec import Struct

from stoker.github import jobs as listing
from stoker.github import runners
from stoker.github.actions import RERUN_DAYS, SEARCH_CAP, Actions, Job, Run
from stoker.github.artifacts import ArtifactChoice, ArtifactReader
from stoker.github.client import MalformedError, RefusedError, UnavailableError
from stoker.github.progress import Counts, Watcher
from stoker.results.model import Observation
from stoker.store.results.imports import Imports
from stoker.store.store import Store

_DAY = 86_400
_LONGEST_RUN_DAYS = 35
_FAILURES_IN_A_ROW = 3
_NOTHING_RAN = ("skipped", "action_required", "startup_failure")


class Selection(Struct, frozen=True):
    since: float
    workflow: str = ""
    branch: str = ""
    artifacts: ArtifactChoice | None = None


class Importer:
    def __init__(self, actions: Actions, store: Store, project: str, selection: Selection, watcher: Watcher) -> None:
        self.counts = Counts()
        self.complete = False
        """Nothing is left that the same import could read now."""
        self._actions = actions
        self._store = store
        self._project = project
        self._selection = selection
        self._watcher = watcher
        self._imports = Imports(store.database, project)
        self._pattern = self._imports.machine_pattern()
        self._reads_annotations = True
        choice = selection.artifacts
        self._artifacts = ArtifactReader(actions, store, project, choice, self.counts, watcher) if choice else None

    def read(self) -> None:
        chosen, now = self._selection, time.time()
        key = repr((str(self._actions.client.api), chosen.workflow, chosen.branch, self._artifact_key))
        start = datetime.fromtimestamp(self._imports.unsettled_from(key, chosen.since), UTC)
        settled, failures = now - (RERUN_DAYS + 1) * _DAY, 0
        for run in self._actions.runs(start, chosen.workflow, chosen.branch):
            try:
                finished, failures = self._visit(run), 0
            except (UnavailableError, MalformedError) as error:
                finished, failures = False, failures + 1
                self.counts.runs.failed += 1
                if failures == _FAILURES_IN_A_ROW:
                    raise
                self._watcher.warn(f"run {run.id} is left for the next import: {error.message}")
            created = run.created_at.timestamp()
            # GitHub lists some runs as queued for ever.
            if not finished and (failures or created > now - (RERUN_DAYS + _LONGEST_RUN_DAYS) * _DAY):
                settled = min(settled, created)
            self._watcher.advanced(self.counts, self._actions.expected)
        for second in self._actions.crowded:
            self._watcher.warn(f"GitHub lists only {SEARCH_CAP} of the runs of {second}; --workflow reaches the others")
        if not (self._artifacts and self._artifacts.stopped):
            self._imports.settle(key, chosen.since, settled)
            self.complete = not self.counts.runs.failed

    def name_machines(self) -> tuple[set[str], list[runners.Unknowable]]:
        """Over all that was ever imported: only many jobs show that their runners' names never return."""
        names, unknowable = runners.machines(self._imports.placements(), self._pattern)
        self._imports.set_machines(names)
        return set(names.values()) - {""}, unknowable

    @property
    def _artifact_key(self) -> str:
        return self._artifacts.choice.key if self._artifacts else ""

    def _visit(self, run: Run) -> bool:
        """False if the run is still going."""
        counts = self.counts.runs
        reader = self._artifacts if self._artifacts and not self._artifacts.stopped else None
        read_with = self._imports.run(run.id, run.run_attempt)
        if run.status != "completed":
            counts.unfinished += 1
            return False
        is_read = read_with is not None and (reader is None or read_with == reader.choice.key)
        if is_read or (run.conclusion in _NOTHING_RAN and run.run_attempt == 1):
            counts.known += 1
        elif self._import(run, reader):
            counts.imported += 1
        else:
            counts.unfinished += 1
            return False
        return True

    def _import(self, run: Run, reader: ArtifactReader | None) -> bool:
        try:
            # Artifacts first, so that the jobs of all of them are listed, even if a re-run starts in between.
            artifacts = reader.wanted(run) if reader else []
            listed = self._actions.jobs(run)
        except RefusedError as error:
            if error.code not in (404, 410):
                raise
            return True  # deleted since it was listed
        if any(job.run_attempt > run.run_attempt for job in listed):
            return False
        jobs = listing.tries(listed)
        seen = {job.id: self._observe(run, job) for job in jobs}
        new = [job for job in jobs if not seen[job.id].id]
        with self._store.database.transaction():
            for job in new:
                self._store.observations.save(seen[job.id])
                self._imports.set_runner(seen[job.id].id, job.runner_name or "", runners.is_hosted(job))
            self._imports.set_run(run.id, run.created_at.timestamp(), run.run_attempt)
        self.counts.jobs += len(new)
        if reader:
            reader.add(run, artifacts, jobs, seen)
            if not reader.stopped:
                self._imports.set_run(run.id, run.created_at.timestamp(), run.run_attempt, reader.choice.key)
        return True

    def _observe(self, run: Run, job: Job) -> Observation:
        if known := self._store.observations.find(self._project, listing.source(job)):
            return known
        observation = listing.observe(self._project, run, job, self._timed_out(job))
        if not runners.is_hosted(job):
            observation.machine = runners.machine_of(job.runner_name or "", self._pattern)
        return observation

    def _timed_out(self, job: Job) -> bool:
        """It costs a request, which is spent only where a hang may be a machine's fault."""
        if not self._reads_annotations or runners.is_hosted(job) or not listing.may_have_timed_out(job):
            return False
        try:
            return self._actions.timed_out(job)
        except RefusedError as error:
            if error.code == 403:
                self._reads_annotations = False
                self._watcher.warn("the token may not read checks, so jobs that timed out are stored as cancelled")
            elif error.code not in (404, 410):
                raise
            return False
