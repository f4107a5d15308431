"""Runs steps in a container that mounts the job's folders, and starts the job's service containers."""

import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.containers.usage import container_reader
from stoker.errors import MachineError
from stoker.installed.model import Installation
from stoker.installed.search import find_installed
from stoker.transport import pipe_calls
from stoker.worker import process
from stoker.worker.cancellation import Interrupted
from stoker.worker.executors.base import SHELL_PROMPT, Executor, ProcessArguments, interactive_shell
from stoker.worker.executors.job_files import JobFiles
from stoker.worker.files import globs
from stoker.worker.job_command.in_container import ContainerCalls, calls_on_host
from stoker.worker.job_containers import definitions
from stoker.worker.job_containers.definitions import ContainerDefinition
from stoker.worker.job_containers.images import ImageProvider
from stoker.worker.job_containers.job_container import JobContainer
from stoker.worker.job_containers.lazy_runtime import LazyRuntime
from stoker.worker.job_containers.ports import HostPorts
from stoker.worker.job_containers.runtime import ContainerRuntime
from stoker.worker.job_containers.service_container import ServiceContainer
from stoker.worker.output.step_log import StepLog
from stoker.worker.process import StepCommand
from stoker.worker.state import JobState
from stoker.worker.status import StepFailed
from stoker.worker.steps.setup_steps import runner_step
from stoker.worker.workspace import JobFolders

if TYPE_CHECKING:
    from stoker.worker.actions_toolkit.listener import ToolkitListener


class MountedFiles(JobFiles):
    """The files of a job in a container. A path that no mount covers is copied out of it or into it."""

    def __init__(self, folders: JobFolders, containers: LazyRuntime, container: JobContainer) -> None:
        super().__init__(folders, containers)
        self._container = container

    def inside(self, value: str | Path) -> str:
        return self._container.paths.inside(value)

    def outside(self, path: str) -> Path | None:
        return self._container.paths.outside(path)

    def _locate(self, path: Path) -> tuple[Path, Path | None]:
        """Return the path with the container's links followed, and its path on the host if a mount covers it."""
        mounted = self.outside(str(path))
        if mounted and str(mounted) != os.path.realpath(mounted):
            path = Path(self._container.run(["readlink", "-f", str(path)]).stdout.removesuffix("\n") or path)
            mounted = self.outside(str(path))
        return path, mounted

    def _scratch_folder(self, stack: ExitStack) -> Path:
        return Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self._folders.root)))

    @contextmanager
    def reading(
        self, patterns: list[globs.GlobPattern], follow: bool, keep_links: bool = False
    ) -> Iterator[globs.PathResolver]:
        copies: dict[Path, Path] = {}

        def resolve(inner: Path) -> Path:
            path, mounted = self._locate(inner)
            if not mounted and path not in copies:
                folder = self._scratch_folder(stack)
                self._container.copy_out(str(path), folder)
                copies[path] = folder / path.name
            return mounted or copies[path]

        with ExitStack() as stack:
            yield resolve

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        path, mounted = self._locate(path)
        if mounted:
            yield mounted
            return
        with ExitStack() as stack:
            folder = self._scratch_folder(stack)
            staged = folder / path.name
            yield staged
            if staged.is_dir():
                self._container.copy_in(staged, str(path))
            elif staged.exists():
                self._container.copy_in(folder, str(path.parent))


class ContainerExecutor:
    """The executor for a job with a `container:`, or whose runner entry names an image."""

    has_host_programs = False
    is_isolated = False

    def __init__(self, runtime: ContainerRuntime, container: JobContainer, files: JobFiles) -> None:
        self.files = files
        self.default_env = container.defaults
        self._runtime = runtime
        self._container = container
        self._relay_address = ""
        self._relay_lock = threading.Lock()

    def run(self, command: StepCommand, readers: process.Readers) -> int:
        return self._container.execute(command, readers)

    def capture(
        self, argv: Sequence[str], env: Mapping[str, str] = {}, as_root: bool = False
    ) -> "subprocess.CompletedProcess[str]":
        return self._container.run(argv, env, user="0" if as_root else "")

    def find_installed(self) -> list[Installation]:
        container, env, folders = self._container, self._runtime.env, self._runtime.folders
        variables = container.variables | container.defaults | container.paths.all_inside(env.workflow)
        variables["PATH"] = ":".join([*map(container.inside, reversed(env.path)), variables.get("PATH", "")])
        workspace = container.paths.workspace
        others = {"~": container.inside(folders.home), "$RUNNER_TEMP": container.inside(folders.temp), "/tmp": "/tmp"}
        reader = container_reader(self._runtime.engine, container.id)
        return find_installed(reader, variables, [workspace, str(folders.workspace)], workspace, others)

    def prepare_script(self, shell: Sequence[str] | None, source: str) -> tuple[list[str], str]:
        return list(shell or (self._container.default_shell, "-e", "{0}")), source

    def open_shell(
        self, variables: dict[str, str], folder: str, log: StepLog, has_terminal: bool
    ) -> AbstractContextManager[ProcessArguments]:
        # This shell would drop PS1, since it is not interactive itself.
        argv = ["sh", "-c", 'cd "$0" 2> /dev/null; exec env "$@"', folder, f"PS1={SHELL_PROMPT}"]
        argv += interactive_shell(self._container.shell)
        if "TERM" in os.environ:
            variables = {"TERM": os.environ["TERM"]} | variables
        options = ["--interactive", "--tty"] if has_terminal else ["--interactive"]
        return self._container.exec_arguments(argv, variables, "/", os.devnull, *options)

    def expose_services(self, listener: "ToolkitListener", node: str) -> str | None:
        """Start a relay in the container. It needs no route to the host, and opens no port on it."""
        with self._relay_lock:
            if not self._relay_address:
                with self._runtime.ownership.held():
                    relay = listener.listen_for_relay(self._runtime.folders.actions / ".services")
                done = self.capture([node, self.files.inside(relay)])
                if not (match := re.search(r"^port (\d+)$", done.stdout, re.M)):
                    message = f"cannot offer caches and artifacts in the container: {done.stderr[-500:]}"
                    raise MachineError(message, "does the container have a loopback interface?")
                self._relay_address = f"127.0.0.1:{match[1]}"
            return self._relay_address


