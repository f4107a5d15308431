"""The steps that the runner adds to a job, such as "Initialize containers"."""

from collections.abc import Iterator
from contextlib import contextmanager

from stoker.errors import MachineError, StokerError
from stoker.log import get_logger
from stoker.protocol.events import StepFinished, StepStarted
from stoker.worker.cancellation import Interrupted
from stoker.worker.output.step_log import StepLog
from stoker.worker.state import JobState
from stoker.worker.status import StepFailed
from stoker.workflow.model import Conclusion

_logger = get_logger(__name__)


@contextmanager
def runner_step(job: JobState, name: str) -> Iterator[StepLog]:
    """Report the block as a step. An error in it fails the job, and is raised again as StepFailed."""
    log = job.log.for_next_step()
    _logger.debug("job %s: step %d started: %s", job.spec.job.id, log.number, name)
    job.recorder.step_started(log.number)
    job.connection.emit(StepStarted(log.number, name))
    outcome: Conclusion = "failure"
    try:
        yield log
        outcome = "success"
    except Interrupted:
        outcome = "cancelled"
        raise
    except StokerError as error:
        log.annotate("error", str(error))
        job.status.fail(log.last_error, isinstance(error, MachineError))
        raise StepFailed from None
    finally:
        if outcome != "success":
            job.recorder.step_stopped_job(log.number)
        _logger.debug("job %s: step %d ended with %s: %s", job.spec.job.id, log.number, outcome, name)
        job.connection.emit(StepFinished(log.number, name, outcome, outcome))
