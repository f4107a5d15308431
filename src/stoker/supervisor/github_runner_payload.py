"""The payload for one of GitHub's own runners: a worker whose job, and so whose repository, is known only later."""

import socket

import msgspec
from msgspec.structs import replace

from stoker.errors import MachineError
from stoker.protocol import wire
from stoker.protocol.events import HealthChecked, JobEvent, MachineIdentified, MessageLevel, Waiting
from stoker.protocol.spec import GitHubRunnerSpec
from stoker.sandbox.layout import SandboxRequest
from stoker.supervisor.engine_client import EngineClient
from stoker.supervisor.event_printer import EventPrinter
from stoker.supervisor.github_runner_files import RunnerFiles
from stoker.supervisor.gpu_allocation import GpuAllocation, Wait
from stoker.supervisor.worker_payload import WorkerPayload
from stoker.supervisor.workspaces import SlotWorkspace
from stoker.worker.connection import EngineConnection
from stoker.worker.github_runner.folders import RunnerFolders
from stoker.worker.github_runner.hook_output import workflow_command
from stoker.worker.github_runner.run import run_github_runner
from stoker.worker.state import JobResources
from stoker.worker.warm_caches.folders import shared_folders

_MAX_MESSAGES = 200
_from_worker: msgspec.msgpack.Decoder[wire.ToSupervisor] = msgspec.msgpack.Decoder(wire.ToSupervisor)


class GitHubRunnerPayload(WorkerPayload):
    def __init__(self, spec: GitHubRunnerSpec, engine: EngineClient, workspace: SlotWorkspace) -> None:
        super().__init__(spec, engine, workspace)
        self._runner_spec = spec
        self._files = RunnerFiles(spec, workspace.disk.parent)
        self._messages: list[str] = []
        """What the job's log on GitHub is still to be told."""
        self._printer = EventPrinter(self._say)
        self._may_keep_workspace = False

    def prepare(self, wait: Wait) -> bool:
        spec = self._spec
        if spec.runner.entry.image and not spec.options.in_image:
            message = f"the runner '{spec.runner.label}' has an 'image', in which GitHub's runner cannot start here"
            raise MachineError(message, "remove it and give the jobs a 'container', or use a Kubernetes pool")
        if source := self._files.obtain(self._engine.emit, wait):
            self._source = source
        return source is not None

    def close(self) -> None:
        self._files.release()

    def _say(self, level: MessageLevel, message: str) -> None:
        if len(self._messages) < _MAX_MESSAGES:
            self._messages.append(workflow_command(level, message))

    def emit(self, event: JobEvent) -> None:
        super().emit(event)
        match event:
            case Waiting():  # it is over before the job comes, and names other people's jobs
                pass
            case MachineIdentified(identity):
                self._messages.clear()  # those were about GPUs that failed their check
                host = self._spec.machine or identity.host
                self._say("plain", f"The job runs on {host}{'' if identity.gpus else ', with no GPU'}.")
                self._printer(MachineIdentified(replace(identity, host=host)))
            case HealthChecked(checkups):
                results = ", ".join(f"{checkup.gpu} {checkup.result}" for checkup in checkups)
                self._say("plain", f"Health check before the job: {results}")
                self._printer(event)
            case _:
                self._printer(event)

    def start(self, allocation: GpuAllocation) -> None:
        self._allocation = allocation
        super().start(allocation)

    def _sandbox_request(self, resources: JobResources) -> SandboxRequest:
        """The runner has its own tool cache, because steps install packages into the Python that they find there."""
        request = super()._sandbox_request(resources)
        shared = [folder for folder in request.shared if folder != resources.folders.tools]
        return replace(request, shared=shared, read_only=[self._source])

    def _work(self, supervisor: socket.socket, resources: JobResources) -> None:
        run_github_runner(self._runner_spec, EngineConnection(supervisor, self._spec), resources, self._source)

    def _relay_from_worker(self, body: bytes) -> None:
        match message := _from_worker.decode(body):
            case wire.PrepareForJob() if not self._has_exited:
                self._prepare_for_job(message)
            case wire.ConcludeJob() if not self._has_exited:
                self._allocation.stop_monitor()
                self._printer.print_conclusion()
                self._answer(message.id)
            case wire.PrepareForJob() | wire.ConcludeJob():
                pass
            case _:
                super()._relay_from_worker(body)

    def _prepare_for_job(self, request: wire.PrepareForJob) -> None:
        """Name the job as the holder of its GPUs, and show it the warm caches that it may have."""
        job, folders = request.job, RunnerFolders(self._workspace.folders)
        self._allocation.rename_holder(f"{job.repository} / {job.name}", job.repository)
        folders.set_repository(job.repository)
        self._workspace.folders = folders
        self._may_keep_workspace = job.origin == "served"
        self.warm_caches = request.warm_caches
        caches = shared_folders(request.warm_caches, folders.store)
        if self._sandbox and caches:  # if that fails, the worker finds none and does without
            self._sandbox.add_mount(caches[0], lambda: self._answer(request.id))
        else:
            self._answer(request.id)

    def _answer(self, call: int) -> None:
        output, self._messages = "".join(self._messages), []
        self._worker.send(wire.encode(wire.Reply.of(call, output)))

    def finish(self) -> None:
        super().finish()
        if not self._may_keep_workspace:
            self._workspace.keep_for_run = None