class _DeclaredContainers:
    """The containers that a job declares: its own, if any, and its services."""

    def __init__(self, job: JobState) -> None:
        self._job = job
        self._written = definitions.job_container_definition(job.spec.job.container, job.scope())
        self.own = self._written or definitions.runner_image_definition(job.spec.runner.entry.image)
        self.service_definitions = definitions.service_definitions(job.spec.job.services, job.scope())
        self._services: list[ServiceContainer] = []
        self.executor: ContainerExecutor | None = None
        """Set once the job's own container has started."""

    def start(self, log: StepLog, port_locks: ExitStack) -> None:
        """Start all containers, and wait until the services are healthy."""
        job = self._job
        runtime = job.containers.get(mounts_home=bool(self.own))
        images, ports = ImageProvider(runtime, log, job.cancellation.requested), HostPorts(port_locks, job.cancellation)

        def prepare(definition: ContainerDefinition) -> ContainerDefinition:
            if definition.login:
                log.masker.add(definition.login[1])
            image = images.get(definition.image, definition.login, "".join(definition.values("--platform")[-1:]))
            return replace(definition.on_runner(job.env.host), image=image)

        own = self.own and prepare(self.own)
        services = {name: prepare(definition) for name, definition in self.service_definitions.items()}
        # Steps in a container reach the services by name, and so do not need the host's ports.
        needs_host_ports = not self._written or "host" in self._written.values("--network", "--net")
        mappings = [port for definition in (own, *services.values()) if definition for port in definition.ports]
        ports.reserve(log, mappings, wait=needs_host_ports)
        runtime.create_network(log)
        context = job.contexts.job
        context |= {"container": {"network": runtime.network}, "services": {}}
        if own:
            own = replace(own, ports=list(map(ports.granted, own.ports)))
            if not self._written and services:  # a job that was written for a host looks for them at localhost
                own = replace(own, options=["--network=host"])
            container = JobContainer(runtime, job.runner_files, log, own, implied=not self._written)
            files = MountedFiles(job.folders, job.containers, container)
            pipe_calls.serve(calls_on_host(job.folders), ContainerCalls(job.connection, job.folders, files).answer)
            self.executor = ContainerExecutor(runtime, container, files)
            context["container"]["id"] = container.id
            log.say(f"The job runs in {own.image}, as container {container.id[:12]}")
        for name, definition in services.items():
            granted = replace(definition, ports=list(map(ports.granted, definition.ports)))
            service = ServiceContainer(runtime, log, name, granted)
            self._services.append(service)
            context["services"][name] = service.context()
            ports.forward(definition.ports, context["services"][name]["ports"])
            log.say(f"The service '{name}' runs {definition.image}, as container {service.id[:12]}")
        for service in self._services:
            service.await_health(log)

    def stop(self) -> None:
        job, runtime = self._job, self._job.containers.runtime
        if not runtime or job.cancellation.forced():  # the supervisor removes whatever is left
            return
        with suppress(Interrupted), runner_step(job, "Stop containers") as log:
            for service in self._services:
                service.show_log(log)
            runtime.remove_all()
            if self.own:
                runtime.ownership.finish()


@contextmanager
def start_containers(job: JobState, host: Executor) -> Iterator[Executor]:
    """Start the job's container and services, and remove them after the block.

    The steps run on `host` if the job has only services, or if its image evaluates to an empty string. If a service
    fails to start, the job has failed, and the steps with `always()` or `failure()` can still run.
    """
    containers = _DeclaredContainers(job)
    if not (containers.own or containers.service_definitions):
        yield host
        return
    with ExitStack() as port_locks:
        try:
            with suppress(StepFailed), runner_step(job, "Initialize containers") as log:
                containers.start(log, port_locks)
            if containers.own and not containers.executor:
                raise StepFailed
            yield containers.executor or host
        finally:
            containers.stop()
