"""Chooses the executor for a job. Container code is imported only for a job that needs it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from stoker.log import get_logger
from stoker.worker.executors.base import Executor
from stoker.worker.executors.host import HostExecutor
from stoker.worker.state import JobState

_logger = get_logger(__name__)


def _choose(job: JobState) -> AbstractContextManager[Executor]:
    spec = job.spec
    host = HostExecutor(job.folders, job.env, job.containers, spec.runner.entry.cancel_grace)
    if not (spec.job.container or spec.job.services or spec.runner.entry.image):
        return nullcontext(host)
    if spec.options.in_image:  # the pool has already started the worker in the job's image
        from stoker.worker.executors.in_image import prepare_image

        prepare_image(job)
        return nullcontext(host)
    if spec.untrusted:
        from stoker.worker.executors.isolated import start_isolated

        return start_isolated(job, host)
    from stoker.worker.executors.container import start_containers

    return start_containers(job, host)


@contextmanager
def start_executor(job: JobState) -> Iterator[Executor]:
    """Start the job's executor, and stop it after the block. Raise StepFailed or Interrupted if it does not start."""
    with _choose(job) as executor:
        _logger.debug("job %s: started %s", job.spec.job.id, type(executor).__name__)
        try:
            yield executor
        finally:
            _logger.debug("job %s: stopping %s", job.spec.job.id, type(executor).__name__)
