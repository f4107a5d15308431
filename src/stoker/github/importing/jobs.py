"""Interprets GitHub's list of a run's jobs: which of them ran, and which uploaded an artifact. No I/O."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from stoker.github.importing.actions import GitHubArtifact, GitHubJob, GitHubRun, GitHubStep
from stoker.github.importing.runners import hardware_labels, is_hosted
from stoker.results.model import JobObservation
from stoker.store.results.imports import RunnerUse

_CONCLUSIONS = {"success": "success", "failure": "failure", "timed_out": "failure"}
_UPLOAD_STEP = re.compile(r"upload|artifact|archive|publish|save|store", re.I)
_COLLECTING_JOB = re.compile(r"merge|collect|combine|gather|aggregate|summar|report|publish", re.I)
_DATE_ID_OR_COMMIT = re.compile(r"(?<![a-z0-9])(?:\d{4}-\d\d-\d\d|\d{5,}|(?=[a-f]*\d)[\da-f]{7,})(?![a-z0-9])")
_SHORTEST_TIMEOUT = timedelta(minutes=1)
_STEP_SLACK = timedelta(seconds=1)
"""GitHub truncates times to whole seconds."""


def executed_jobs(jobs: Iterable[GitHubJob]) -> list[GitHubJob]:
    """Return the jobs that a runner ran, each once.

    A partial re-run lists the jobs that it keeps again, with new ids and the old times.
    """
    first_attempts: dict[tuple[str, datetime, datetime | None], int] = {}
    executed = []
    for job in sorted(jobs, key=lambda job: (job.run_attempt, job.id)):
        first_attempt = first_attempts.setdefault((job.name, job.started_at, job.completed_at), job.run_attempt)
        if job.run_attempt == first_attempt and job.runner_name and job.conclusion not in (None, "skipped"):
            executed.append(job)
    return executed


def may_have_timed_out(job: GitHubJob) -> bool:
    duration = (job.completed_at or job.started_at) - job.started_at
    return job.conclusion == "cancelled" and duration >= _SHORTEST_TIMEOUT


def _qualified_branch(run: GitHubRun) -> str:
    """Return the run's branch. A fork's gets its owner as a prefix, since a fork's `main` is not the project's."""
    head = run.head_repository.full_name if run.head_repository else "fork"
    if not run.head_branch or head == run.repository.full_name:
        return run.head_branch or ""
    return f"{head.partition('/')[0]}:{run.head_branch}"


def source_id(job: GitHubJob) -> str:
    """Return the key under which the job's observation is stored."""
    return f"github:{job.id}"


def _base_observation(project: str, run: GitHubRun, source: str, time: datetime) -> JobObservation:
    return JobObservation(
        project=project,
        source=source,
        workflow=run.path.partition("@")[0],
        run=str(run.id),
        title=run.display_title or "",
        author=(run.head_commit and run.head_commit.author and run.head_commit.author.name) or "",
        commit=run.head_sha,
        commit_time=run.head_commit.timestamp.timestamp() if run.head_commit else 0,
        branch=_qualified_branch(run),
        time=time.timestamp(),
        url=run.html_url,
    )


def job_observation(project: str, run: GitHubRun, job: GitHubJob, timed_out: bool) -> JobObservation:
    """Return the job's observation without its machine, which depends on the other jobs' runners."""
    observation = _base_observation(project, run, source_id(job), job.started_at)
    observation.job = job.name
    observation.attempt = job.run_attempt
    observation.url = job.html_url or observation.url
    observation.hardware = hardware_labels(run, job)
    observation.conclusion = "failure" if timed_out else _CONCLUSIONS.get(job.conclusion or "", "cancelled")
    if observation.conclusion == "failure":
        failed_steps = (step.name for step in job.steps if step.conclusion not in ("success", "skipped"))
        observation.failed_step = next(failed_steps, "")
    return observation


