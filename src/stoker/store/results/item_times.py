"""Stores the times that `stoker parallel` measures, and those that the legs of each run are split by."""

import hashlib
import time
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from stoker.results.item_matching import match_items
from stoker.store.database import Database
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.results.durations import latest_test_times
from stoker.store.results.observations import ObservationStore
from stoker.store.results.result_store import ResultStore

_HAND, _SERVED = "hand", "served"
_MAX_OBSERVATIONS = 2000
_OF_A_FORK = """(instr(branch, ':') OR source LIKE 'stoker:%' AND EXISTS (
    SELECT 1 FROM runs WHERE id = CAST(observations.run AS INTEGER) AND origin IN ('fork', 'fork_event')
))"""
"""A fork's branch is `owner:branch`. Dependabot's is not, and only its run says that it is as little trusted."""
_IS_LISTED = "item IN (SELECT value FROM json_each(?))"


class TimesUser(Struct, frozen=True):
    """A job, or a command outside any job, that reads and records times."""

    project: str
    scope: str = _HAND
    """`hand`, `served`, or `fork:` and a fork's branch. Each sees its own times and those of `served`."""
    workflow: str = ""
    job: str = ""

    @classmethod
    def of_job(cls, run: RunRecord, job: JobRecord) -> "TimesUser":
        scope = run.origin if run.origin in (_HAND, _SERVED) else f"fork:{run.branch}"
        return cls(run.project, scope, run.file, job.path)


def item_digest(text: str) -> str:
    """Items and commands are stored as digests, since a step may have put a secret in one."""
    return hashlib.blake2b(text.encode(), digest_size=10).hexdigest()


def _as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class ItemTimeStore:
    """The tables `item_times` and `frozen_times`, as one user sees them."""

    def __init__(self, database: Database, user: TimesUser) -> None:
        self._database = database
        self._execute = database.execute
        self._user = user

    def record(self, times: Mapping[str, float], command: str) -> None:
        user, by_digest = self._user, {item_digest(item): seconds for item, seconds in times.items()}
        self._execute(
            "REPLACE INTO item_times SELECT ?, ?, key, ?, ?, ?, value, ? FROM json_each(?)",
            (user.project, user.scope, item_digest(command), user.workflow, user.job, time.time(), _as_json(by_digest)),
        )

    def _recorded(self, items: Sequence[str], condition: str, values: Sequence[str], order: str) -> dict[str, float]:
        """Return each item's recorded time. Of several that meet the condition, the last in `order` counts."""
        by_digest = {item_digest(item): item for item in items}
        visible = f"project = ? AND scope IN (?, '{_SERVED}') AND {_IS_LISTED}"
        rows = self._execute(
            f"SELECT item, seconds FROM item_times WHERE {visible} AND {condition} ORDER BY {order}",
            (self._user.project, self._user.scope, _as_json(list(by_digest)), *values),
        )
        return {by_digest[digest]: seconds for digest, seconds in rows}

    def _from_reports(self, items: Sequence[str]) -> dict[str, float]:
        """Return the times that test reports give. The user's own job comes first, as others may use other GPUs."""
        if not items:
            return {}
        user, observations = self._user, ObservationStore(self._database)
        found = observations.select(
            "project = ? AND NOT bisection AND sweep = '' AND (? OR NOT by_hand)"
            f" AND (NOT {_OF_A_FORK} OR 'fork:' || branch = ?)"
            " AND EXISTS (SELECT 1 FROM durations WHERE observation = observations.id) ORDER BY time DESC LIMIT ?",
            *(user.project, user.scope == _HAND, user.scope, _MAX_OBSERVATIONS),
        )
        if user.job:
            found.sort(key=lambda leg: (leg.workflow, leg.job_key) != (user.workflow, user.job))
        return match_items(items, latest_test_times(ResultStore(self._database, observations), user.project, found))

    def for_command(self, items: Sequence[str], command: str) -> dict[str, float]:
        """Return how long the command last took for each item, or else the best that is known of the item.

        A command changes with each run if it holds the run's number, and whenever somebody adds a flag to it.
        """
        own = self._recorded(items, "command = ?", [item_digest(command)], "time")
        return self.for_split([item for item in items if item not in own]) | own

    def for_split(self, items: Sequence[str]) -> dict[str, float]:
        """Return each item's time, for a command that is not known.

        What the same job recorded is best, since it includes each item's start-up. Another job may only have linted the
        item, so test reports come before that. Of several commands, the slowest counts.
        """
        user = self._user
        own = self._recorded(items, "workflow = ? AND job = ? AND job != ''", [user.workflow, user.job], "seconds")
        rest = [item for item in items if item not in own]
        return self._recorded(rest, "TRUE", [], "seconds") | self._from_reports(rest) | own

    def _frozen(self, run_id: int, items: Sequence[str]) -> dict[str, float | None]:
        by_digest = {item_digest(item): item for item in items}
        query = f"SELECT item, seconds FROM frozen_times WHERE run = ? AND {_IS_LISTED}"
        rows = self._execute(query, (run_id, _as_json(list(by_digest))))
        return {by_digest[digest]: seconds for digest, seconds in rows}

    def for_split_in_run(self, run_id: int, items: Sequence[str], repeated_run: int | None = None) -> dict[str, float]:
        """Like `for_split`, but the first answer about an item holds for all jobs and attempts of the run.

        The answers of `repeated_run` are taken over. All are read back from the table, so legs that ask at once agree.
        """
        frozen = self._frozen(run_id, items)
        if new := [item for item in items if item not in frozen]:
            earlier = self._frozen(repeated_run, new) if repeated_run else {}
            times = {**self.for_split([item for item in new if item not in earlier]), **earlier}
            self._execute(
                "INSERT OR IGNORE INTO frozen_times SELECT ?, key, value FROM json_each(?)",
                (run_id, _as_json({item_digest(item): times.get(item) for item in new})),
            )
            frozen = self._frozen(run_id, items)
        return {item: seconds for item, seconds in frozen.items() if seconds is not None}
