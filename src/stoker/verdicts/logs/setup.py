"""Tells the failures of a job's set-up, which a sweep would only repeat, from those of its work."""

import re

from stoker.results.failure import JobFailure
from stoker.results.model import JobObservation
from stoker.wording import one_line

_SETS_UP = re.compile(
    r"\b(check ?out|clone|fetch|pull|download|restore|(pre|re)?install|set[ -]?up|initiali[sz]e|prepare|log ?in"
    r"|configure|build|compile|dependencies|deps|requirements|venv|(uv|submodule) (sync|update))",
    re.IGNORECASE,
)
_DOES_WORK = re.compile(r"(?<![a-z])(tests?|testing|bench|benchmarks?|train)(?![a-z])", re.IGNORECASE)
_ONLY_INSTALLS = re.compile(r"Run [^&;|]*\binstall\b[^&;|]*$|(install|download|set ?up)\b(?!.*(\band\b|&))", re.I)
"""Such a name may still mention tests, as "Install test tools" does."""


def does_work(step_name: str) -> bool:
    """Return whether a step's name mentions tests, benchmarks or training."""
    return bool(_DOES_WORK.search(step_name))


def sets_up(step_name: str) -> bool:
    """Return whether a step's name says that it only prepares the job."""
    if _ONLY_INSTALLS.match(step_name):
        return True
    return bool(_SETS_UP.search(step_name)) and not does_work(step_name)


def step_advice(step_name: str) -> str:
    """Return the advice for a set-up failure of no known kind."""
    if not step_name:
        return "It failed outside its steps. Fix that error, and run the job again."
    return f"Fix the step '{one_line(step_name)}', or run the job again if that error is temporary."


def setup_advice(job: JobObservation, failure: JobFailure | None, has_failed_tests: bool) -> str:
    """Return what to do if the job's set-up failed, or else an empty string.

    Without a `failure`, as for a job that was imported, only the name of the failed step can tell.
    """
    if failure:
        return failure.advice
    return step_advice(job.failed_step) if sets_up(job.failed_step) and not has_failed_tests else ""
