"""Stores what the logs of failed jobs said."""

from collections.abc import Iterable

import msgspec

from stoker.results.failure import JobFailure
from stoker.results.model import JobObservation
from stoker.store.database import Database

_RECENT_SECONDS = 14 * 86_400


class FailureStore:
    """The failures of observations. Like results, they outlive a run's logs."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def save(self, observation: JobObservation, failure: JobFailure) -> None:
        row = (observation.id, failure.signature, msgspec.json.encode(failure))
        self._execute("REPLACE INTO failures VALUES (?, ?, ?)", row)

    def of(self, observation: JobObservation) -> JobFailure | None:
        return self.of_all([observation]).get(observation.id)

    def of_all(self, observations: Iterable[JobObservation]) -> dict[int, JobFailure]:
        """Return the failures that are stored for these jobs, by the observation's id."""
        failed = msgspec.json.encode([job.id for job in observations if job.conclusion == "failure"]).decode()
        query = "SELECT observation, body FROM failures WHERE observation IN (SELECT value FROM json_each(?))"
        return {job: msgspec.json.decode(body, type=JobFailure) for job, body in self._execute(query, (failed,))}

    def count_similar(self, job: JobObservation, failure: JobFailure) -> int:
        """Count the jobs of the project's other runs that failed in the same way, within two weeks of this one."""
        if not failure.signature:
            return 0
        query = (
            "SELECT count(*) FROM failures CROSS JOIN observations ON id = observation"
            " WHERE signature = ? AND project = ? AND run != ? AND abs(time - ?) < ?"
            " AND (? OR NOT by_hand) AND NOT bisection AND sweep = ''"
        )
        values = (failure.signature, job.project, job.run, job.time, _RECENT_SECONDS, job.by_hand)
        return int(self._execute(query, values).fetchone()[0])
