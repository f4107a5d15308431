"""`--reuse`: takes the outputs and artifacts of needed jobs from an earlier run, in place of running them."""

import time

from stoker.engine.request import RunRequest
from stoker.errors import StokerError
from stoker.store.history.records import JobRecord
from stoker.store.store import Store
from stoker.workflow.model import Workflow


def reusable_jobs(store: Store, request: RunRequest, workflow: Workflow) -> list[JobRecord]:
    """Return the jobs that passed in the run to reuse, apart from those that the request names."""
    jobs = store.runs.jobs(request.reuse) if request.reuse else []
    return [job for job in jobs if job.conclusion == "success" and not request.selection.names(workflow, job.path)]


def check_reuse(store: Store, request: RunRequest, workflow: Workflow) -> None:
    """Raise StokerError unless the run to reuse has a result for every job that the named ones need."""
    earlier = store.runs.get(request.reuse)
    if earlier.on_github_runners:
        message = f"--reuse: run {earlier.id} ran on GitHub's runners, so GitHub has its outputs and artifacts"
        raise StokerError(message, "name a run of 'stoker run', or leave --reuse out")
    if (earlier.project, earlier.file) != (request.project, workflow.file):
        other = earlier.file if earlier.project == request.project else earlier.project
        raise StokerError(f"--reuse: run {earlier.id} is of {other}", f"name a run of {workflow.file}")
    jobs = store.runs.jobs(earlier.id)
    for path in request.selection.needed_paths(workflow):
        legs = [job for job in jobs if job.is_selected_by(path, ()) and not job.copy]
        if not any(job.conclusion in ("success", "skipped") for job in legs):
            problem = "has not passed" if legs else "did not run"
            hint = "name another run, or leave --reuse out"
            raise StokerError(f"--reuse: the needed job '{path}' {problem} in run {earlier.id}", hint)


def copy_job(store: Store, earlier: JobRecord, job: JobRecord) -> None:
    """Complete `job` with the result of the earlier run's. It has no start time, since it used no machine."""
    job.status, job.conclusion, job.outputs = "completed", "success", earlier.outputs
    job.reason, job.finished_at = f"it was taken from run {earlier.run}", time.time()
    store.runs.save_job(job)
    store.artifacts.share(earlier, job)
