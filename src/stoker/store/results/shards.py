"""Remembers which items `stoker split` gave each leg, so that a leg which is repeated by itself gets the same."""

import json
from collections.abc import Sequence

from stoker.store.database import Database
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.item_times import item_digest

_EARLIER_SPLITS = """FROM runs JOIN jobs ON jobs.run = runs.id
    WHERE runs.project = ? AND runs.file = ? AND jobs.path = ? AND runs.id != ?
    AND (origin = 'served' OR origin = ? AND (origin = 'hand' OR branch = ?))
    AND EXISTS (SELECT 1 FROM shard_items WHERE job = jobs.id)"""
"""The same job in the other runs in which it split. As with times, a served run sees no fork's run and none by hand."""


class ShardStore:
    """The table `shard_items`, as one job sees it."""

    def __init__(self, database: Database, run: RunRecord, job: JobRecord) -> None:
        self._execute = database.execute
        self._run = run
        self._job = job
        self._earlier_splits = (run.project, run.file, job.path, run.id, run.origin, run.branch)

    def _is_only_selected_leg(self) -> bool:
        if not self._job.matrix or not (self._run.selection or self._run.bisection):
            return False
        query = "SELECT count(DISTINCT matrix) FROM jobs WHERE run = ? AND path = ? AND conclusion IS NOT 'skipped'"
        (legs,) = self._execute(query, (self._run.id, self._job.path)).fetchone()
        return bool(legs == 1)

    def find_repeated_run(self) -> int | None:
        """If no other leg of the job's matrix was selected, return the last run in which the job split."""
        if not self._is_only_selected_leg():
            return None
        query = f"SELECT max(runs.id) {_EARLIER_SPLITS} AND NOT bisection"
        run_id: int | None = self._execute(query, self._earlier_splits).fetchone()[0]
        return run_id

    def _find_bisected_job(self) -> int | None:
        """Return the leg whose items all tries of this bisection get.

        That is its last failure before the bisection began, or else its last run, or else the first try.
        """
        if not self._run.bisection or not self._is_only_selected_leg():
            return None
        found = self._execute(
            f"""SELECT jobs.id {_EARLIER_SPLITS} AND jobs.matrix = (SELECT matrix FROM jobs WHERE id = ?) AND (
                bisection = ? OR NOT bisection AND jobs.finished_at <= (SELECT created_at FROM bisections WHERE id = ?)
            ) ORDER BY bisection, jobs.conclusion IS 'failure' DESC, jobs.id DESC LIMIT 1""",
            (*self._earlier_splits, self._job.id, self._run.bisection, self._run.bisection),
        ).fetchone()
        return int(found[0]) if found else None

    def settle(self, items: Sequence[str], shard: list[str]) -> list[str]:
        """Record and return the shard that the job has computed from the items, unless a bisection has fixed it.

        A commit that adds an item moves others between shards, and a bisection would take a test that left for a pass.
        """
        if bisected := self._find_bisected_job():
            had = {digest for (digest,) in self._execute("SELECT item FROM shard_items WHERE job = ?", (bisected,))}
            return [item for item in items if item_digest(item) in had]
        digests = json.dumps([item_digest(item) for item in shard])
        self._execute("INSERT OR IGNORE INTO shard_items SELECT ?, value FROM json_each(?)", (self._job.id, digests))
        return shard
