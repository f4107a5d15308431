"""Stored records as `--json` and the API show them. Keys are added here, and never renamed."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stoker.gpu.usage import Usage
from stoker.store.history.artifacts import ArtifactRecord
from stoker.store.history.gpu_health import JobHealth
from stoker.store.history.records import JobRecord, RunRecord, StepRecord
from stoker.store.store import Store

if TYPE_CHECKING:
    from stoker.verdicts.findings import Cause


def picked(record: object, keys: str) -> dict[str, Any]:
    """Times are given in UTC, as in RFC 3339."""
    about = {key: getattr(record, key) for key in keys.split()}
    times = {key: value for key, value in about.items() if key.endswith("_at") and value is not None}
    return about | {
        key: time.strftime(f"%Y-%m-%dT%H:%M:%S.{int(value % 1 * 1000):03}Z", time.gmtime(value))
        for key, value in times.items()
    }


def of_job(job: JobRecord, causes: "Mapping[int, Cause]") -> dict[str, Any]:
    keys = "name matrix attempt status conclusion reason outputs timed_out machine_fault machine gpus boards hardware"
    about = {"id": job.path, "job_id": job.id} | picked(job, f"{keys} queued_at started_at finished_at")
    if cause := causes.get(job.id):
        about["likely_cause"] = {"kind": cause.kind, "sentence": cause.sentence}
    about |= picked(job, "environment awaits_approval approved_by internal_error")
    return about | {"runs_on": job.labels, "continued_on_error": job.forgiven}


def of_run(store: Store, run: RunRecord, causes: "Mapping[int, Cause]") -> dict[str, Any]:
    jobs = {"jobs": store.runs.jobs(run.id), "retried": store.runs.retried(run)}
    keys = "id workflow file title project number attempt event ref branch sha actor status conclusion reason"
    return picked(run, f"{keys} created_at finished_at") | {
        key: [of_job(job, causes) for job in tries] for key, tries in jobs.items()
    }


def of_step(step: StepRecord) -> dict[str, Any]:
    return picked(step, "number name outcome conclusion summary started_at finished_at")


def of_artifact(artifact: ArtifactRecord) -> dict[str, Any]:
    return picked(artifact, "id name size digest expires_at")


def _of_usage(usage: Usage | None) -> dict[str, Any] | None:
    keys = ("samples", "peak_memory", "peak_watts", "peak_celsius", "idle", "throttled")
    return {key: getattr(usage, key) for key in keys} if usage and usage.samples else None


def _of_health(health: JobHealth) -> dict[str, Any]:
    checks = [
        {"card": one.gpu}
        | {key: getattr(one, key) for key in ("board", "result", "seconds", "free_memory", "verified_memory")}
        | {"findings": [{"check": f.check, "level": f.level, "message": f.message} for f in one.findings]}
        for one in health.checkups
    ]
    incidents = [
        {"step": step, "card": one.gpu} | {key: getattr(one, key) for key in ("cause", "code", "message")}
        for step, one in health.incidents
    ]
    return {"checks": checks, "incidents": incidents, "gpu_usage": _of_usage(health.total)}


def of_job_in_full(store: Store, job: JobRecord, causes: "Mapping[int, Cause]") -> dict[str, Any]:
    health = store.health.of_job(job.id)
    steps = [
        of_step(step) | {"gpu_usage": _of_usage(health.by_step.get(step.number))} for step in store.runs.steps(job.id)
    ]
    keys = ("step", "level", "message", "title", "file", "line", "end_line", "column", "end_column")
    annotations = [{key: getattr(one, key) for key in keys} for one in store.runs.annotations(job.id)]
    return (
        of_job(job, causes)
        | {"steps": steps, "annotations": annotations, "identity": job.identity}
        | _of_health(health)
    )