def runner_use(run: GitHubRun, job: GitHubJob) -> RunnerUse:
    """Return the job's runner and times. A label that holds the run's id is masked, so that all runs share it."""
    labels = [label.replace(str(run.id), "*") for label in job.labels]
    waited = max(0, (job.started_at - job.created_at).total_seconds()) if job.created_at else None
    seconds = ((job.completed_at or job.started_at) - job.started_at).total_seconds()
    return RunnerUse(job.runner_name or "", is_hosted(job), labels, waited, max(0, seconds))


def name_pattern(artifact: GitHubArtifact) -> str:
    """Return the artifact's name with `*` for any id, date or commit.

    Short numbers stay, since they may distinguish shards or hardware.
    """
    return _DATE_ID_OR_COMMIT.sub("*", artifact.name.lower())


def artifact_observation(
    project: str, run: GitHubRun, artifact: GitHubArtifact, jobs: Sequence[GitHubJob]
) -> JobObservation:
    """Return an observation for the reports in an artifact whose job is unknown. It has no machine or conclusion."""
    time = artifact.created_at or run.created_at
    observation = _base_observation(project, run, f"github-artifact:{artifact.id}", time)
    observation.job = f"artifact {name_pattern(artifact)}"
    possible_hardware = {hardware_labels(run, job) for job in jobs if _was_running(job, time)}
    # Different hardware must not share a series, so in doubt the artifact gets one of its own.
    observation.hardware = possible_hardware.pop() if len(possible_hardware) == 1 else observation.job
    return observation


def _words(*texts: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", " ".join(texts).lower()))


def _was_running(job_or_step: GitHubJob | GitHubStep, time: datetime, slack: timedelta = timedelta()) -> bool:
    start, end = job_or_step.started_at, job_or_step.completed_at
    return bool(start and end and start - slack <= time <= end + slack)


def _was_uploading(job: GitHubJob, time: datetime) -> bool:
    upload_steps = (step for step in job.steps if step.conclusion != "skipped" and _UPLOAD_STEP.search(step.name))
    return any(_was_running(step, time, _STEP_SLACK) for step in upload_steps)


def _is_named_by(job: GitHubJob, words: set[str]) -> bool:
    """Return whether the words hold the job's runner, or its matrix values, or its whole name if it has no matrix."""
    matrix_values = re.search(r"\((.+)\)", job.name)
    names = (_words(job.runner_name or ""), _words(matrix_values[1] if matrix_values else job.name))
    return any(name and name <= words for name in names)


def find_uploader(artifact: GitHubArtifact, jobs: Sequence[GitHubJob]) -> GitHubJob | None:
    """Work out which job uploaded an artifact. In doubt return None: a wrong guess would blame the wrong machine."""
    words, time = _words(artifact.name), artifact.created_at
    for job in jobs:
        if str(job.id) in words:
            return job
    if time is None:
        return None
    running = [job for job in jobs if _was_running(job, time)]
    if len(running) == 1:
        return running[0]
    uploading = [job for job in running if _was_uploading(job, time)]
    named = [job for job in running if _is_named_by(job, words)]
    candidate_ids = {job.id for job in (*uploading, *named)}
    shared_words = {job.id: words & _words(job.name, job.runner_name or "", *job.labels) for job in running}
    for job in uploading or named:
        if all(shared_words[job.id] > shared_words[other_id] for other_id in candidate_ids - {job.id}):
            return job
    return None


def _name_without_matrix(job: GitHubJob) -> str:
    return job.name.partition(" (")[0]


def jobs_collected_by(job: GitHubJob, jobs: Sequence[GitHubJob]) -> list[GitHubJob]:
    """Return the jobs whose reports this job may have uploaded again.

    Between any other jobs, equal files count as separate results.
    """
    if not (is_hosted(job) or _COLLECTING_JOB.search(job.name)):
        return []
    earlier = (other for other in jobs if other.completed_at and other.completed_at <= job.started_at)
    return [other for other in earlier if _name_without_matrix(other) != _name_without_matrix(job)]
