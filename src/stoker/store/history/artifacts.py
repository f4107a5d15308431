"""The artifacts that jobs upload. Each is a zip file.

A name is unique within its run, except that old versions of the action upload an artifact in several parts.
"""

import time
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from stoker.errors import StokerError
from stoker.protocol.job_api import SaveArtifact
from stoker.protocol.storage_rules import RETENTION_DAYS, check_artifact_name
from stoker.store.database import Database, RecordTable
from stoker.store.history.records import JobRecord

MAX_PER_JOB = 500


class ArtifactRecord(Struct):
    """An uploaded artifact. `run` and `job` are ids."""

    id: int
    run: int
    job: int
    name: str
    size: int
    digest: str
    expires_at: float
    is_raw: bool = False
    """Whether its only file was uploaded without an archive. `digest` is then that of the file."""


class ArtifactStore:
    """The artifacts of all runs, and their files."""

    def __init__(self, database: Database, folder: Path) -> None:
        self.folder = folder
        self._database = database
        self._table = RecordTable(database, "artifacts", ArtifactRecord)

    def path(self, artifact: ArtifactRecord) -> Path:
        return self.folder / f"{artifact.run}/{artifact.id}.zip"

    def list_current(self, run_id: int) -> list[ArtifactRecord]:
        """Return the run's artifacts. Those of jobs that were run again are left out, which frees their names."""
        return self._table.select("run = ? AND (SELECT current FROM jobs WHERE id = job) ORDER BY id", run_id)

    def list_all(self, run_id: int) -> list[ArtifactRecord]:
        """Return the artifacts of all the run's attempts and retries. Several may have the same name."""
        return self._table.select("run = ? ORDER BY id", run_id)

    def list_for_attempt(self, run_id: int, attempt: int) -> list[ArtifactRecord]:
        return self._table.select(
            "run = ? AND (SELECT attempt FROM jobs WHERE id = job) = ? ORDER BY id", run_id, attempt
        )

    def resolve_upload_name(self, job: JobRecord, name: str, overwrite: bool) -> str:
        """Return the name under which the job's upload is stored. Raise StokerError if the upload is not allowed."""
        check_artifact_name(name)
        others = self.list_current(job.run)
        if job.copy and any(other.name == name and other.job != job.id for other in others):
            name = f"{name}-{job.copy}"  # in a sweep, all copies of a job ask for the same name
        if not overwrite and any(other.name == name for other in others):
            hint = "give each job and leg a name of its own, or set 'overwrite: true'"
            raise StokerError(f"the run already has an artifact named '{name}'", hint)
        if sum(other.job == job.id and other.name != name for other in others) >= MAX_PER_JOB:
            raise StokerError(f"a job can upload at most {MAX_PER_JOB} artifacts", "put more files in each")
        return name

    def find_upload(self, job: JobRecord, name: str, digest: str) -> ArtifactRecord | None:
        """Return the artifact that the job has saved with this content, having asked for this name."""
        where = "run = ? AND job = ? AND digest = ? AND name IN (?, ?)"
        return next(iter(self._table.select(where, job.run, job.id, digest, name, f"{name}-{job.copy}")), None)

    def add(self, job: JobRecord, request: SaveArtifact, file: Path, digest: str) -> ArtifactRecord:
        """Move `file` into a new artifact, and remove the one that it overwrites."""
        expires_at = time.time() + 86_400 * min(request.retention_days or RETENTION_DAYS, RETENTION_DAYS)
        with self._database.transaction():
            name = self.resolve_upload_name(job, request.name, request.overwrite or request.append)
            replaced = [other for other in self.list_current(job.run) if other.name == name and request.overwrite]
            size = file.stat().st_size
            artifact = ArtifactRecord(0, job.run, job.id, name, size, digest, expires_at, not request.is_zip)
            artifact.id = self._table.insert(artifact)
            self.path(artifact).parent.mkdir(parents=True, exist_ok=True)
            file.rename(self.path(artifact))
            self.remove(replaced)
        return artifact

    def share(self, uploader: JobRecord, job: JobRecord) -> None:
        """Give a job of another run the uploader's artifacts. The files are linked, so either run may be deleted."""
        for artifact in self._table.select("job = ? ORDER BY id", uploader.id):
            copy = replace(artifact, run=job.run, job=job.id)
            copy.id = self._table.insert(copy)
            self.path(copy).parent.mkdir(parents=True, exist_ok=True)
            self.path(copy).unlink(missing_ok=True)  # a transaction that was rolled back may have left one
            self.path(copy).hardlink_to(self.path(artifact))

    def remove_expired(self, now: float) -> int:
        return self.remove(self._table.select("expires_at < ?", now))

    def remove(self, artifacts: list[ArtifactRecord]) -> int:
        for artifact in artifacts:
            self._database.execute("DELETE FROM artifacts WHERE id = ?", (artifact.id,))
            self.path(artifact).unlink(missing_ok=True)
        return len(artifacts)
