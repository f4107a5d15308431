"""Starts the container of a fork's job, if the job asks for nothing that it may not have, and removes it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from stoker.errors import StokerError
from stoker.expressions.evaluator import Scope
from stoker.reports import detection
from stoker.worker.containers import definitions
from stoker.worker.containers.definitions import Definition
from stoker.worker.containers.images import Images
from stoker.worker.containers.lifetime import runner_step
from stoker.worker.containers.runtime import Runtime
from stoker.worker.forks.container import SealedContainer
from stoker.worker.forks.refusals import refusal
from stoker.worker.running import Interrupted
from stoker.worker.state import JobState
from stoker.workflow.evaluation import mapping_of, value_of

_SECOND = 1_000_000_000


def _written(job: JobState, scope: Scope) -> Definition | None:
    """The job's own `container:`. Expressions may give any part of it, so only its value can be judged."""
    node, services, settings = job.spec.job.container, job.spec.job.services, job.spec.containers
    if services and any(definitions.read(one, services.at, True) for one in mapping_of(services, scope).values()):
        raise refusal("services")
    if not node or not (own := definitions.read(value_of(node, scope), node.at, is_service=False)):
        return None
    if own.options or own.ports or own.login:
        raise refusal("options, volumes, ports or credentials for its container")
    is_listed = not replace(settings, images=dict.fromkeys(settings.images, "")).image_for(own.image)
    if not is_listed and own.image != (job.spec.runner.entry.image or "").removeprefix("docker://"):
        raise refusal(f"the image {own.image}", "the operator can allow it under [containers.images]")
    return own


def _may_matter(path: Path) -> bool:
    """A report, or what tells one from a committed file."""
    if path.parent.name == ".git":
        return path.name in ("index", "config")
    return detection.may_be_report(path.name) and detection.FOREIGN_FOLDERS.isdisjoint(path.parts[4:])


def _fetch_reports(job: JobState, container: SealedContainer) -> None:
    """Into the host's workspace, which has been empty until now."""
    job.began -= job.began % _SECOND  # an archive keeps whole seconds
    try:
        container.transfer.fetch_tree(
            Path(container.paths.workspace), job.layout.workspace, _may_matter, ["-type", "f"]
        )
    except (StokerError, OSError) as error:
        job.log.annotate("warning", f"The job's reports could not be collected: {error}")


@contextmanager
def sealed_container(job: JobState, scope: Scope) -> Iterator[None]:
    """In a pool that is set aside for forks, a job that names no image needs none."""
    written, implied = _written(job, scope), job.spec.runner.entry.image
    if not (own := written or (implied and Definition(implied.removeprefix("docker://")))):
        yield
        return
    with runner_step(job, "Initialize containers") as log:
        runtime = Runtime.of(job, mounts_home=True)
        own = replace(own, image=Images(runtime, log, job.cancellation.requested).get(own.image))
        runtime.create_network(log)
        job.container = job.sealed = SealedContainer(runtime, log, own, implied=not written)
        job.about |= {"container": {"network": runtime.network, "id": job.sealed.id}, "services": {}}
        log.say(f"A fork's job runs in {own.image}, as container {job.sealed.id[:12]}, which has no mounts")
    yield
    if not job.cancellation.forced():  # otherwise, and after an error, the guardian removes it
        with suppress(Interrupted), runner_step(job, "Stop containers"):
            _fetch_reports(job, job.sealed)
            runtime.remove_all()
