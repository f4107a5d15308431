"""Runs the steps of a fork's job in a container that shares no folder with the host."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.errors import StokerError
from stoker.reports import detection
from stoker.worker import process
from stoker.worker.cancellation import Interrupted
from stoker.worker.executors.base import Executor
from stoker.worker.executors.container import ContainerExecutor, MountedFiles
from stoker.worker.files import globs
from stoker.worker.job_command.in_container import ContainerCalls
from stoker.worker.job_command.relay import CallRelay
from stoker.worker.job_containers import definitions
from stoker.worker.job_containers.images import ImageProvider
from stoker.worker.job_containers.isolated_container import IsolatedContainer
from stoker.worker.process import StepCommand
from stoker.worker.state import JobState
from stoker.worker.steps.setup_steps import runner_step

if TYPE_CHECKING:
    from stoker.worker.actions_toolkit.listener import ToolkitListener

_SECOND = 1_000_000_000


class CopiedFiles(MountedFiles):
    """The files of an isolated job. The worker sees only copies: the host's folders hold nothing that a step wrote."""

    _container: IsolatedContainer

    def _locate(self, path: Path) -> tuple[Path, None]:
        return Path(os.path.normpath(path)), None

    def readable(self, path: Path) -> Path:
        return self._container.copy_of(path)

    def provide(self, *tools: Path) -> None:
        self._container.transfer.send(*tools)

    @contextmanager
    def reading(
        self, patterns: list[globs.GlobPattern], follow: bool, keep_links: bool = False
    ) -> Iterator[globs.PathResolver]:
        """Copy only what the patterns select."""

        def resolve(root: Path) -> Path:
            copy, wanted = self._scratch_folder(stack) / "copy", partial(globs.selects, patterns)
            self._container.transfer.fetch_tree(root, copy, wanted, follow=follow, keep_links=keep_links)
            return copy

        with ExitStack() as stack:
            yield resolve

    @contextmanager
    def checking_out(self, folder: Path, clean: bool) -> Iterator[Path]:
        """Run git in a new folder, since a step could have made the repository's settings and hooks run anything."""
        target = self.resolve(".") / folder.relative_to(os.path.realpath(self._folders.workspace))
        with self.writing(target) as staged:
            yield staged
            if clean:
                self._container.run(["sh", "-c", 'cd "$0" && rm -rf ./* ./.[!.]* ./..?*', str(target)])

    def hash_files(self, lines: list[str], follow: bool) -> str:
        patterns = self.patterns(lines)
        with self.reading(patterns, follow) as resolve:
            return globs.hash_files(patterns, self.resolve("."), follow, resolve)


class IsolatedExecutor(ContainerExecutor):
    """The executor for a job of a fork's pull request."""

    is_isolated = True

    def run(self, command: StepCommand, readers: process.Readers) -> int:
        command.log.copy_of = self.files.readable
        return super().run(command, readers)

    def expose_services(self, listener: "ToolkitListener", node: str) -> str | None:
        """Listen on the gateway of the job's network, since a relay's socket would need a mount."""
        gateway = self._runtime.gateway()
        return listener.listen(gateway) if gateway else None


def _is_needed_for_reports(path: Path) -> bool:
    """Return whether a file may be a report, or is needed to tell a report from a committed file."""
    if path.parent.name == ".git":
        return path.name in ("index", "config")
    return detection.may_be_report(path.name) and detection.THIRD_PARTY_FOLDERS.isdisjoint(path.parts[4:])


def _fetch_reports(job: JobState, container: IsolatedContainer) -> None:
    """Copy possible reports into the host's workspace, which has been empty until now."""
    job.runner_files.started_ns -= job.runner_files.started_ns % _SECOND  # an archive keeps whole seconds
    workspace = Path(container.paths.workspace)
    try:
        container.transfer.fetch_tree(workspace, job.folders.workspace, _is_needed_for_reports, ["-type", "f"])
    except (StokerError, OSError) as error:
        job.log.annotate("warning", f"The job's reports could not be collected: {error}")


@contextmanager
def start_isolated(job: JobState, host: Executor) -> Iterator[Executor]:
    """Start the container of a fork's job, and remove it after the block.

    In a pool that is reserved for forks, a job that names no image needs none, and its steps run on `host`.
    """
    written = definitions.fork_container_definition(job.spec, job.scope())
    if not (own := written or definitions.runner_image_definition(job.spec.runner.entry.image)):
        yield host
        return
    with runner_step(job, "Initialize containers") as log:
        runtime = job.containers.get(mounts_home=True)
        own = replace(own, image=ImageProvider(runtime, log, job.cancellation.requested).get(own.image))
        runtime.create_network(log)
        container = IsolatedContainer(runtime, job.runner_files, log, own, implied=not written)
        job.contexts.job |= {"container": {"network": runtime.network, "id": container.id}, "services": {}}
        log.say(f"A fork's job runs in {own.image}, as container {container.id[:12]}, which has no mounts")
    files = CopiedFiles(job.folders, job.containers, container)
    calls = ContainerCalls(job.connection, job.folders, files)
    with closing(CallRelay(container.exec_prefix, container.client_env, calls.answer)):
        yield IsolatedExecutor(runtime, container, files)
    if not job.cancellation.forced():  # otherwise, and after an error, the supervisor removes it
        with suppress(Interrupted), runner_step(job, "Stop containers"):
            _fetch_reports(job, container)
            runtime.remove_all()
