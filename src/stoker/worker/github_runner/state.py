"""Assembles the parts that a runner's worker has from the start, before any job is known."""

from pathlib import Path

from stoker.masking.inherited import find_credentials, inherited_credentials
from stoker.processes import reaping
from stoker.protocol.events import Finished
from stoker.protocol.spec import GitHubRunnerSpec
from stoker.worker import environment
from stoker.worker.cancellation import Interrupted, JobCancellation
from stoker.worker.connection import EngineConnection
from stoker.worker.github_runner.folders import RunnerFolders
from stoker.worker.output.step_log import StepLog
from stoker.worker.runner_env import runner_variables
from stoker.worker.state import JobResources


class RunnerState:
    def __init__(self, spec: GitHubRunnerSpec, connection: EngineConnection, resources: JobResources) -> None:
        self.spec = spec
        self.connection = connection
        self.folders = RunnerFolders(resources.folders)
        self.sandbox = resources.sandbox
        self.cancellation = JobCancellation(spec.timeout, spec.cancel_timeout)
        self.log = StepLog(0, connection.masker, connection.emit)
        self.env = environment.JobEnvironment(self.folders.bin, environment.gpu_variables(spec.runner, resources.gpus))
        self._resources = resources

    def check(self) -> None:
        if self.cancellation.requested():
            raise Interrupted

    def cancelled(self) -> Finished:
        """Return the outcome of a runner that was cancelled, or has reached its time limit."""
        if self.cancellation.timed_out:
            return Finished.after_timeout(self.spec.timeout, {})
        return Finished("cancelled", reason=self.cancellation.reason)

    def set_up(self, source: Path) -> None:
        """Make the runner's root from the folder `source`, and the shims and variables that its steps will get."""
        spec, folders, resources = self.spec, self.folders, self._resources
        for credential in inherited_credentials() | find_credentials(spec.runner.entry.env):
            self.connection.masker.add(credential)
        folders.make_root(source)
        environment.install_job_shims(spec, folders, resources.token, resources.gpus)
        self.env.host = resources.variables | environment.inherited_variables(folders, spec.inherited_variables)
        self.env.host |= runner_variables(spec.runner) | spec.options.env | self.env.gpu

    def listener_variables(self) -> dict[str, str]:
        """Return the variables of the runner, which its steps inherit."""
        own = {
            reaping.MARK: self._resources.token,
            "ACTIONS_RUNNER_PRINT_LOG_TO_STDOUT": "0",  # GitHub's image sets it, which would flood the job's log
            "ACTIONS_RUNNER_RETURN_VERSION_DEPRECATED_EXIT_CODE": "1",
        }
        return self.env.for_host_process(own, self.log)
