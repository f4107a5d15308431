"""Writes the commands that would settle a verdict, with placeholders for what is not known."""

import shlex

from stoker.results.failure import JobFailure
from stoker.results.model import JobObservation
from stoker.verdicts.explanations import join_names, short_commit

DEFAULT_SWEEP_REPEAT = 30
"""Enough tries to show, with 95% probability, a fault that occurs once in ten."""


def matrix_flags(values: tuple[str, ...]) -> list[str]:
    return [word for value in values for word in ("--matrix", value)]


def _leg_flags(job: JobObservation, failure: JobFailure | None) -> list[str]:
    matrix, flags = (failure.matrix, failure.flags) if failure else ((), ())
    return ["--job", job.job_key or "ID", *matrix_flags(matrix), *flags]


def sweep_command(job: JobObservation, failure: JobFailure | None, repeat: int = DEFAULT_SWEEP_REPEAT) -> str:
    return shlex.join(["stoker", "sweep", job.workflow or "FILE", *_leg_flags(job, failure), "--repeat", str(repeat)])


def explain_placeholders(job: JobObservation) -> str:
    """Return a sentence on what to fill in, for a job that was stored without its workflow or its id."""
    blanks = {"FILE with the path of the job's workflow": job.workflow, "ID with the job's id": job.job_key}
    unknown = [words for words, value in blanks.items() if not value]
    return f"In the command, replace {join_names(unknown)}." if unknown else ""


def bisect_line(file: str, good: str, bad: str, flags: list[str]) -> str:
    return shlex.join(["stoker", "bisect", file, "--good", short_commit(good), "--bad", short_commit(bad), *flags])


def bisect_command(job: JobObservation, failure: JobFailure | None, good: str, bad: str, test: str = "") -> str:
    return bisect_line(job.workflow or "FILE", good, bad, _leg_flags(job, failure) + (["--test", test] if test else []))
