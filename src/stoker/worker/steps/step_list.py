"""The state of one list of steps: a job's own, or those of one use of a composite action."""

from collections.abc import Callable

from stoker.errors import StokerError
from stoker.expressions.evaluator import ExpressionScope
from stoker.expressions.values import CaseSensitiveDict, ExpressionError, Value, to_text
from stoker.worker.executors.base import Executor
from stoker.worker.files.globs import refuse_relative_parts
from stoker.worker.state import JobState
from stoker.worker.status import to_conclusion
from stoker.workflow.evaluation import status_functions
from stoker.workflow.model import Conclusion, FileOrigin

_FOLLOW = "--follow-symbolic-links"
_STATUS_FUNCTIONS = {
    (status, cancelled): status_functions(status == "success", status == "failure", cancelled or status == "cancelled")
    for status in ("success", "failure", "cancelled")
    for cancelled in (False, True)
}


class StepListState:
    """The status and the contexts that the steps of one list share."""

    def __init__(
        self, job: JobState, executor: Executor, file: str, origin: FileOrigin, cancelled: Callable[[], bool]
    ) -> None:
        self.job = job
        self.executor = executor
        self.file = file
        self.origin = origin
        self.cancelled = cancelled
        self.failed = job.status.failed
        self.steps: dict[str, Value] = {}
        self.contexts: dict[str, Value] = {}
        self.github: dict[str, Value] = {}
        self.env: dict[str, str] = {}
        """The calling step's `env`, which overrides what is written to GITHUB_ENV."""
        self.depth = 0
        """How many composite actions enclose these steps."""

    def status(self) -> Conclusion:
        return to_conclusion(self.cancelled(), self.failed)

    def scope(self, env: dict[str, str], github: dict[str, Value], status: Conclusion | None = None) -> ExpressionScope:
        """Return the scope for a step's expressions.

        In a composite action `success()` and `failure()` refer to the action, and `cancelled()` to the job.
        """
        job, status = self.job, status or self.status()
        contexts = job.contexts.values | self.contexts
        contexts["github"] = contexts["github"] | self.github | github
        if self.depth:
            contexts["github"]["action_status"] = status
        contexts["job"] = job.contexts.job | {"status": job.status.current()}
        contexts["env"] = CaseSensitiveDict(job.env.workflow | self.env | env)
        contexts["steps"] = self.steps
        functions = _STATUS_FUNCTIONS[status, job.cancellation.requested()]
        return ExpressionScope(contexts, functions | {"hashFiles": self._hash_files})

    def _hash_files(self, *patterns: Value) -> str:
        """Evaluate `hashFiles()`."""
        lines = [line.strip() for pattern in patterns for line in to_text(pattern).split("\n")]
        follow = lines[0].lower() == _FOLLOW
        if lines[0].startswith("--") and not follow:
            raise ExpressionError(f"hashFiles() has no option '{lines[0]}'", hint=f"its only option is {_FOLLOW}")
        try:
            refuse_relative_parts(lines)
            return self.executor.files.hash_files(lines[1:] if follow else lines, follow)
        except StokerError as error:
            raise ExpressionError(f"hashFiles(): {error.message}", hint=error.hint) from None
        except OSError as error:
            raise ExpressionError(f"hashFiles() cannot read {error.filename}: {error.strerror}") from None
