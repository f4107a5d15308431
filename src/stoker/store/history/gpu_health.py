"""The health records of each job's GPUs: their checks, and the samples and incidents of each step."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec import Struct

from stoker.gpu.health.records import GpuIncident, GpuSample, HealthResult, UsageSummary
from stoker.store.database import Database
from stoker.store.history.gpu_samples import pack, unpack

IS_INCIDENT = """substr(body, 1, 18) = '{"type":"Incident"'"""
"""SQLite uses the index `incidents_by_job` only if this matches its condition word for word."""
_BLOCK_SAMPLES = 2000
"""Each new sample is stored as a row. The rows are packed into a block once a job has so many, or has ended."""
_ADD_UTILISATION = (
    "INSERT INTO utilisation VALUES (?1, ?2, ?3, ?4)"
    " ON CONFLICT (job) DO UPDATE SET samples = samples + ?2, busy = busy + ?3, last_at = max(last_at, ?4)"
)


class JobGpuHealth(Struct):
    """A summary of one job's GPU checks, usage and incidents."""

    checkups: list[HealthResult]
    """These include the checks of GPUs that the job released again."""
    total: UsageSummary
    by_step: dict[int, UsageSummary] = {}
    incidents: list[tuple[int, GpuIncident]] = []
    """Pairs of a step's number and an incident."""


def _to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _sum_utilisation(samples: Iterable[GpuSample]) -> tuple[int, float, float]:
    """Return how many samples have a utilisation, the sum of those, and the time of the last sample."""
    count, busy, last_at = 0, 0.0, 0.0
    for sample in samples:
        last_at = max(last_at, sample.at)
        if sample.utilisation is not None:
            count, busy = count + 1, busy + sample.utilisation
    return count, busy, last_at


class GpuHealthStore:
    """Stores GPU checks, samples and incidents by job."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add_checks(self, job_id: int, checkups: Iterable[HealthResult]) -> None:
        with self._database.transaction():
            for checkup in checkups:
                self._database.execute("INSERT INTO checkups VALUES (?, ?)", (job_id, _to_json(checkup)))

    def add_telemetry(self, job_id: int, step: int, readings: Sequence[GpuSample | GpuIncident]) -> None:
        with self._database.transaction():
            for reading in readings:
                self._database.execute("INSERT INTO sightings VALUES (?, ?, ?)", (job_id, step, _to_json(reading)))
            samples = (reading for reading in readings if isinstance(reading, GpuSample))
            self._database.execute(_ADD_UTILISATION, (job_id, *_sum_utilisation(samples)))
            if self._count_rows(job_id) >= _BLOCK_SAMPLES:
                self.pack_samples(job_id)

    def _count_rows(self, job_id: int) -> int:
        return int(self._database.execute("SELECT count(*) FROM sightings WHERE job = ?", (job_id,)).fetchone()[0])

    def pack_samples(self, job_id: int) -> None:
        """Pack the oldest of the job's sample rows into a block. Incidents remain rows."""
        execute = self._database.execute
        single = f"FROM sightings WHERE job = ? AND NOT {IS_INCIDENT}"
        with self._database.transaction():
            rows = execute(
                f"SELECT rowid, step, body {single} ORDER BY rowid LIMIT {2 * _BLOCK_SAMPLES}", (job_id,)
            ).fetchall()
            if rows:
                block = pack([(step, msgspec.json.decode(body, type=GpuSample)) for _, step, body in rows])
                execute("INSERT INTO sample_blocks (job, samples, body) VALUES (?, ?, ?)", (job_id, len(rows), block))
                execute(f"DELETE {single} AND rowid <= ?", (job_id, rows[-1][0]))

    def add_up_packed_samples(self) -> None:
        """Sum the utilisation of the jobs whose samples were packed before sums were kept. This happens once."""
        for (job_id,) in self._database.execute("SELECT job FROM utilisation WHERE samples IS NULL").fetchall():
            with self._database.transaction():
                sums = _sum_utilisation(sample for _, sample in self.samples(job_id))
                statement = "UPDATE utilisation SET samples = ?, busy = ?, last_at = ? WHERE job = ?"
                self._database.execute(statement, (*sums, job_id))

    def count(self, job_id: int) -> int:
        """Return the number of the job's samples and incidents."""
        packed = self._database.execute("SELECT total(samples) FROM sample_blocks WHERE job = ?", (job_id,))
        return int(packed.fetchone()[0]) + self._count_rows(job_id)

    def samples(self, job_id: int) -> Iterator[tuple[int, GpuSample]]:
        """Yield each sample with its step's number, oldest first. A long job has hundreds of thousands."""
        decoder = msgspec.json.Decoder(GpuSample)
        # One statement sees one state of the store, in which no sample is both in a block and in a row.
        query = (
            "SELECT * FROM (SELECT NULL, body FROM sample_blocks WHERE job = :job ORDER BY id) UNION ALL "
            f"SELECT * FROM (SELECT step, body FROM sightings WHERE job = :job AND NOT {IS_INCIDENT} ORDER BY rowid)"
        )
        for step, body in self._database.execute(query, {"job": job_id}):
            if step is None:
                yield from unpack(body)
            else:
                yield step, decoder.decode(body)

    def summarize_job(self, job_id: int) -> JobGpuHealth:
        execute = self._database.execute
        rows = execute("SELECT body FROM checkups WHERE job = ? ORDER BY rowid", (job_id,))
        health = JobGpuHealth([msgspec.json.decode(body, type=HealthResult) for (body,) in rows], UsageSummary())
        rows = execute(f"SELECT step, body FROM sightings WHERE job = ? AND {IS_INCIDENT} ORDER BY rowid", (job_id,))
        health.incidents = [(step, msgspec.json.decode(body, type=GpuIncident)) for step, body in rows]
        for step, sample in self.samples(job_id):
            health.total.add(sample)
            health.by_step.setdefault(step, UsageSummary()).add(sample)
        return health
