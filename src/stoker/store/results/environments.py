"""Stores what each job ran with, once for each distinct environment."""

import hashlib
import zlib

import msgspec

from stoker.results.environment import Environment
from stoker.results.model import JobObservation
from stoker.store.database import Database
from stoker.store.results.observations import source_for_job


class EnvironmentStore:
    """The environments of observations. Like results, they outlive a run's logs."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._execute = database.execute

    def save(self, observation: JobObservation, environment: Environment) -> None:
        """Store the environment of an observation that has been saved."""
        body = msgspec.json.encode(environment, order="sorted")
        digest = hashlib.sha256(body).digest()
        with self._database.transaction():
            if not self._execute("SELECT 1 FROM environments WHERE digest = ?", (digest,)).fetchone():
                self._execute("INSERT INTO environments (digest, body) VALUES (?, ?)", (digest, zlib.compress(body)))
            link = "REPLACE INTO observed_environments SELECT ?, id FROM environments WHERE digest = ?"
            self._execute(link, (observation.id, digest))

    def of(self, observation: JobObservation) -> Environment | None:
        """Return what the job ran with, or None if that was not recorded."""
        return self._load("?", observation.id)

    def of_job(self, job_id: int) -> Environment | None:
        """Return what a job of a stored run ran with."""
        project = "(SELECT project FROM runs WHERE id = (SELECT run FROM jobs WHERE id = ?))"
        observation = f"(SELECT id FROM observations WHERE project = {project} AND source = ?)"
        return self._load(observation, job_id, source_for_job(job_id))

    def _load(self, observation: str, *values: object) -> Environment | None:
        query = "SELECT body FROM environments JOIN observed_environments ON environment = id"
        row = self._execute(f"{query} WHERE observation = {observation}", values).fetchone()
        return msgspec.json.decode(zlib.decompress(row[0]), type=Environment) if row else None

    def remove_unused(self) -> None:
        """Remove the environments whose observations are all gone."""
        unused = "id NOT IN (SELECT environment FROM observed_environments)"
        if self._execute(f"SELECT 1 FROM environments WHERE {unused}").fetchone():  # a search that needs no lock
            self._execute(f"DELETE FROM environments WHERE {unused}")
