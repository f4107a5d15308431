"""Finds what a job ran with when its steps have ended, masks it, and sends it to the engine."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

import stoker
from stoker.containers.job_scope import USAGE_FILE, ContainerScope
from stoker.installed.clones import find_clones
from stoker.installed.file_readers import LocalReader
from stoker.installed.model import Installation
from stoker.installed.search import operating_system
from stoker.log import get_logger
from stoker.protocol.events import EnvironmentRecorded
from stoker.results.environment import Environment, Inventory
from stoker.wording import one_line
from stoker.worker.cancellation import JobCancellation
from stoker.worker.connection import EngineConnection
from stoker.worker.executors.base import Executor
from stoker.worker.recording.recorder import JobRecorder
from stoker.worker.state import JobState
from stoker.worker.workspace import JobFolders

_TIME_LIMIT = 20.0
"""The seconds after which the job ends without its record, as when a folder on PATH is on a server that hangs."""
_MAX_NAMES = 2000
"""An inventory with more names is left out, since a part of it would make the rest look removed."""
_MAX_LENGTH = 200

_logger = get_logger(__name__)


class RecordedJob(Struct, frozen=True):
    """A job whose steps have ended, whether Stoker or GitHub's runner ran them."""

    recorder: JobRecorder
    folders: JobFolders
    connection: EngineConnection
    commit: str
    image_digests: dict[str, str]
    has_passed: bool
    find_installed: Callable[[], list[Installation]]
    on_host: Callable[[str], str] = str
    """Translates a path that the steps saw."""


def _find_system() -> Installation:
    system = {"Linux": os.uname().release, "OS": operating_system(LocalReader()), "Stoker": stoker.__version__}
    return Installation("system", {name: version for name, version in system.items() if version})


def _find_commits(job: RecordedJob) -> list[Installation]:
    recorder = job.recorder
    for clone in find_clones(LocalReader(), os.path.realpath(job.folders.workspace)):
        if clone.folder not in recorder.checkout_folders:
            recorder.note_commit("checkout", clone.repository, os.path.basename(clone.folder), clone.commit)
    return [Installation(kind, commits) for kind, commits in recorder.commits.items()]


def _find_containers(job: RecordedJob) -> Iterator[Installation]:
    """Yield the job's images, and what the containers that its steps started hold."""
    has_used_any = os.path.exists(f"{job.folders.containers}/{USAGE_FILE}")
    if not (has_used_any and (scope := ContainerScope.load(job.folders.containers))):
        yield Installation("image", job.image_digests)
        return
    from stoker.containers.usage import ContainerUsage, repository_of

    usage = ContainerUsage(scope)
    usage.finish()
    own_commit = job.commit[:7]  # an image that is named after it was built from it
    yield Installation("image", {name: digest for name, digest in usage.images.items() if own_commit not in name})
    by_place = {f"the {repository_of(image)} container": found for image, found in sorted(usage.installed.items())}
    for place, installed in by_place.items():
        yield from (replace(found, place=place, chosen_by="") for found in installed)


def _masked(job: RecordedJob, texts: list[str]) -> list[str]:
    """Make texts short and safe to show. Nearly all are so already, which one search of them all can tell."""
    joined = " ".join(texts)
    if not joined.isprintable() or job.connection.masker.text(joined) != joined:
        texts = [one_line(job.connection.masker.text(text)) for text in texts]
    return [text[:_MAX_LENGTH] for text in texts]


def _to_inventory(job: RecordedJob, found: Installation) -> Inventory:
    """Mask an installation, and replace its times with the numbers of steps, which are the same in every job."""
    names, (place, *values) = _masked(job, list(found.versions)), _masked(job, [found.place, *found.versions.values()])
    if found.kind == "package":
        names = [name.replace("_", "-").replace(".", "-").lower() for name in names]
    versions: dict[str, str] = {}
    steps: dict[str, int] = {}
    for written, name, version in zip(found.versions, names, values, strict=True):
        if name not in versions:
            versions[name] = version
            if written in found.installed_at and (step := job.recorder.step_at(found.installed_at[written])):
                steps[name] = step
    spellings = {found.chosen_by, job.on_host(found.chosen_by)} if found.chosen_by else set()
    return Inventory(found.kind, versions, place, job.recorder.step_that_chose(spellings), steps)


def _find_environment(job: RecordedJob) -> Environment:
    found = [_find_system(), *_find_commits(job), *_find_containers(job)]
    with suppress(OSError):
        found += job.find_installed()
    inventories = (_to_inventory(job, one) for one in found if len(one.versions) <= _MAX_NAMES)
    stopped_in_step = job.recorder.stopped_in_step
    if stopped_in_step is None and not job.has_passed:
        stopped_in_step = job.recorder.step_at(time.time())
    return Environment(tuple(inventories), stopped_in_step)


def send_environment(job: RecordedJob, cancellation: JobCancellation) -> None:
    """Send the job's record, unless it has been sent."""
    if job.recorder.is_reported or cancellation.forced():
        return
    job.recorder.is_reported = True
    found: list[Environment] = []

    def find() -> None:
        try:
            found.append(_find_environment(job))
        except Exception as error:  # the job's own result matters more
            _logger.debug("the job's environment is not recorded: %r", error)

    began = time.monotonic()
    thread = threading.Thread(target=find, daemon=True)
    thread.start()
    while thread.is_alive() and time.monotonic() < began + _TIME_LIMIT and not cancellation.forced():
        thread.join(0.1)
    if found:
        job.connection.emit(EnvironmentRecorded(found[0]))
        _logger.debug("the job has recorded its environment in %.6f s", time.monotonic() - began)


def report_environment(job: JobState, executor: Executor | None) -> None:
    """Send the record of one of Stoker's own jobs. `executor` is None if it did not start, or has stopped."""
    if (origin := job.spec.origin).repository:
        job.recorder.note_commit("workflow", origin.repository, "", origin.ref)
    recorded = RecordedJob(
        job.recorder,
        job.folders,
        job.connection,
        job.contexts.github["sha"],
        job.spec.image_digests,
        job.status.current() == "success",
        executor.find_installed if executor else list,
        executor.files.on_host if executor else str,
    )
    send_environment(recorded, job.cancellation)
