"""Whether a job has failed, and why."""

from stoker.worker.cancellation import JobCancellation
from stoker.workflow.model import Conclusion


class StepFailed(Exception):  # noqa: N818
    """The step failed, and its log already says why."""


def to_conclusion(cancelled: bool, failed: bool) -> Conclusion:
    if cancelled:
        return "cancelled"
    return "failure" if failed else "success"


class JobStatus:
    """The status of a running job, and the cause of its first failure."""

    def __init__(self, cancellation: JobCancellation) -> None:
        self.failed = False
        self.reason = ""
        self.machine_fault = False
        self.internal_error = False
        self.debug_shell_offered = False
        self._cancellation = cancellation

    def current(self) -> Conclusion:
        return to_conclusion(self._cancellation.requested(), self.failed)

    def fail(self, reason: str, machine_fault: bool, internal_error: bool = False) -> None:
        """Mark the job as failed. Only the first failure is reported."""
        if not self.failed:
            self.failed = True
            self.reason = reason
            self.machine_fault = machine_fault
            self.internal_error = internal_error
