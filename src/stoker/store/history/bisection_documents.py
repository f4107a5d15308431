"""A bisection as `stoker bisect --json` and the API show it."""

from typing import Literal

from msgspec import Struct

from stoker.results.environment import EnvironmentChange
from stoker.store.results.bisections import BisectionRecord, BisectionResult, TryOutcome, Verdict
from stoker.store.store import Store
from stoker.wording import timestamp


class TryDocument(Struct, frozen=True):
    commit: str
    run: int | None
    job: int | None
    machine: str
    gpus: tuple[str, ...]
    outcome: TryOutcome
    value: float | None
    unit: str
    reason: str


class BisectionDocument(Struct, frozen=True, kw_only=True):
    id: int
    status: Literal["in_progress", "completed"]
    verdict: Verdict
    commit: str | None
    candidates: tuple[str, ...]
    confidence: float
    tries: int
    """How many times the job was executed."""
    sentence: str
    environment: tuple[EnvironmentChange, ...]
    project: str
    file: str
    job: str
    test: str | None
    benchmark: str | None
    good: str
    bad: str
    gpu_seconds: float
    created_at: str | None
    runs: list[TryDocument]


def bisection_document(store: Store, record: BisectionRecord) -> BisectionDocument:
    tries, result = store.bisections.tries(record), record.result or BisectionResult("unsure", "It has not ended yet.")
    runs = [
        TryDocument(
            commit=one.sha,
            run=one.run or None,
            job=one.job or None,
            machine=one.place.machine if one.place else "",
            gpus=one.place.gpus if one.place else (),
            outcome=one.outcome,
            value=one.value,
            unit=one.unit,
            reason=one.reason,
        )
        for one in tries
    ]
    return BisectionDocument(
        id=record.id,
        status="completed" if record.result else "in_progress",
        verdict=result.verdict,
        commit=result.commit,
        candidates=result.candidates,
        confidence=min(result.confidence, 1),
        tries=sum(one.executions for one in tries),
        sentence=result.sentence,
        environment=result.environment,
        project=record.project,
        file=record.file,
        job=record.job,
        test=record.test or None,
        benchmark=record.benchmark or None,
        good=record.good,
        bad=record.bad,
        gpu_seconds=sum(one.gpu_seconds for one in tries),
        created_at=timestamp(record.created_at),
        runs=runs,
    )
