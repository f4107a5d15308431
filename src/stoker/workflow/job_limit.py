"""Limits the jobs of one run. Matrices multiply through workflow calls, so four small files could ask for billions."""

from stoker.expressions.evaluator import ExpressionScope
from stoker.workflow import legs
from stoker.workflow.evaluation import EvaluationError
from stoker.workflow.loader import MAX_JOBS
from stoker.workflow.model import JobDefinition, Workflow


class JobCountLimit:
    """Counts the jobs that a run may still add.

    Once the limit is exceeded, every further matrix and call is refused before any work is done on it.
    """

    def __init__(self) -> None:
        self._remaining = MAX_JOBS

    def _consume(self, job: JobDefinition, count: int) -> None:
        self._remaining -= count
        if self._remaining < 0:
            message = f"the run has more than {MAX_JOBS:,} jobs, with its matrices and calls"
            raise EvaluationError(job.at, message, "split the workflow")

    def expand(self, job: JobDefinition, scope: ExpressionScope) -> legs.ExpandedJob:
        """Expand a job's matrix, and count its additional legs."""
        self._consume(job, 0)
        expansion = legs.expand(job, scope)
        self._consume(job, max(0, len(expansion.legs) - 1))
        return expansion

    def count_call(self, job: JobDefinition, callee: Workflow) -> None:
        """Count the jobs of a called workflow."""
        self._consume(job, len(callee.jobs))
